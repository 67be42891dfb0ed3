"""The indexer package."""

from rorqual.ops.indexer.reference import Indexer, Pool, gathered_keys, pick_entries, prepare_queries, score_width

__all__ = ["Indexer", "Pool", "gathered_keys", "pick_entries", "prepare_queries", "score_width"]
