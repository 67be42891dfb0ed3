"""The engram package."""

from rorqual.ops.engram.reference import add_memory

__all__ = ["add_memory"]
