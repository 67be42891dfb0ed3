"""The engram package."""

from rorqual.ops.engram.reference import engram_gate

__all__ = ["engram_gate"]
