"""The Triton kernel and launcher of RMS normalization, and a device function for kernels that fuse it."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.norm.reference import RMSNorm
from rorqual.sizes import cdiv

_CHANNELS_PER_WARP = 512


@triton.jit
def apply_rms_norm(x: tl.tensor, weight_ptr: tl.tensor, eps: float, width: tl.constexpr) -> tl.tensor:
    """Normalizes one float32 vector, which must be zero beyond `width`."""
    channels = tl.arange(0, x.shape[0])
    weight_ptrs = weight_ptr + channels
    # The weight is loaded before the sum, so that this load overlaps the wait for x.
    weight = tl.load(weight_ptrs, mask=channels < width, other=0.0)
    return x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor,  # [num_tokens, WIDTH] float
    x_stride: int,
    weight_ptr: tl.tensor,  # [WIDTH] float32
    eps: float,
    out_ptr: tl.tensor,  # [num_tokens, WIDTH] float
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program normalizes one token. The grid is (num_tokens,)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK_SIZE)
    x_ptrs = x_ptr + token * x_stride + channels
    x = tl.load(x_ptrs, mask=channels < WIDTH, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + channels, apply_rms_norm(x, weight_ptr, eps, WIDTH), mask=channels < WIDTH)


def choose_norm_warps(block_size: int) -> int:
    """Chooses the number of warps for a program that normalizes one vector of `block_size` channels."""
    return next_power_of_2(cdiv(block_size, _CHANNELS_PER_WARP), maximum=16)


def rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    num_tokens, width = x.shape
    out = x.new_empty(num_tokens, width)
    block_size = next_power_of_2(width)
    launch(
        _rms_norm_kernel,
        (num_tokens,),
        x,
        x.stride(0),
        norm.weight,
        norm.eps,
        out,
        WIDTH=width,
        BLOCK_SIZE=block_size,
        num_warps=choose_norm_warps(block_size),
    )
    return out
