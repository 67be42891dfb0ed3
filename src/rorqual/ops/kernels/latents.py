"""The kernel of `ops.latents`, and the device functions that pack and unpack a latent."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.kernels.arithmetic import encode_fp8, rotate_tail, rounded, scale_of
from rorqual.ops.kernels.launch import launch
from rorqual.ops.kernels.norm import normalized
from rorqual.ops.kernels.pages import as_pointer
from rorqual.ops.latents import record_stride
from rorqual.ops.norm import Norm
from rorqual.ops.region import Region


@triton.jit
def finish_latent(
    x: tl.tensor, weight: tl.tensor, eps: float, turn: tl.tensor, rotary: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Normalises and rotates one vector."""
    x = rounded(normalized(x, weight, eps, x.shape[0]), dtype)
    return tl.reshape(rounded(rotate_tail(x[None, :], turn, rotary), dtype), x.shape)


@triton.jit
def store_latent(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, rotary: tl.constexpr, packed: tl.constexpr, dtype: tl.constexpr
) -> None:
    width: tl.constexpr = x.shape[0]
    still: tl.constexpr = width - rotary
    channel = tl.arange(0, width)
    if packed:
        values, exponents = encode_fp8(tl.reshape(x, (width // 64, 64)))
        group = tl.arange(0, width // 64)[:, None]
        tl.store(data + channel, tl.reshape(values, (width,)).to(tl.uint8, bitcast=True), channel < still)
        tl.store(as_pointer(data + still, tl.bfloat16) + (channel - still), x.to(tl.bfloat16), channel >= still)
        tl.store(scales + group, tl.where(group < still // 64, exponents, 0).to(tl.uint8))
    else:
        tl.store(as_pointer(data, dtype) + channel, x.to(dtype))


@triton.jit
def load_latents(
    data: tl.tensor,
    scales: tl.tensor,
    still: tl.constexpr,
    block: tl.constexpr,
    rotary: tl.constexpr,
    packed: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From pointers [n]: the unrotated channels, padded with zeros to [n, block], and the rotated [n, rotary]."""
    tail = tl.arange(0, rotary)[None, :]
    if packed:
        group = tl.arange(0, block // 64)[None, :, None]
        channel = group * 64 + tl.arange(0, 64)[None, None, :]
        values = tl.load(data[:, None, None] + channel, channel < still, 0).to(tl.float8e4nv, bitcast=True)
        exponents = (tl.load(as_pointer(scales, tl.int64))[:, None, None] >> (8 * group)) & 255
        body = (values.to(tl.float32) * scale_of(exponents)).to(dtype)
        rotated = tl.load(as_pointer(data + still, tl.bfloat16)[:, None] + tail).to(dtype)
        return tl.reshape(body, (data.shape[0], block)), rotated
    else:
        floats, channel = as_pointer(data, dtype)[:, None], tl.arange(0, block)[None, :]
        return tl.load(floats + channel, channel < still, 0.0), tl.load(floats + still + tail)


@triton.jit
def _window_records(
    x: tl.tensor,
    stride: int,
    weight: tl.tensor,
    eps: float,
    turn: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    width: tl.constexpr,
    rotary: tl.constexpr,
    packed: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = x.dtype.element_ty
    values = tl.load(x + token * stride + tl.arange(0, width)).to(tl.float32)
    latent = finish_latent(values, weight, eps, turn + token * rotary, rotary, dtype)
    out += token * out_stride
    store_latent(latent, out, out + width + rotary, rotary, packed, dtype)


def window_records(x: Tensor, norm: Norm, turn: Tensor, window: Region) -> Tensor:
    out = x.new_empty(len(x), record_stride(window), dtype=torch.uint8)
    shape = x.shape[1], 2 * turn.shape[1], bool(window.scale_bytes)
    launch(_window_records, (len(x),), x, x.stride(0), *norm, turn, out, out.stride(0), *shape, num_warps=1)
    return out
