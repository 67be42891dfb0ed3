"""The topk package."""

from rorqual.ops.topk.reference import score_blocks, top_entries

__all__ = ["score_blocks", "top_entries"]
