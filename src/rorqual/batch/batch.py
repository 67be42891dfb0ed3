"""The tokens of one step, and the cache that they read and write."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.context_parallel import Dealing
from rorqual.batch.host_metadata import Spans
from rorqual.parallel.group import Group

_BY_TOKEN = "token_ids", "positions", "rows", "before", "after", "floors", "needed", "replayed", "next_ids"


class Outline(NamedTuple):
    """All that the host may decide by. A graph freezes it, so it must hold for every batch that the graph takes."""

    max_length: int  # no position reaches this
    longest: int  # no chunk has more tokens
    decoding: bool = False  # every token is needed
    spans: Spans | None = None  # None in a graph for many batches
    gathers: bool = False  # the indexer gathers the prompts' keys


class Tile(NamedTuple):
    """Its positions ascend, but under context parallelism they have gaps."""

    tokens: slice  # of the batch
    row: int
    position: int  # of its first token
    before: int  # tokens of the same chunk in front of it
    floor: int
    end: int  # its last position, plus one
    origin: int  # of its last token


class Split(NamedTuple):
    """How a batch is one context rank's part of another."""

    whole: "Batch"
    group: Group
    dealing: Dealing


@dataclass(frozen=True)
class Batch:
    """Chunks of different sequences, end to end.

    A padding token has position -1: it reads and writes no page. It may stand at either end of any chunk.
    """

    token_ids: Tensor  # [T] int32, as are the next ten
    positions: Tensor
    rows: Tensor  # of the page table
    before: Tensor  # tokens of the same chunk in front of this one
    after: Tensor  # and behind it
    floors: Tensor  # no window row exists before this position
    needed: Tensor  # nothing will ask for the last layer's output at an earlier position
    replayed: Tensor  # 1 if its entries are cached already, and must not be written
    next_ids: Tensor  # the token that follows its chunk, if that is known
    origins: Tensor  # its index in the whole batch
    tile_of: Tensor  # a tile is a run of at most TILE_TOKENS tokens of one chunk
    tile_starts: Tensor  # [tiles + 1] int32; the last tiles may be empty
    fetched: Tensor | None  # [T, bytes] uint8, from tables that stay on the host
    outline: Outline
    pages: Tensor  # [pages, page bytes] uint8. Bytes that no live record covers are arbitrary, NaN included
    page_table: Tensor  # [rows, entries] int32
    workspace: Tensor  # float32, for scratch that grows with the context
    split: Split | None = None
    survivors: tuple[Tensor, int] | None = None  # once narrowed: the tokens' first indices, and their number then
    _visible: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def tiles(self) -> list[Tile]:
        """Less their padding. This waits for the device, so it is for the torch twins alone."""
        tensors = self.rows, self.positions, self.before, self.floors, self.origins
        rows, positions, before, floors, origins = (tensor.tolist() for tensor in tensors)
        real = ([t for t in range(*tile) if positions[t] >= 0] for tile in pairwise(self.tile_starts.tolist()))
        return [
            Tile(slice(a, z + 1), rows[a], positions[a], before[a], floors[a], positions[z] + 1, origins[z])
            for a, z in ((run[0], run[-1]) for run in real if run)
        ]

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

    def part(self, group: Group) -> "Batch":
        """This context rank's tokens. Every rank keeps the whole cache, so what writes to it runs on the `whole`."""
        spans = self.outline.spans
        if spans is None or spans.owners is None:
            return self
        spans, dealing = spans.part(group.rank, group.size, self.rows.device)
        part = self._select(dealing.own.clamp_min(0), spans, dealing.tile_of, dealing.tile_starts)
        positions = part.positions.where(dealing.own >= 0, -1)
        return replace(part, positions=positions, split=Split(self, group, dealing), survivors=None)

    @property
    def whole(self) -> "Batch":
        return self if self.split is None else self.split.whole

    def gather(self, x: Tensor) -> Tensor:
        """From a row for each of these tokens to one for each of the whole's."""
        return x if self.split is None else self.split.group.gather(x).index_select(0, self.split.dealing.order)

    def own(self, x: Tensor) -> Tensor:
        """The reverse."""
        return x if self.split is None else x.index_select(0, self.origins)

    def restore(self, x: Tensor) -> Tensor:
        """A row for each token that the step began with. Those that were dropped get zeros."""
        x, survivors = self.gather(x), self.whole.survivors
        return x if survivors is None else x.new_zeros(survivors[1], *x.shape[1:]).index_put_(survivors[:1], x)

    def narrowed(self, lookback: int) -> tuple["Batch", Tensor | None]:
        """The tokens from `lookback` before what is needed, as if there were no earlier ones.

        The others are dropped, and the indices of the kept ones returned. In a graph they turn into padding instead.
        """
        spans = self.outline.spans
        if self.outline.decoding or (spans is not None and spans.needed_from.max() <= lookback):
            return self, None
        if self.split is not None:  # each token stays on its rank
            whole, kept = self.whole.narrowed(lookback)
            if kept is None or not len(kept):
                return whole, kept
            part = whole.part(self.split.group)
            old_places = self.split.dealing.order[kept[part.origins]]
            return part, old_places % len(self.rows)  # each rank's part had this many
        floors = self.floors.maximum(self.needed - lookback)
        if spans is None:
            return replace(self, floors=floors, positions=self.positions.where(self.positions >= floors, -1)), None
        spans, (kept, origins, before, *tiling) = spans.narrowed(lookback, floors.device)
        survivors = (self.survivors[0][kept], self.survivors[1]) if self.survivors else (kept, len(floors))
        batch = replace(self, floors=floors)._select(kept, spans, *tiling)
        return replace(batch, before=before, origins=origins, survivors=survivors), kept

    def _select(self, index: Tensor, spans: Spans, tile_of: Tensor, tile_starts: Tensor) -> "Batch":
        names = *_BY_TOKEN, *["fetched"] * (self.fetched is not None)
        selected = {name: getattr(self, name).index_select(0, index) for name in names}
        outline = self.outline._replace(spans=spans)
        return replace(self, **selected, origins=index, tile_of=tile_of, tile_starts=tile_starts, outline=outline)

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
            origins=index[:-1],
            tile_of=chunk,
            tile_starts=index[: count + 1] * size,
            outline=self.outline._replace(longest=size),
        )
