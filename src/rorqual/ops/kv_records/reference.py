"""Moves bytes into, out of and between cache pages."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.common import formats
from rorqual.ops.common.dispatch import operation
from rorqual.ops.norm import RMSNorm, apply_rms_norm
from rorqual.ops.rope import apply_rope
from rorqual.sizes import round_up


def get_region_views(pages: Tensor, region: CacheRegion) -> tuple[Tensor, Tensor]:
    """Views of a region's data and scales, each [pages, per page, bytes]."""

    def plane(offset: int, size: int) -> Tensor:
        return pages.as_strided((len(pages), region.records_per_page, size), (pages.stride(0), size, 1), offset)

    return plane(region.data_offset, region.data_bytes), plane(region.scale_offset, region.scale_bytes)


def _locate_records(batch: Batch, region: CacheRegion, rows: Tensor | int, indices: Tensor) -> tuple[Tensor, Tensor]:
    numbers = region.first_record + (indices % region.ring_len if region.ring_len else indices)
    return batch.page_table[rows, numbers // region.records_per_page], numbers % region.records_per_page


def read_records(batch: Batch, region: CacheRegion, rows: Tensor | int, indices: Tensor) -> Tensor:
    """uint8 [..., data bytes + scale bytes]."""
    places = _locate_records(batch, region, rows, indices)
    return torch.cat([plane[places] for plane in get_region_views(batch.pages, region)], -1)


def write_records(batch: Batch, region: CacheRegion, rows: Tensor | int, indices: Tensor, records: Tensor) -> None:
    places = _locate_records(batch, region, rows, indices)
    data, scales = get_region_views(batch.pages, region)
    data[places] = records[:, : region.data_bytes]
    scales[places] = records[:, region.data_bytes : region.data_bytes + region.scale_bytes]


@operation
def write_ring(records: Tensor, ring: CacheRegion, batch: Batch) -> None:
    """Keeps the end of each chunk. Call it after the ring's readers: a chunk may overwrite what its start needs.

    `records` is uint8 [T, at least one record]. A region that grows keeps them all.
    """
    kept = (batch.positions >= 0) & (batch.tokens_after < (ring.ring_len or len(records)))
    write_records(batch, ring, batch.seq_indices[kept], batch.positions[kept], records[kept])


@operation
def copy_pages(pages: Tensor, pairs: Tensor) -> None:
    """`pairs` is int32 [n, 2]: source, target. No page is both."""
    for source, target in pairs.tolist():
        pages[target] = pages[source]


def encode_records(x: Tensor, rope_dim: int, region: CacheRegion) -> Tensor:
    """[n, width] -> uint8 [n, data bytes + scale bytes]."""
    if region.format == RecordFormat.PLAIN:
        return x.contiguous().view(torch.uint8)
    if region.format == RecordFormat.FP8_BF16_ROPE:
        values, scales = formats.quantize_fp8(x[:, :-rope_dim], 64)
        parts = [
            values,
            x[:, -rope_dim:].bfloat16().contiguous(),
            pad(scales, (0, region.scale_bytes - scales.shape[1])),
        ]
    elif region.format == RecordFormat.FP8:
        parts = list(formats.quantize_fp8(x, 32))
    else:
        codes, scales = formats.quantize_nvfp4(x) if region.format == RecordFormat.NVFP4 else formats.quantize_fp4(x)
        parts = [formats.pack_nibbles(codes), scales]
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def decode_records(records: Tensor, rope_dim: int, region: CacheRegion, dtype: torch.dtype) -> Tensor:
    """Returns float32. `dtype` is that of plain records."""
    data, scales = records[:, : region.data_bytes], records[:, region.data_bytes :][:, : region.scale_bytes]
    if region.format == RecordFormat.PLAIN:
        return data.view(dtype).float()
    if region.format == RecordFormat.FP8_BF16_ROPE:
        still = region.data_bytes - 2 * rope_dim
        body = formats.dequantize_fp8(data[:, :still], scales[:, : still // 64])
        return torch.cat((body, data[:, still:].view(torch.bfloat16).float()), 1)
    if region.format == RecordFormat.FP8:
        return formats.dequantize_fp8(data, scales)
    decode = formats.dequantize_nvfp4 if region.format == RecordFormat.NVFP4 else formats.dequantize_fp4
    return decode(formats.unpack_nibbles(data), scales)


def record_stride(region: CacheRegion) -> int:
    return round_up(region.data_bytes + region.scale_bytes, 16)


@operation
def encode_window_records(x: Tensor, norm: RMSNorm, turn: Tensor, window: CacheRegion) -> Tensor:
    """Normalises, rotates and packs x [T, width] into uint8 [T, record stride]."""
    records = encode_records(apply_rope(apply_rms_norm(x, norm), turn), 2 * turn.shape[1], window)
    return pad(records, (0, record_stride(window) - records.shape[1]))


def hadamard_transform(x: Tensor) -> Tensor:
    """Sylvester's orthonormal transform of the last axis. It spreads outliers before FP4 rounding."""
    signs = torch.ones(1, 1, dtype=torch.float32, device=x.device)
    while len(signs) < x.shape[-1]:
        signs = torch.cat((torch.cat((signs, signs), 1), torch.cat((signs, -signs), 1)))
    return (x.float() @ signs).mul_(x.shape[-1] ** -0.5).to(x.dtype)
