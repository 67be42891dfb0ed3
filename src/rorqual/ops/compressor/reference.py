"""Pools each finished run of tokens into one cached entry."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import encode_records, hadamard_transform, read_records, write_records
from rorqual.ops.norm import RMSNorm, apply_rms_norm
from rorqual.ops.rope import apply_rope


class PoolingParams(NamedTuple):
    """With two halves, an entry pools the first half of the run before it and the second half of its own."""

    compressor_state: CacheRegion  # a ring of the projections of earlier chunks
    first_column: int  # where its values [halves * width], then its gates, start in a token's projection
    position_bias: Tensor  # float32 [ratio, halves, width], added to the gates


class CompressorParams(NamedTuple):
    compress_ratio: int
    pooling: PoolingParams | None  # None: the last token of a run holds its vector already
    norm: RMSNorm
    entry_region: CacheRegion
    use_hadamard: bool  # by the Hadamard transform, before packing
    dtype: torch.dtype


@operation
def compress(projected: Tensor, compressor: CompressorParams, turn: Tensor, batch: Batch) -> Tensor:
    """Writes an entry for each token that ends a run. Returns those before rotation, [T, width], and zeros elsewhere.

    To be pooled, `projected` is float32. `turn` is that of the first position of the run which each token would end.
    """
    ratio, pooling = compressor.compress_ratio, compressor.pooling
    out = projected.new_zeros(len(projected), len(compressor.norm.weight), dtype=compressor.dtype)
    ends = ((batch.positions >= 0) & (batch.positions % ratio == ratio - 1)).nonzero()[:, 0]
    if len(ends):
        pooled = projected[ends] if pooling is None else _gated_pool(projected, pooling, ends, batch)
        out[ends] = apply_rms_norm(pooled.to(compressor.dtype), compressor.norm)
        entries = apply_rope(out[ends], turn[ends])
        records = encode_records(
            hadamard_transform(entries) if compressor.use_hadamard else entries,
            2 * turn.shape[1],
            compressor.entry_region,
        )
        write_records(batch, compressor.entry_region, batch.seq_indices[ends], batch.positions[ends] // ratio, records)
    return out


def _gated_pool(projected: Tensor, pooling: PoolingParams, ends: Tensor, batch: Batch) -> Tensor:
    """A softmax over the items, for each channel on its own."""
    ratio, halves, width = pooling.position_bias.shape
    item = torch.arange(halves * ratio, device=ends.device)
    back = item.flip(0)
    positions = batch.positions[ends, None] - back  # [entries, items]
    columns = slice(pooling.first_column, pooling.first_column + 2 * halves * width)
    items = projected[:, columns][(ends[:, None] - back).clamp_min(0)]
    carried = back > batch.tokens_before[ends, None]
    rows = batch.seq_indices[ends, None].expand_as(carried)
    items[carried] = read_records(batch, pooling.compressor_state, rows[carried], positions[carried]).view(
        torch.float32
    )[:, columns]

    items = items.unflatten(2, (2, halves, width)).transpose(2, 3)[:, item, item // ratio]
    exists = positions[..., None] >= 0
    gates = (items[:, :, 1] + pooling.position_bias[item % ratio, item // ratio]).where(exists, -torch.inf)
    pooled: Tensor = (gates.softmax(1) * items[:, :, 0].where(exists, 0)).sum(1)
    return pooled
