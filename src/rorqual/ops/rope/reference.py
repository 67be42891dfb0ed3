"""Rotary position embeddings. A step computes the turns of its own tokens once; there is no table over the context."""

import math

import torch
from torch import Tensor


def compute_inv_freq(width: int, theta: float) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def compute_yarn_inv_freq(
    rope_dim: int,
    theta: float,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float,
    beta_slow: float,
) -> Tensor:
    """Pairs that turn over `fast` times in the original context stay; those under `slow` times slow by `factor`."""

    def pair_that_turns(times: float) -> float:
        return rope_dim * math.log(original_max_position_embeddings / (2 * math.pi * times)) / (2 * math.log(theta))

    low, high = max(math.floor(pair_that_turns(beta_fast)), 0), min(math.ceil(pair_that_turns(beta_slow)), rope_dim - 1)
    kept = 1 - ((torch.arange(rope_dim // 2, dtype=torch.float32) - low) / ((high - low) or 1e-3)).clamp(0, 1)
    base = compute_inv_freq(rope_dim, theta)
    return base / factor * (1 - kept) + base * kept


def rope_cos_sin(positions: Tensor, frequencies: Tensor, magnitude: Tensor) -> Tensor:
    """Positions [..., T] and frequencies [..., 1, pairs] -> float32 [..., T, pairs, 2]: cosine, sine."""
    return torch.view_as_real(torch.polar(magnitude, positions[..., None] * frequencies))


def apply_rope(x: Tensor, turn: Tensor, inverse: bool = False) -> Tensor:
    """DeepSeek's form: the last channels of x [T, ..., width] turn in adjacent pairs."""
    width = 2 * turn.shape[1]
    cos, sin = turn.view(len(x), *[1] * (x.dim() - 2), width // 2, 2).unbind(-1)
    sin = -sin if inverse else sin
    even, odd = x[..., -width::2].float(), x[..., 1 - width :: 2].float()
    tail = torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)
    return torch.cat((x[..., :-width], tail.to(x.dtype)), -1)
