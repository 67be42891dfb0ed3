"""Loads the weights of a manifold-constrained hyper-connection (mHC). The math is in `ops.mhc`."""

from rorqual.checkpoint.weights import WeightLoader
from rorqual.ops.mhc import HyperConnection, split_fp32_weight


def load_hyper_connection(weights: WeightLoader, prefix: str, eps: float, sinkhorn_iters: int) -> HyperConnection:
    """Loads the tensors `PREFIX_base`, `PREFIX_scale` and `PREFIX_fn`."""
    base = weights.load_tensor(f"{prefix}_base")
    scale = weights.load_tensor(f"{prefix}_scale")
    projection = split_fp32_weight(weights.load_tensor(f"{prefix}_fn"), weights.dtype)
    return HyperConnection(projection=projection, base=base, scale=scale, eps=eps, sinkhorn_iters=sinkhorn_iters)
