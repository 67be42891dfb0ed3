"""Reference implementations for the records of the KV cache: their encoding, their addresses, and copies of them.

Outside the cache, an encoded record is a row of bytes that holds its data and then its scales. Below, `record_bytes`
stands for `data_bytes + scale_bytes`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.batch.batch import Batch
from rorqual.kv_cache.layout import ALIGNMENT
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.common import formats
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8Activations, LinearInput
from rorqual.ops.norm import RMSNorm, apply_rms_norm
from rorqual.ops.rope import apply_rope
from rorqual.sizes import round_up

# The number of channels that share a scale in the two FP8 record formats.
_FP8_BF16_ROPE_GROUP_SIZE = 64
_FP8_GROUP_SIZE = 32


def hadamard_transform(x: Tensor) -> Tensor:
    """Applies Sylvester's orthonormal Hadamard transform to the last axis, and keeps the shape and dtype.

    It spreads outliers over all channels before a vector is quantized to FP4.
    """
    num_channels = x.shape[-1]
    signs = torch.ones(1, 1, dtype=torch.float32, device=x.device)
    while len(signs) < num_channels:
        top_half = torch.cat((signs, signs), 1)
        bottom_half = torch.cat((signs, -signs), 1)
        signs = torch.cat((top_half, bottom_half))
    return (x.float() @ signs).mul_(num_channels**-0.5).to(x.dtype)


def encode_records(x: Tensor, rope_dim: int, region: CacheRegion) -> Tensor:
    """Encodes float vectors, [num_records, head_dim], in the region's format as [num_records, record_bytes] uint8."""
    if region.format == RecordFormat.PLAIN:
        return x.contiguous().view(torch.uint8)

    if region.format == RecordFormat.FP8_BF16_ROPE:
        nope, scales = formats.quantize_fp8(x[:, :-rope_dim], _FP8_BF16_ROPE_GROUP_SIZE)
        rope = x[:, -rope_dim:].bfloat16().contiguous()
        padded_scales = pad(scales, (0, region.scale_bytes - scales.shape[1]))
        sections = [nope, rope, padded_scales]
    elif region.format == RecordFormat.FP8:
        values, scales = formats.quantize_fp8(x, _FP8_GROUP_SIZE)
        sections = [values, scales]
    else:
        quantize = formats.quantize_nvfp4 if region.format == RecordFormat.NVFP4 else formats.quantize_fp4
        codes, scales = quantize(x)
        sections = [formats.pack_nibbles(codes), scales]
    return torch.cat([section.view(torch.uint8) for section in sections], 1)


def decode_records(records: Tensor, rope_dim: int, region: CacheRegion, dtype: torch.dtype) -> Tensor:
    """Decodes [num_records, at least record_bytes] uint8 into [num_records, head_dim] float32.

    `dtype` is the type in which unquantized records are stored.
    """
    data = records[:, : region.data_bytes]
    scales = records[:, region.data_bytes : region.data_bytes + region.scale_bytes]

    if region.format == RecordFormat.PLAIN:
        return data.view(dtype).float()
    if region.format == RecordFormat.FP8_BF16_ROPE:
        nope_dim = region.data_bytes - rope_dim * torch.bfloat16.itemsize
        nope = formats.dequantize_fp8(data[:, :nope_dim], scales[:, : nope_dim // _FP8_BF16_ROPE_GROUP_SIZE])
        rope = data[:, nope_dim:].view(torch.bfloat16).float()
        return torch.cat((nope, rope), 1)
    if region.format == RecordFormat.FP8:
        return formats.dequantize_fp8(data, scales)
    dequantize = formats.dequantize_nvfp4 if region.format == RecordFormat.NVFP4 else formats.dequantize_fp4
    return dequantize(formats.unpack_nibbles(data), scales)


def record_stride(region: CacheRegion) -> int:
    """Returns the bytes in a row of `encode_latents`'s records. Rows are padded so that each one is aligned."""
    return round_up(region.data_bytes + region.scale_bytes, ALIGNMENT)


class LatentParams(NamedTuple):
    """How an attention layer turns the result of its first matmul into low-rank queries and sliding-window records."""

    q_norm: RMSNorm | None  # It is None if the matmul has no queries.
    q_fp8_group_size: int  # The number of channels per scale if the queries are also quantized to FP8, or else 0.
    kv_norm: RMSNorm
    window_region: CacheRegion


@operation
def encode_latents(
    x: Tensor, cos_sin: Tensor, layer: LatentParams, batch: Batch, writes_ring: bool
) -> tuple[LinearInput | None, Tensor]:
    """Normalizes each token's low-rank query and latent KV vector, and encodes the latter, with RoPE, as a record.

    Args:
        x: [num_tokens, q_lora_rank + head_dim] in the model's dtype, or [num_tokens, head_dim] without queries.
        cos_sin: [num_tokens, rope_dim // 2, 2] float32.
        layer: The layer's settings.
        batch: The step's tokens.
        writes_ring: Whether to do the work of `write_ring` too. Attention reads the new records from the result either
            way, so this is safe if no token of the step still needs the records that they replace.

    Returns:
        The [num_tokens, q_lora_rank] queries, if there are any, and the records as [num_tokens, record_stride] uint8.
    """
    region = layer.window_region
    head_dim = len(layer.kv_norm.weight)
    latents = apply_rope(apply_rms_norm(x[:, -head_dim:], layer.kv_norm), cos_sin)
    records = encode_records(latents, 2 * cos_sin.shape[1], region)
    records = pad(records, (0, record_stride(region) - records.shape[1]))
    if writes_ring:
        _write_ring(records, region, batch)

    if layer.q_norm is None:
        return None, records
    q = apply_rms_norm(x[:, :-head_dim], layer.q_norm)
    q_fp8 = Fp8Activations.quantize(q, layer.q_fp8_group_size) if layer.q_fp8_group_size else None
    return LinearInput(q, q_fp8), records


def get_region_views(pages: Tensor, region: CacheRegion) -> tuple[Tensor, Tensor]:
    """Returns views of a region's data and of its scales within `pages`, which is [num_pages, page_bytes] uint8.

    They are [num_pages, records_per_page, data_bytes] uint8 and [num_pages, records_per_page, scale_bytes] uint8.
    """

    def get_view(offset: int, num_bytes: int) -> Tensor:
        shape = (len(pages), region.records_per_page, num_bytes)
        strides = (pages.stride(0), num_bytes, 1)
        return pages.as_strided(shape, strides, offset)

    return get_view(region.data_offset, region.data_bytes), get_view(region.scale_offset, region.scale_bytes)


def _locate_records(
    batch: Batch, region: CacheRegion, seq_indices: Tensor | int, record_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the page of each record and its slot in that page, as `CacheRegion` defines them."""
    if region.ring_len:
        record_indices = record_indices % region.ring_len
    records = region.first_record + record_indices
    page_ids = batch.page_table[seq_indices, records // region.records_per_page]
    slots = records % region.records_per_page
    return page_ids, slots


def read_records(batch: Batch, region: CacheRegion, seq_indices: Tensor | int, record_indices: Tensor) -> Tensor:
    """Reads records from the cache as [num_records, record_bytes] uint8.

    `record_indices` is [num_records] int. `seq_indices` has the same shape, or is one index for all the records.
    """
    page_ids, slots = _locate_records(batch, region, seq_indices, record_indices)
    data, scales = get_region_views(batch.pages, region)
    return torch.cat((data[page_ids, slots], scales[page_ids, slots]), -1)


def write_records(
    batch: Batch, region: CacheRegion, seq_indices: Tensor | int, record_indices: Tensor, records: Tensor
) -> None:
    """Writes `records`, [num_records, at least record_bytes] uint8, to the cache.

    `record_indices` is [num_records] int. `seq_indices` has the same shape, or is one index for all the records.
    """
    page_ids, slots = _locate_records(batch, region, seq_indices, record_indices)
    data, scales = get_region_views(batch.pages, region)
    data[page_ids, slots] = records[:, : region.data_bytes]
    scales[page_ids, slots] = records[:, region.data_bytes : region.data_bytes + region.scale_bytes]


@operation
def write_ring(records: Tensor, region: CacheRegion, batch: Batch) -> None:
    """Writes the last `ring_len` records of each chunk to its sequence's ring.

    Call this after every operation that reads the ring, because the end of a chunk may overwrite records that the
    start of the chunk needs. If the region grows instead of being a ring, all the records are written.

    `records` is [num_tokens, at least record_bytes] uint8.
    """
    _write_ring(records, region, batch)


def _write_ring(records: Tensor, region: CacheRegion, batch: Batch) -> None:
    max_written_per_chunk = region.ring_len or len(records)
    is_written = (batch.positions >= 0) & (batch.tokens_after < max_written_per_chunk)
    write_records(batch, region, batch.seq_indices[is_written], batch.positions[is_written], records[is_written])


@operation
def copy_pages(pages: Tensor, page_pairs: Tensor) -> None:
    """Copies whole pages within `pages`, which is [num_pages, page_bytes] uint8.

    `page_pairs` is [num_copies, 2] int32, and each row is a source and a destination. No page may be both.
    """
    for source, destination in page_pairs.tolist():
        pages[destination] = pages[source]
