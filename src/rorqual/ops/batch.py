"""The tokens of one step, and the cache that they read and write."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rorqual.ops.transfer import joined, upload

TILE_TOKENS = 64


class Span(NamedTuple):
    """What the host knows of a chunk."""

    start: int  # its first position; for a decode, an upper bound
    size: int
    needed_from: int  # nothing will ask for the last layer's output at an earlier position


class Tile(NamedTuple):
    tokens: slice  # of the batch
    row: int
    position: int  # of its first token
    before: int  # tokens of the same chunk in front of it
    floor: int

    @property
    def end(self) -> int:
        return int(self.position + self.tokens.stop - self.tokens.start)


@dataclass(frozen=True)
class Batch:
    """Chunks of different sequences, end to end. A padding token has position -1: it reads and writes no page."""

    token_ids: Tensor  # [T] int32, as are the next six
    positions: Tensor
    rows: Tensor  # of the page table
    before: Tensor  # tokens of the same chunk in front of this one
    after: Tensor  # and behind it
    floors: Tensor  # no window row exists before this position
    replayed: Tensor  # 1 if its entries are cached already, and must not be written
    fetched: Tensor | None  # [T, bytes] uint8, from tables that stay on the host
    tile_starts: Tensor  # [tiles + 1] int32. A tile is a run of at most TILE_TOKENS tokens of one chunk
    host_tile_starts: list[int]
    spans: list[Span]
    max_length: int  # no position reaches this
    pages: Tensor  # [pages, page bytes] uint8. Bytes that no live record covers are arbitrary, NaN included
    page_table: Tensor  # [rows, entries] int32
    workspace: Tensor  # float32, for scratch that grows with the context
    _visible: dict[int, Tensor] = field(default_factory=dict, init=False)

    @property
    def tile_count(self) -> int:
        return len(self.host_tile_starts) - 1

    @cached_property
    def tiles(self) -> list[Tile]:
        """All but padding. This waits for the device, so it is for the torch twins alone."""
        columns = [column.tolist() for column in (self.rows, self.positions, self.before, self.floors)]
        starts = pairwise(self.host_tile_starts)
        tiles = (Tile(slice(start, stop), *(column[start] for column in columns)) for start, stop in starts)
        return [tile for tile in tiles if tile.position >= 0]

    def visible(self, ratio: int) -> Tensor:
        """How many finished runs of `ratio` tokens each token can see."""
        if ratio not in self._visible:
            self._visible[ratio] = (self.positions + 1) // ratio
        return self._visible[ratio]

    def narrowed(self, lookback: int) -> tuple["Batch", Tensor] | None:
        """The tokens from `lookback` before what is needed, as if there were no earlier ones, and their indices.

        None if that changes nothing, as in every decode.
        """
        starts, sizes, needed = np.array(self.spans).T
        floors = needed - lookback
        if not (floors > 0).any():
            return None
        kept = sizes - (floors - starts).clip(0, sizes)
        before, tile_starts = chunk_offsets(kept)
        array, sections = joined(
            ((sizes.cumsum() - kept).repeat(kept) + before, before, floors.repeat(kept), tile_starts)
        )
        buffer = upload(array, self.positions.device)
        index, new_before, new_floors, new_tile_starts = (buffer[section] for section in sections)
        spans = zip((starts + sizes - kept).tolist(), kept.tolist(), needed.tolist(), strict=True)
        names = "token_ids", "positions", "rows", "after", "replayed", *["fetched"] * (self.fetched is not None)
        batch = replace(
            self,
            **{name: getattr(self, name).index_select(0, index) for name in names},
            before=new_before,
            floors=new_floors.maximum(self.floors.index_select(0, index)),
            tile_starts=new_tile_starts,
            host_tile_starts=tile_starts.tolist(),
            spans=[Span(*span) for span in spans],
        )
        return batch, index


def chunk_offsets(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's place in its chunk, and where the tiles start."""
    ends = sizes.cumsum()
    before = np.arange(ends[-1]) - (ends - sizes).repeat(sizes)
    return before, np.append(np.flatnonzero(before % TILE_TOKENS == 0), ends[-1])
