"""Loads the weights of a hyper-connection."""

from rorqual.checkpoint.weights import WeightLoader
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.mhc import HyperConnection, split_fp32_weight


def load_hyper_connection(config: DeepseekConfig, weights: WeightLoader, prefix: str) -> HyperConnection:
    base, scale = weights.load_tensor(f"{prefix}_base"), weights.load_tensor(f"{prefix}_scale")
    projection = split_fp32_weight(weights.load_tensor(f"{prefix}_fn"), weights.dtype)
    return HyperConnection(projection, base, scale, config.hc_eps, config.hc_sinkhorn_iters)
