"""Grouped-query attention over a paged KV cache, for Llama and models like it."""

from rorqual.ops.paged_attention.reference import paged_attention, rope_and_cache

__all__ = ["paged_attention", "rope_and_cache"]
