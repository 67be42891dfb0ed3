"""The kernel of `ops.norm`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import await_inputs, launch, power_of_two
from rorqual.ops.norm.reference import Norm


@triton.jit
def normalized(x: tl.tensor, weight: tl.tensor, eps: float, width: tl.constexpr) -> tl.tensor:
    """x is one float32 vector, zero beyond `width`."""
    channel = tl.arange(0, x.shape[0])
    weight = tl.load(weight + channel, channel < width, 0.0)  # before the sum, which waits for x
    return x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight


@triton.jit
def _rms_norm(
    x: tl.tensor, stride: int, weight: tl.tensor, eps: float, out: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    await_inputs()
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    values = tl.load(x + token * stride + channel, channel < width, 0.0).to(tl.float32)
    tl.store(out + token * width + channel, normalized(values, weight, eps, width), channel < width)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, block = x.new_empty(x.shape), power_of_two(x.shape[1])
    warps = power_of_two(block // 512 or 1, highest=16)
    launch(_rms_norm, (len(x),), x, x.stride(0), *norm, out, x.shape[1], block, num_warps=warps)
    return out
