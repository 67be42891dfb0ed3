"""The mhc package."""

from rorqual.ops.mhc.reference import HyperConnection, hc_head, hc_post, hc_pre, split_fp32_weight

__all__ = ["HyperConnection", "hc_head", "hc_post", "hc_pre", "split_fp32_weight"]
