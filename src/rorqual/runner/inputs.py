"""Packs a step's chunks into one array, so that one copy takes them to the device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.ops.batch import TILE_TOKENS
from rorqual.scheduler.plan import Chunk

LAST_SAMPLED = -1


class Inputs(NamedTuple):
    """int32 views of one buffer."""

    token_ids: Tensor  # by token; LAST_SAMPLED stands for what only the device knows
    rows: Tensor
    before: Tensor
    after: Tensor
    tile_starts: Tensor
    chunk_rows: Tensor  # by chunk
    chunk_sizes: Tensor
    sampled_tokens: Tensor  # by chunk that samples: the index of its last token
    sampled_rows: Tensor


class Packed(NamedTuple):
    array: np.ndarray
    sections: list[slice]
    tile_starts: list[int]

    def views(self, buffer: Tensor) -> Inputs:
        return Inputs(*(buffer[section] for section in self.sections))


def pack(chunks: Sequence[Chunk], spare_row: int) -> Packed:
    """Chunks of the spare row are padding. Its length stays -1, and so does each of their positions."""
    sizes, rows = np.array([chunk.size for chunk in chunks]), np.array([chunk.row for chunk in chunks])
    ends, real = sizes.cumsum(), rows != spare_row
    samples = np.array([chunk.samples for chunk in chunks])
    before = np.arange(ends[-1]) - (ends - sizes).repeat(sizes)
    tile_starts = np.append(np.flatnonzero(before % TILE_TOKENS == 0), ends[-1])
    parts = (
        [token for chunk in chunks for token in chunk.tokens or (LAST_SAMPLED,)],
        rows.repeat(sizes),
        before * real.repeat(sizes),
        sizes.repeat(sizes) - 1 - before,
        tile_starts,
        rows,
        sizes * real,
        ends[samples] - 1,
        rows[samples],
    )
    # Each section starts on 16 bytes, since Triton compiles anew for a pointer that does not.
    starts = [0, *accumulate(-(-len(part) // 4) * 4 for part in parts)]
    array = np.zeros(starts[-1], np.int32)
    sections = [slice(start, start + len(part)) for start, part in zip(starts, parts, strict=False)]
    for section, part in zip(sections, parts, strict=True):
        array[section] = part
    return Packed(array, sections, tile_starts.tolist())


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory a copy does not wait for the GPU. torch keeps the block until the copy has run."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)
