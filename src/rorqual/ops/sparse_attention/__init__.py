"""The sparse_attention package."""

from rorqual.ops.sparse_attention.reference import SparseAttention, sparse_attention

__all__ = ["SparseAttention", "sparse_attention"]
