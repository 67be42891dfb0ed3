"""The kernel of `ops.norm`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.norm.reference import RMSNorm


@triton.jit
def apply_rms_norm(x: tl.tensor, weight: tl.tensor, eps: float, width: tl.constexpr) -> tl.tensor:
    """x is one float32 vector, zero beyond `width`."""
    channel = tl.arange(0, x.shape[0])
    weight = tl.load(weight + channel, channel < width, 0.0)  # before the sum, which waits for x
    return x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor, stride: int, weight: tl.tensor, eps: float, out: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    pdl_wait()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    values = tl.load(x + token * stride + channel, channel < width, 0.0).to(tl.float32)
    tl.store(out + token * width + channel, apply_rms_norm(values, weight, eps, width), channel < width)


def rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    out, block = x.new_empty(x.shape), next_power_of_2(x.shape[1])
    warps = next_power_of_2(block // 512 or 1, maximum=16)
    launch(_rms_norm_kernel, (len(x),), x, x.stride(0), *norm, out, x.shape[1], block, num_warps=warps)
    return out
