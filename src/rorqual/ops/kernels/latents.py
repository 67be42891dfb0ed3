"""The kernel of `ops.latents`, and the device functions that pack and unpack a record."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.kernels.arithmetic import (
    encode_fp4,
    encode_fp8,
    encode_nvfp4,
    rotate_tail,
    rounded,
    scale_of,
    small_fp4,
)
from rorqual.ops.kernels.launch import await_inputs, launch
from rorqual.ops.kernels.norm import normalized
from rorqual.ops.kernels.pages import as_pointer
from rorqual.ops.latents import record_stride
from rorqual.ops.norm import Norm
from rorqual.ops.region import Format, Region

PLAIN, FP8_WITH_TAIL, FP8, NVFP4, MXFP4, _ = (tl.constexpr(int(format)) for format in Format)


@triton.jit
def rotated(x: tl.tensor, turn: tl.tensor, rotary: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.reshape(rounded(rotate_tail(x[None, :], turn, rotary), dtype), x.shape)


@triton.jit
def store_record(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, rotary: tl.constexpr, format: tl.constexpr, dtype: tl.constexpr
) -> None:
    width: tl.constexpr = x.shape[0]
    channel = tl.arange(0, width)
    if format == PLAIN:
        tl.store(as_pointer(data, dtype) + channel, x.to(dtype))
    else:
        size: tl.constexpr = 64 if format == FP8_WITH_TAIL else 16 if format == NVFP4 else 32
        groups, group = tl.reshape(x, (width // size, size)), tl.arange(0, width // size)[:, None]
        if format == FP8_WITH_TAIL or format == FP8:  # noqa: SIM109
            still: tl.constexpr = width - rotary if format == FP8_WITH_TAIL else width
            values, scale = encode_fp8(groups)
            scale = tl.where(group < still // size, scale, 0)
            tl.store(data + channel, tl.reshape(values, (width,)).to(tl.uint8, bitcast=True), channel < still)
            tl.store(as_pointer(data + still, tl.bfloat16) + (channel - still), x.to(tl.bfloat16), channel >= still)
        else:
            if format == NVFP4:
                codes, scale = encode_nvfp4(groups)
            else:
                codes, scale = encode_fp4(groups)
            even, odd = tl.split(tl.reshape(codes, (width // 2, 2)))
            tl.store(data + tl.arange(0, width // 2), (even | (odd << 4)).to(tl.uint8))
        tl.store(scales + group, scale.to(tl.uint8))


@triton.jit
def load_channels(
    data: tl.tensor,
    scales: tl.tensor,
    first: tl.constexpr,
    count: tl.constexpr,
    block: tl.constexpr,
    format: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """From pointers [n] to latents: their unrotated or their rotated channels, padded with zeros to [n, block]."""
    if format == PLAIN:
        channel = tl.arange(0, block)[None, :]
        return tl.load(as_pointer(data, dtype)[:, None] + first + channel, channel < count, 0.0)
    elif format == FP8_WITH_TAIL and first > 0:
        return tl.load(as_pointer(data + first, tl.bfloat16)[:, None] + tl.arange(0, block)[None, :]).to(dtype)
    else:
        size: tl.constexpr = 64 if format == FP8_WITH_TAIL else 16 if format == NVFP4 else 32
        group = tl.arange(0, block // size)[None, :, None]
        if format == FP8_WITH_TAIL:
            scale = (tl.load(as_pointer(scales, tl.int64))[:, None, None] >> (8 * group)) & 255
        else:
            scale = tl.load(scales[:, None, None] + first // size + group, group < count // size, 0)
        if format == NVFP4:
            byte = tl.arange(0, block // 2)[None, :]
            pairs = tl.load(data[:, None] + first // 2 + byte, byte < count // 2, 0).to(tl.int16)
            codes = tl.reshape(tl.interleave(pairs, pairs >> 4), (data.shape[0], block // size, size))
            values = small_fp4(codes) * (scale.to(tl.float8e4nv, bitcast=True).to(tl.float32) * 2.0**14)
        else:
            channel = group * size + tl.arange(0, size)[None, None, :]
            values = tl.load(data[:, None, None] + first + channel, channel < count, 0)
            values = values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * scale_of(scale)
        return tl.reshape(values.to(dtype), (data.shape[0], block))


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
    data_bytes: tl.constexpr,
    format: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = x.dtype.element_ty
    values = tl.load(x + token * stride + tl.arange(0, width)).to(tl.float32)
    latent = rotated(rounded(normalized(values, weight, eps, width), dtype), turn + token * rotary, rotary, dtype)
    out += token * out_stride
    store_record(latent, out, out + data_bytes, rotary, format, dtype)


def window_records(x: Tensor, norm: Norm, turn: Tensor, window: Region) -> Tensor:
    out = x.new_empty(len(x), record_stride(window), dtype=torch.uint8)
    shape = x.shape[1], 2 * turn.shape[1], window.data_bytes, int(window.format)
    launch(_window_records, (len(x),), x, x.stride(0), *norm, turn, out, out.stride(0), *shape, num_warps=1)
    return out
