"""The ngram package."""

from rorqual.ops.ngram.reference import Ngram, continue_repeats

__all__ = ["Ngram", "continue_repeats"]
