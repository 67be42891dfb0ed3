"""Packs a step's chunks into one array, so that one copy takes them to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rorqual.ops.batch import Span, chunk_offsets
from rorqual.ops.transfer import joined
from rorqual.scheduler.plan import Chunk

LAST_SAMPLED = -1


class Inputs(NamedTuple):
    """int32 views of one buffer."""

    token_ids: Tensor  # by token; LAST_SAMPLED stands for what only the device knows
    rows: Tensor
    before: Tensor
    after: Tensor
    floors: Tensor
    replayed: Tensor
    tile_starts: Tensor
    chunk_rows: Tensor  # by chunk
    chunk_sizes: Tensor
    sampled_tokens: Tensor  # by chunk that samples: the index of its last token
    sampled_rows: Tensor


class Packed(NamedTuple):
    array: np.ndarray
    sections: list[slice]
    tile_starts: list[int]
    spans: list[Span]

    def views(self, buffer: Tensor) -> Inputs:
        return Inputs(*(buffer[section] for section in self.sections))


def pack(chunks: Sequence[Chunk], spare_row: int) -> Packed:
    """Chunks of the spare row are padding. Its length stays -1, and so does each of their positions."""
    spans = [Span(chunk.end - chunk.size, chunk.size, chunk.needed_from) for chunk in chunks]
    starts, sizes, _ = np.array(spans).T
    rows, samples, floors, replay_ends = np.array([(chunk.row, chunk.samples, *chunk.replay) for chunk in chunks]).T
    real, sampling = rows != spare_row, samples.astype(bool)
    before, tile_starts = chunk_offsets(sizes)
    parts = (
        [token for chunk in chunks for token in chunk.tokens or (LAST_SAMPLED,)],
        rows.repeat(sizes),
        before * real.repeat(sizes),
        sizes.repeat(sizes) - 1 - before,
        floors.repeat(sizes),
        before < (replay_ends - starts).repeat(sizes),
        tile_starts,
        rows,
        sizes * real,
        sizes.cumsum()[sampling] - 1,
        rows[sampling],
    )
    return Packed(*joined(parts), tile_starts.tolist(), spans)
