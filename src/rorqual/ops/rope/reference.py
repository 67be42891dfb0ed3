"""Rotary position embeddings (RoPE) in torch.

Each step computes the cosines and sines of its own positions once. There is no table that covers the whole context.
"""

import math

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation


def compute_inv_freq(rope_dim: int, theta: float) -> Tensor:
    """Returns [rope_dim // 2] float32: the angle, in radians per position, by which each pair of channels rotates."""
    return 1.0 / theta ** (torch.arange(0, rope_dim, 2, dtype=torch.float32) / rope_dim)


def compute_yarn_inv_freq(
    rope_dim: int,
    theta: float,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float,
    beta_slow: float,
) -> Tensor:
    """Returns [rope_dim // 2] float32: the inverse frequencies with YaRN's scaling.

    A pair of channels that makes more than `beta_fast` rotations over the original context keeps its frequency. A pair
    that makes fewer than `beta_slow` has its frequency divided by `factor`. A linear ramp blends the pairs in between.
    """

    def find_pair_idx(num_rotations: float) -> float:
        """Returns the fractional index of the pair that makes this many rotations over the original context."""
        positions_per_radian = original_max_position_embeddings / (2 * math.pi * num_rotations)
        return rope_dim * math.log(positions_per_radian) / (2 * math.log(theta))

    ramp_start = max(math.floor(find_pair_idx(beta_fast)), 0)
    ramp_end = min(math.ceil(find_pair_idx(beta_slow)), rope_dim - 1)
    ramp_len = (ramp_end - ramp_start) or 1e-3  # An empty ramp would divide by zero.
    pair_indices = torch.arange(rope_dim // 2, dtype=torch.float32)
    unscaled_weight = 1 - ((pair_indices - ramp_start) / ramp_len).clamp(0, 1)

    inv_freq = compute_inv_freq(rope_dim, theta)
    return inv_freq / factor * (1 - unscaled_weight) + inv_freq * unscaled_weight


def rope_cos_sin(positions: Tensor, inv_freq: Tensor, magnitude: Tensor) -> Tensor:
    """Computes the cosine and sine of the angle of each pair of channels at each position.

    Args:
        positions: [..., num_tokens] int32.
        inv_freq: [..., 1, rope_dim // 2] float32.
        magnitude: A float32 scalar by which the cosines and sines are multiplied.

    Returns:
        [..., num_tokens, rope_dim // 2, 2] float32. The last axis holds the cosine and then the sine.
    """
    angles = positions[..., None] * inv_freq
    return torch.view_as_real(torch.polar(magnitude, angles))


@operation
def rope_tables(positions: Tensor, inv_freq: Tensor, compress_ratios: Tensor) -> tuple[Tensor, Tensor]:
    """Computes everything that DeepSeek's layers derive from a step's positions, for several compress ratios at once.

    Args:
        positions: [num_tokens] int32.
        inv_freq: [num_tables, rope_dim // 2] float32.
        compress_ratios: [num_tables] int32, the tokens per entry. At ratio 1, a token's entry is the token itself.

    Returns:
        cos_sin: [num_tables, num_tokens, rope_dim // 2, 2] float32, at the first position of the entry that each token
            would end.
        num_entries: [num_tables, num_tokens] int32, the entries that are complete at each token.
    """
    lengths = positions + 1
    ratios = compress_ratios[:, None]
    cos_sin = rope_cos_sin(lengths - ratios, inv_freq[:, None], magnitude=inv_freq.new_ones(()))
    return cos_sin, lengths // ratios


def apply_rope(x: Tensor, cos_sin: Tensor, inverse: bool = False) -> Tensor:
    """Applies DeepSeek's RoPE, which rotates adjacent pairs among the last `rope_dim` channels.

    Args:
        x: [num_tokens, ..., head_dim], of any float dtype.
        cos_sin: [num_tokens, rope_dim // 2, 2] float32.
        inverse: Whether to rotate by the opposite angles.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    num_pairs = cos_sin.shape[1]
    rope_dim = 2 * num_pairs
    broadcast_axes = [1] * (x.dim() - 2)
    cos, sin = cos_sin.view(len(x), *broadcast_axes, num_pairs, 2).unbind(-1)
    if inverse:
        sin = -sin

    even = x[..., -rope_dim::2].float()
    odd = x[..., 1 - rope_dim :: 2].float()
    rotated = torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)
    return torch.cat((x[..., :-rope_dim], rotated.to(x.dtype)), -1)
