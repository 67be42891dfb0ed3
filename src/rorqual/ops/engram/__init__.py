"""The gate through which V4.1's Engram adds its n-gram embeddings to the residual."""

from rorqual.ops.engram.reference import engram_gate

__all__ = ["engram_gate"]
