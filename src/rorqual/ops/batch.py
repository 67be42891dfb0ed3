"""The tokens of one step, and the cache that they read and write."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

TILE_TOKENS = 64


class Tile(NamedTuple):
    tokens: slice  # of the batch
    row: int
    position: int  # of its first token
    before: int  # tokens of the same chunk in front of it

    @property
    def end(self) -> int:
        return int(self.position + self.tokens.stop - self.tokens.start)


@dataclass(frozen=True)
class Batch:
    """Chunks of different sequences, end to end. A padding token has position -1: it reads and writes no page."""

    token_ids: Tensor  # [T] int32, as are the next four
    positions: Tensor
    rows: Tensor  # of the page table
    before: Tensor  # tokens of the same chunk in front of this one
    after: Tensor  # and behind it
    tile_starts: Tensor  # [tiles + 1] int32. A tile is a run of at most TILE_TOKENS tokens of one chunk
    host_tile_starts: list[int]
    max_length: int  # no position reaches this
    pages: Tensor  # [pages, page bytes] uint8. Bytes that no live record covers are arbitrary, NaN included
    page_table: Tensor  # [rows, entries] int32
    workspace: Tensor  # float32, for scratch that grows with the context

    @property
    def tile_count(self) -> int:
        return len(self.host_tile_starts) - 1

    @cached_property
    def tiles(self) -> list[Tile]:
        """All but padding. This waits for the device, so it is for the torch twins alone."""
        rows, positions, before = self.rows.tolist(), self.positions.tolist(), self.before.tolist()
        return [
            Tile(slice(start, stop), rows[start], positions[start], before[start])
            for start, stop in pairwise(self.host_tile_starts)
            if positions[start] >= 0
        ]
