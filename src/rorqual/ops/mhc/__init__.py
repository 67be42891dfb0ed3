"""Manifold-constrained hyper-connections (mHC), which replace the plain residual connection in DeepSeek V4 and V4.1."""

from rorqual.ops.mhc.reference import (
    ExpertOutputs,
    HyperConnection,
    build_hyper_connection,
    hc_collapse,
    hc_mean,
    hc_post,
    hc_pre,
)

__all__ = [
    "ExpertOutputs",
    "HyperConnection",
    "build_hyper_connection",
    "hc_collapse",
    "hc_mean",
    "hc_post",
    "hc_pre",
]
