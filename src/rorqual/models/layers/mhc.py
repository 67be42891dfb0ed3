"""Loads the weights of a hyper-connection."""

from rorqual.checkpoint.weights import Weights
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.mhc import Mixer, in_pieces


def mixer(config: DeepseekConfig, weights: Weights, prefix: str) -> Mixer:
    base, scale = weights.tensor(f"{prefix}_base"), weights.tensor(f"{prefix}_scale")
    projection = in_pieces(weights.tensor(f"{prefix}_fn"), weights.dtype)
    return Mixer(projection, base, scale, config.hc_eps, config.hc_sinkhorn_iters)
