"""The reference implementation of RMS normalization, which computes in float32 and rounds once at the end."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation


class RMSNorm(NamedTuple):
    """The parameters of one RMS normalization."""

    weight: Tensor  # [width] float32
    eps: float


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """Returns the reciprocal of the root mean square of [..., width] floats, as [..., 1] float32."""
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def apply_rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    """Normalizes [..., width] floats with torch on any device, for use inside other reference implementations."""
    return torch.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)


@operation
def rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    """Normalizes [num_tokens, width] floats, whose rows may be strided. The result has the same shape and dtype."""
    return apply_rms_norm(x, norm)
