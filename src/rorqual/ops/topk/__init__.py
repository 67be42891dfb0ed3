"""Exact top-k selection over rows of indexer scores, with ties going to the lowest index."""

from rorqual.ops.topk.reference import ROW_ALIGNMENT, CandidateBlocks, Scores, score_blocks, topk

__all__ = ["ROW_ALIGNMENT", "CandidateBlocks", "Scores", "score_blocks", "topk"]
