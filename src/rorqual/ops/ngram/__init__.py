"""Proposes drafts by prompt lookup: it finds a sequence's last tokens earlier in the same sequence."""

from rorqual.ops.ngram.reference import NgramParams, ngram_propose

__all__ = ["NgramParams", "ngram_propose"]
