"""The topk package."""

from rorqual.ops.topk.reference import score_blocks, topk

__all__ = ["score_blocks", "topk"]
