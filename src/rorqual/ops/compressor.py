"""Pools each finished run of tokens into one cached entry."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.dispatch import operation
from rorqual.ops.formats import encode_fp4, pack_nibbles
from rorqual.ops.latents import encode_latents, hadamard
from rorqual.ops.norm import Norm, normalized
from rorqual.ops.pages import read_records, write_records
from rorqual.ops.region import Region
from rorqual.ops.rope import rotate_tail


class Compressor(NamedTuple):
    """With two halves, an entry pools the first half of the run before it and the second half of its own."""

    column: int  # where its values [halves * width], then its gates, start in a token's projection
    bias: Tensor  # float32 [ratio, halves, width], added to the gates
    norm: Norm
    entries: Region
    makes_keys: bool  # for the indexer, rather than latents
    dtype: torch.dtype


@operation
def compress(projected: Tensor, carry: Region, compressor: Compressor, turn: Tensor, batch: Batch) -> None:
    """Writes an entry for each token that ends a run.

    `projected` is float32 [T, columns], and the ring `carry` holds the rows of earlier chunks. `turn` is that of the
    first position of the run which each token would end.
    """
    ratio, halves, width = compressor.bias.shape
    ends = ((batch.positions >= 0) & (batch.positions % ratio == ratio - 1)).nonzero()[:, 0]
    if not len(ends):
        return
    item = torch.arange(halves * ratio, device=ends.device)
    back = item.flip(0)
    positions = batch.positions[ends, None] - back  # [entries, items]
    columns = slice(compressor.column, compressor.column + 2 * halves * width)
    items = projected[:, columns][(ends[:, None] - back).clamp_min(0)]
    carried = back > batch.before[ends, None]
    rows = batch.rows[ends, None].expand_as(carried)
    items[carried] = read_records(batch, carry, rows[carried], positions[carried]).view(torch.float32)[:, columns]

    items = items.unflatten(2, (2, halves, width)).transpose(2, 3)[:, item, item // ratio]
    exists = positions[..., None] >= 0
    gates = (items[:, :, 1] + compressor.bias[item % ratio, item // ratio]).where(exists, -torch.inf)
    pooled = (gates.softmax(1) * items[:, :, 0].where(exists, 0)).sum(1).to(compressor.dtype)
    entries = rotate_tail(normalized(pooled, compressor.norm), turn[ends])
    if compressor.makes_keys and compressor.entries.scale_bytes:
        codes, exponents = encode_fp4(hadamard(entries))
        records = torch.cat((pack_nibbles(codes), exponents), 1)
    else:
        records = encode_latents(entries, 2 * turn.shape[1], compressor.entries)
    write_records(batch, compressor.entries, batch.rows[ends], batch.positions[ends] // ratio, records)
