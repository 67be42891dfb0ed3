"""Addresses in the cache, and the kernels of `ops.pages`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.common.arithmetic import (
    exponent_to_scale,
    fp4_bits_to_float,
    load_and_apply_rope,
    quantize_fp4,
    quantize_fp8,
    quantize_nvfp4,
    round_to_dtype,
)
from rorqual.ops.common.launch import cached_constexpr, launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.reference import record_stride
from rorqual.ops.norm import RMSNorm
from rorqual.ops.norm.kernels import apply_rms_norm
from rorqual.sizes import cdiv


class RegionView(NamedTuple):
    """A region as a kernel sees it. What differs between layers is not a constant, so that they share kernels."""

    pages_ptr: tl.tensor
    page_bytes: int
    page_table_ptr: tl.tensor
    page_table_stride: int
    first_record: int
    data_offset: int
    scale_offset: int
    ring_len: tl.constexpr
    records_per_page: tl.constexpr
    data_bytes: tl.constexpr
    scale_bytes: tl.constexpr
    format: tl.constexpr


def build_region_view(region: CacheRegion, batch: Batch) -> RegionView:
    memory = batch.pages, batch.pages.stride(0), batch.page_table, batch.page_table.stride(0)
    constants = map(
        cached_constexpr,
        (region.ring_len, region.records_per_page, region.data_bytes, region.scale_bytes, int(region.format)),
    )
    return RegionView(*memory, region.first_record, region.data_offset, region.scale_offset, *constants)


@triton.jit
def locate_records(
    view: RegionView, row: tl.tensor, index: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Byte pointers to the data and scales of records. Where not wanted, they must not be used."""
    if view.ring_len:
        index %= view.ring_len
    number = (view.first_record + index).to(tl.uint32)  # which divides faster
    page = tl.load(
        view.page_table_ptr + row.to(tl.int64) * view.page_table_stride + number // view.records_per_page, wanted, 0
    )
    base, item = view.pages_ptr + page.to(tl.int64) * view.page_bytes, (number % view.records_per_page).to(tl.int32)
    return base + view.data_offset + item * view.data_bytes, base + view.scale_offset + item * view.scale_bytes


@triton.jit
def as_pointer(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return pointer.to(tl.pointer_type(dtype))


@triton.jit
def _write_ring_kernel(
    records: tl.tensor,
    stride: int,
    ring: RegionView,
    rows: tl.tensor,
    positions: tl.tensor,
    after: tl.tensor,
    block: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if (position >= 0) & (tl.load(after + token) < (ring.ring_len if ring.ring_len else 2**31 - 1)):
        data, scales = locate_records(ring, tl.load(rows + token), position, True)
        records += token * stride
        byte = tl.arange(0, block)
        tl.store(data + byte, tl.load(records + byte, byte < ring.data_bytes), byte < ring.data_bytes)
        if ring.scale_bytes:
            byte = tl.arange(0, ring.scale_bytes)
            tl.store(scales + byte, tl.load(records + ring.data_bytes + byte))


def write_ring(records: Tensor, ring: CacheRegion, batch: Batch) -> None:
    place = build_region_view(ring, batch), batch.seq_indices, batch.positions, batch.tokens_after
    launch(_write_ring_kernel, (len(records),), records, records.stride(0), *place, next_power_of_2(ring.data_bytes))


@triton.jit
def _copy_pages_kernel(pages: tl.tensor, page_bytes: int, pairs: tl.tensor, block: tl.constexpr) -> None:
    pdl_wait()
    pairs += 2 * tl.program_id(0)
    byte = tl.program_id(1) * block + tl.arange(0, block)
    source, target = tl.load(pairs).to(tl.int64) * page_bytes, tl.load(pairs + 1).to(tl.int64) * page_bytes
    tl.store(pages + target + byte, tl.load(pages + source + byte, byte < page_bytes), byte < page_bytes)


def copy_pages(pages: Tensor, pairs: Tensor) -> None:
    block = 1 << 15
    launch(
        _copy_pages_kernel,
        (len(pairs), cdiv(pages.stride(0), block)),
        pages,
        pages.stride(0),
        pairs,
        block,
        num_warps=8,
    )


PLAIN, FP8_BF16_ROPE, FP8, NVFP4, MXFP4, _ = (tl.constexpr(int(format)) for format in RecordFormat)


@triton.jit
def apply_rope_to_vector(x: tl.tensor, turn: tl.tensor, rotary: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.reshape(round_to_dtype(load_and_apply_rope(x[None, :], turn, rotary), dtype), x.shape)


@triton.jit
def store_record(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, rotary: tl.constexpr, format: tl.constexpr, dtype: tl.constexpr
) -> None:
    width: tl.constexpr = x.shape[0]
    channel = tl.arange(0, width)
    if format == PLAIN:
        tl.store(as_pointer(data, dtype) + channel, x.to(dtype))
    else:
        size: tl.constexpr = 64 if format == FP8_BF16_ROPE else 16 if format == NVFP4 else 32
        groups, group = tl.reshape(x, (width // size, size)), tl.arange(0, width // size)[:, None]
        if format == FP8_BF16_ROPE or format == FP8:  # noqa: SIM109
            still: tl.constexpr = width - rotary if format == FP8_BF16_ROPE else width
            values, scale = quantize_fp8(groups)
            scale = tl.where(group < still // size, scale, 0)
            tl.store(data + channel, tl.reshape(values, (width,)).to(tl.uint8, bitcast=True), channel < still)
            tl.store(as_pointer(data + still, tl.bfloat16) + (channel - still), x.to(tl.bfloat16), channel >= still)
        else:
            if format == NVFP4:
                codes, scale = quantize_nvfp4(groups)
            else:
                codes, scale = quantize_fp4(groups)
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
    elif format == FP8_BF16_ROPE and first > 0:
        return tl.load(as_pointer(data + first, tl.bfloat16)[:, None] + tl.arange(0, block)[None, :]).to(dtype)
    else:
        size: tl.constexpr = 64 if format == FP8_BF16_ROPE else 16 if format == NVFP4 else 32
        group = tl.arange(0, block // size)[None, :, None]
        if format == FP8_BF16_ROPE:
            scale = (tl.load(as_pointer(scales, tl.int64))[:, None, None] >> (8 * group)) & 255
        else:
            scale = tl.load(scales[:, None, None] + first // size + group, group < count // size, 0)
        if format == NVFP4:
            byte = tl.arange(0, block // 2)[None, :]
            pairs = tl.load(data[:, None] + first // 2 + byte, byte < count // 2, 0).to(tl.int16)
            codes = tl.reshape(tl.interleave(pairs, pairs >> 4), (data.shape[0], block // size, size))
            values = fp4_bits_to_float(codes) * (scale.to(tl.float8e4nv, bitcast=True).to(tl.float32) * 2.0**14)
        else:
            channel = group * size + tl.arange(0, size)[None, None, :]
            values = tl.load(data[:, None, None] + first + channel, channel < count, 0)
            values = values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * exponent_to_scale(scale)
        return tl.reshape(values.to(dtype), (data.shape[0], block))


@triton.jit
def _encode_window_records_kernel(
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
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = x.dtype.element_ty
    values = tl.load(x + token * stride + tl.arange(0, width)).to(tl.float32)
    latent = apply_rope_to_vector(
        round_to_dtype(apply_rms_norm(values, weight, eps, width), dtype), turn + token * rotary, rotary, dtype
    )
    out += token * out_stride
    store_record(latent, out, out + data_bytes, rotary, format, dtype)


def encode_window_records(x: Tensor, norm: RMSNorm, turn: Tensor, window: CacheRegion) -> Tensor:
    out = x.new_empty(len(x), record_stride(window), dtype=torch.uint8)
    shape = x.shape[1], 2 * turn.shape[1], window.data_bytes, int(window.format)
    launch(
        _encode_window_records_kernel, (len(x),), x, x.stride(0), *norm, turn, out, out.stride(0), *shape, num_warps=1
    )
    return out
