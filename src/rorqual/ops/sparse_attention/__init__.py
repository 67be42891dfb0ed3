"""DeepSeek's sparse attention, over a sliding window of recent tokens and a selection of compressed entries."""

from rorqual.ops.sparse_attention.reference import SparseAttentionParams, sparse_attention

__all__ = ["SparseAttentionParams", "sparse_attention"]
