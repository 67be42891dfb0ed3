"""Rotary position embeddings (RoPE). There is no separate kernel, since other operations' kernels apply them."""

from rorqual.ops.rope.reference import apply_rope, compute_inv_freq, compute_yarn_inv_freq, rope_cos_sin

__all__ = ["apply_rope", "compute_inv_freq", "compute_yarn_inv_freq", "rope_cos_sin"]
