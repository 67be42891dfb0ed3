"""The tokens of one step, and the cache that they read and write."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.ops.transfer import upload_parts

TILE_TOKENS = 64
_BY_TOKEN = "token_ids", "positions", "rows", "after", "needed", "replayed", "next_ids"


@dataclass(frozen=True)
class Spans:
    """What the host knows of each chunk."""

    starts: np.ndarray  # first positions; for a decode, only roughly
    sizes: np.ndarray
    needed_from: np.ndarray
    # A step that runs again uploads nothing, so a graph of it can be captured.
    _narrowed: dict[int, tuple["Spans", list[Tensor]]] = field(default_factory=dict, init=False)

    def narrowed(self, lookback: int, device: torch.device) -> tuple["Spans", list[Tensor]]:
        """Also the kept tokens' indices, then their `offsets`."""
        if lookback not in self._narrowed:
            kept = self.sizes - (self.needed_from - lookback - self.starts).clip(0, self.sizes)
            before, *tiling = offsets(kept)
            parts = upload_parts(((self.sizes.cumsum() - kept).repeat(kept) + before, before, *tiling), device)
            self._narrowed[lookback] = Spans(self.starts + self.sizes - kept, kept, self.needed_from), parts
        return self._narrowed[lookback]


class Outline(NamedTuple):
    """All that the host may decide by. A graph freezes it, so it must hold for every batch that the graph takes."""

    max_length: int  # no position reaches this
    longest: int  # no chunk has more tokens
    decoding: bool = False  # every token is needed
    spans: Spans | None = None  # None in a graph for many batches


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
    """Chunks of different sequences, end to end.

    A padding token has position -1: it reads and writes no page. It may stand at either end of any chunk.
    """

    token_ids: Tensor  # [T] int32, as are the next nine
    positions: Tensor
    rows: Tensor  # of the page table
    before: Tensor  # tokens of the same chunk in front of this one
    after: Tensor  # and behind it
    floors: Tensor  # no window row exists before this position
    needed: Tensor  # nothing will ask for the last layer's output at an earlier position
    replayed: Tensor  # 1 if its entries are cached already, and must not be written
    next_ids: Tensor  # the token that follows its chunk, if that is known
    tile_of: Tensor  # a tile is a run of at most TILE_TOKENS tokens of one chunk
    tile_starts: Tensor  # [tiles + 1] int32; the last tiles may be empty
    fetched: Tensor | None  # [T, bytes] uint8, from tables that stay on the host
    outline: Outline
    pages: Tensor  # [pages, page bytes] uint8. Bytes that no live record covers are arbitrary, NaN included
    page_table: Tensor  # [rows, entries] int32
    workspace: Tensor  # float32, for scratch that grows with the context
    _visible: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def tiles(self) -> list[Tile]:
        """Less their padding. This waits for the device, so it is for the torch twins alone."""
        columns = [column.tolist() for column in (self.rows, self.positions, self.before, self.floors)]
        real = ([t for t in range(*tile) if columns[1][t] >= 0] for tile in pairwise(self.tile_starts.tolist()))
        return [Tile(slice(run[0], run[-1] + 1), *(column[run[0]] for column in columns)) for run in real if run]

    @cached_property
    def real(self) -> Tensor | slice:
        """Selects all but padding; for the twins too."""
        real = self.positions >= 0
        return slice(None) if real.all() else real

    def visible(self, ratio: int) -> Tensor:
        """How many finished runs of `ratio` tokens each token can see."""
        if ratio not in self._visible:
            self._visible[ratio] = (self.positions + 1) // ratio
        return self._visible[ratio]

    def narrowed(self, lookback: int) -> tuple["Batch", Tensor | None]:
        """The tokens from `lookback` before what is needed, as if there were no earlier ones.

        The others are dropped, and the indices of the kept ones returned. In a graph they turn into padding instead.
        """
        spans = self.outline.spans
        if self.outline.decoding or (spans is not None and spans.needed_from.max() <= lookback):
            return self, None
        floors = self.floors.maximum(self.needed - lookback)
        if spans is None:
            return replace(self, floors=floors, positions=self.positions.where(self.positions >= floors, -1)), None
        spans, (kept, before, tile_of, tile_starts) = spans.narrowed(lookback, floors.device)
        names = *_BY_TOKEN, *["fetched"] * (self.fetched is not None)
        batch = replace(
            self,
            **{name: getattr(self, name).index_select(0, kept) for name in names},
            before=before,
            floors=floors.index_select(0, kept),
            tile_of=tile_of,
            tile_starts=tile_starts,
            outline=self.outline._replace(spans=spans),
        )
        return batch, kept

    def widened(self, token_ids: Tensor) -> "Batch":
        """Of a batch of single tokens: each becomes a chunk, [chunks, size]."""
        count, size = token_ids.shape
        index = torch.arange(count * size + 1, dtype=torch.int32, device=token_ids.device)
        chunk, before = index[:-1] // size, index[:-1] % size
        positions, zeros = self.positions.index_select(0, chunk), torch.zeros_like(chunk)
        return replace(
            self,
            token_ids=token_ids.flatten(),
            positions=(positions + before).where(positions >= 0, -1),
            rows=self.rows.index_select(0, chunk),
            before=before,
            after=size - 1 - before,
            floors=zeros,
            needed=zeros,
            replayed=zeros,
            next_ids=zeros,
            tile_of=chunk,
            tile_starts=index[: count + 1] * size,
            outline=self.outline._replace(longest=size),
        )


def offsets(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's place in its chunk, its tile, and where the tiles start."""
    ends = sizes.cumsum()
    before = np.arange(ends[-1]) - (ends - sizes).repeat(sizes)
    opens = before % TILE_TOKENS == 0
    return before, opens.cumsum() - 1, np.append(np.flatnonzero(opens), ends[-1])
