"""The paged_attention package."""

from rorqual.ops.paged_attention.reference import paged_attention, rope_and_cache

__all__ = ["paged_attention", "rope_and_cache"]
