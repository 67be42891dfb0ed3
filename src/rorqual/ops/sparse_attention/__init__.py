"""The sparse_attention package."""

from rorqual.ops.sparse_attention.reference import SparseAttentionParams, sparse_attention

__all__ = ["SparseAttentionParams", "sparse_attention"]
