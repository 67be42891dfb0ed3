"""The ngram package."""

from rorqual.ops.ngram.reference import NgramParams, ngram_propose

__all__ = ["NgramParams", "ngram_propose"]
