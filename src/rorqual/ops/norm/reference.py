"""RMS normalisation, in float32 with one rounding at the end."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation


class RMSNorm(NamedTuple):
    weight: Tensor  # float32
    eps: float


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def apply_rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    return torch.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)


@operation
def rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    """[T, width]; rows may be strided."""
    return apply_rms_norm(x, norm)
