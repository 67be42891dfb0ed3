"""Rotary position embeddings (RoPE). A kernel computes the tables, and other operations' kernels apply them."""

from rorqual.ops.rope.reference import apply_rope, compute_inv_freq, compute_yarn_inv_freq, rope_cos_sin, rope_tables

__all__ = ["apply_rope", "compute_inv_freq", "compute_yarn_inv_freq", "rope_cos_sin", "rope_tables"]
