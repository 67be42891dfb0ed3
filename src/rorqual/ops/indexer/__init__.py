"""The indexer package."""

from rorqual.ops.indexer.reference import (
    CandidateBlocks,
    IndexerParams,
    indexer_topk,
    max_gathered_keys,
    prepare_indexer_queries,
    score_row_len,
)

__all__ = [
    "CandidateBlocks",
    "IndexerParams",
    "indexer_topk",
    "max_gathered_keys",
    "prepare_indexer_queries",
    "score_row_len",
]
