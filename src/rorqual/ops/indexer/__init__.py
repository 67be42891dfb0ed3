"""DeepSeek's indexer, which selects the compressed entries that each token attends to."""

from rorqual.ops.indexer.reference import IndexerParams, prepare_indexer_queries
from rorqual.ops.indexer.selection import indexer_topk, max_gathered_keys, score_row_len
from rorqual.ops.topk import CandidateBlocks

__all__ = [
    "CandidateBlocks",
    "IndexerParams",
    "indexer_topk",
    "max_gathered_keys",
    "prepare_indexer_queries",
    "score_row_len",
]
