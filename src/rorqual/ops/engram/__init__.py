"""The operations through which V4.1's Engram receives its n-gram embeddings, and adds them to the residual."""

from rorqual.ops.engram.reference import engram_gate, unpack_embeddings, wait_for_host

__all__ = ["engram_gate", "unpack_embeddings", "wait_for_host"]
