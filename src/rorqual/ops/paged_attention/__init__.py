"""The paged_attention package."""

from rorqual.ops.paged_attention.reference import paged_attention, rotate_and_cache

__all__ = ["paged_attention", "rotate_and_cache"]
