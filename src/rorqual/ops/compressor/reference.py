"""Pools each finished run of tokens into one cached entry."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import Region
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import encode_records, hadamard, read_records, write_records
from rorqual.ops.norm import Norm, normalized
from rorqual.ops.rope import rotate_tail


class Pooling(NamedTuple):
    """With two halves, an entry pools the first half of the run before it and the second half of its own."""

    carry: Region  # a ring of the projections of earlier chunks
    column: int  # where its values [halves * width], then its gates, start in a token's projection
    bias: Tensor  # float32 [ratio, halves, width], added to the gates


class Compressor(NamedTuple):
    ratio: int
    pooling: Pooling | None  # None: the last token of a run holds its vector already
    norm: Norm
    entries: Region
    spread: bool  # by the Hadamard transform, before packing
    dtype: torch.dtype


@operation
def compress(projected: Tensor, compressor: Compressor, turn: Tensor, batch: Batch) -> Tensor:
    """Writes an entry for each token that ends a run. Returns those before rotation, [T, width], and zeros elsewhere.

    To be pooled, `projected` is float32. `turn` is that of the first position of the run which each token would end.
    """
    ratio, pooling = compressor.ratio, compressor.pooling
    out = projected.new_zeros(len(projected), len(compressor.norm.weight), dtype=compressor.dtype)
    ends = ((batch.positions >= 0) & (batch.positions % ratio == ratio - 1)).nonzero()[:, 0]
    if len(ends):
        pooled = projected[ends] if pooling is None else _pool(projected, pooling, ends, batch)
        out[ends] = normalized(pooled.to(compressor.dtype), compressor.norm)
        entries = rotate_tail(out[ends], turn[ends])
        records = encode_records(
            hadamard(entries) if compressor.spread else entries, 2 * turn.shape[1], compressor.entries
        )
        write_records(batch, compressor.entries, batch.rows[ends], batch.positions[ends] // ratio, records)
    return out


def _pool(projected: Tensor, pooling: Pooling, ends: Tensor, batch: Batch) -> Tensor:
    """A softmax over the items, for each channel on its own."""
    ratio, halves, width = pooling.bias.shape
    item = torch.arange(halves * ratio, device=ends.device)
    back = item.flip(0)
    positions = batch.positions[ends, None] - back  # [entries, items]
    columns = slice(pooling.column, pooling.column + 2 * halves * width)
    items = projected[:, columns][(ends[:, None] - back).clamp_min(0)]
    carried = back > batch.before[ends, None]
    rows = batch.rows[ends, None].expand_as(carried)
    items[carried] = read_records(batch, pooling.carry, rows[carried], positions[carried]).view(torch.float32)[
        :, columns
    ]

    items = items.unflatten(2, (2, halves, width)).transpose(2, 3)[:, item, item // ratio]
    exists = positions[..., None] >= 0
    gates = (items[:, :, 1] + pooling.bias[item % ratio, item // ratio]).where(exists, -torch.inf)
    pooled: Tensor = (gates.softmax(1) * items[:, :, 0].where(exists, 0)).sum(1)
    return pooled
