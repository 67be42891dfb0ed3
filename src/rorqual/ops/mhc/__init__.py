"""Manifold-constrained hyper-connections (mHC), which replace the plain residual connection in DeepSeek V4 and V4.1."""

from rorqual.ops.mhc.reference import HyperConnection, hc_head, hc_post, hc_pre, split_fp32_weight

__all__ = ["HyperConnection", "hc_head", "hc_post", "hc_pre", "split_fp32_weight"]
