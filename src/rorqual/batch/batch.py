"""The tokens of one step, and the cache that they read and write."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.context_parallel import CPIndices
from rorqual.batch.host_metadata import HostMetadata
from rorqual.parallel.group import Group

_PER_TOKEN_FIELDS = (
    "token_ids",
    "positions",
    "seq_indices",
    "tokens_before",
    "tokens_after",
    "window_start",
    "needed_from",
    "is_replayed",
    "next_token_ids",
)


class BatchDescriptor(NamedTuple):
    """All that the host may decide by. A graph freezes it, so it must hold for every batch that the graph takes."""

    max_seq_len: int  # no position reaches this
    max_query_len: int  # no chunk has more tokens
    is_decode: bool = False  # every token is needed
    host_metadata: HostMetadata | None = None  # None in a graph for many batches
    use_gathered_indexer: bool = False  # the indexer gathers the prompts' keys


class TokenTile(NamedTuple):
    """Its positions ascend, but under context parallelism they have gaps."""

    tokens: slice  # of the batch
    seq_idx: int
    first_position: int  # of its first token
    tokens_before: int  # tokens of the same chunk in front of it
    window_start: int
    end_position: int  # its last position, plus one
    last_unsharded_idx: int  # of its last token


class CPShardInfo(NamedTuple):
    """How a batch is one context rank's part of another."""

    unsharded: "Batch"
    cp_group: Group
    indices: CPIndices


@dataclass(frozen=True)
class Batch:
    """Chunks of different sequences, end to end.

    A padding token has position -1: it reads and writes no page. It may stand at either end of any chunk.
    """

    token_ids: Tensor  # [T] int32, as are the next ten
    positions: Tensor
    seq_indices: Tensor  # of the page table
    tokens_before: Tensor  # tokens of the same chunk in front of this one
    tokens_after: Tensor  # and behind it
    window_start: Tensor  # no window row exists before this position
    needed_from: Tensor  # nothing will ask for the last layer's output at an earlier position
    is_replayed: Tensor  # 1 if its entries are cached already, and must not be written
    next_token_ids: Tensor  # the token that follows its chunk, if that is known
    unsharded_indices: Tensor  # its index in the whole batch
    tile_indices: Tensor  # a tile is a run of at most TILE_TOKENS tokens of one chunk
    tile_starts: Tensor  # [tiles + 1] int32; the last tiles may be empty
    engram_rows: Tensor | None  # [T, bytes] uint8, from tables that stay on the host
    descriptor: BatchDescriptor
    pages: Tensor  # [pages, page bytes] uint8. Bytes that no live record covers are arbitrary, NaN included
    page_table: Tensor  # [rows, entries] int32
    workspace: Tensor  # float32, for scratch that grows with the context
    cp_info: CPShardInfo | None = None
    kept_tokens: tuple[Tensor, int] | None = None  # once narrowed: the tokens' first indices, and their number then
    _num_visible_by_ratio: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def tiles(self) -> list[TokenTile]:
        """Less their padding. This waits for the device, so it is for the torch twins alone."""
        tensors = self.seq_indices, self.positions, self.tokens_before, self.window_start, self.unsharded_indices
        rows, positions, before, floors, origins = (tensor.tolist() for tensor in tensors)
        real = ([t for t in range(*tile) if positions[t] >= 0] for tile in pairwise(self.tile_starts.tolist()))
        return [
            TokenTile(slice(a, z + 1), rows[a], positions[a], before[a], floors[a], positions[z] + 1, origins[z])
            for a, z in ((run[0], run[-1]) for run in real if run)
        ]

    @cached_property
    def non_padding(self) -> Tensor | slice:
        """Selects all but padding; for the twins too."""
        real = self.positions >= 0
        return slice(None) if real.all() else real

    def count_visible_entries(self, ratio: int) -> Tensor:
        """How many finished runs of `ratio` tokens each token can see."""
        if ratio not in self._num_visible_by_ratio:
            self._num_visible_by_ratio[ratio] = (self.positions + 1) // ratio
        return self._num_visible_by_ratio[ratio]

    def cp_shard(self, group: Group) -> "Batch":
        """This context rank's tokens. Every rank keeps the whole cache, so what writes to it runs on the `whole`."""
        spans = self.descriptor.host_metadata
        if spans is None or spans.cp_ranks is None:
            return self
        spans, dealing = spans.cp_shard(group.rank, group.size, self.seq_indices.device)
        part = self._select_tokens(
            dealing.local_to_token.clamp_min(0), spans, dealing.tile_indices, dealing.tile_starts
        )
        positions = part.positions.where(dealing.local_to_token >= 0, -1)
        return replace(part, positions=positions, cp_info=CPShardInfo(self, group, dealing), kept_tokens=None)

    @property
    def unsharded(self) -> "Batch":
        return self if self.cp_info is None else self.cp_info.unsharded

    def cp_all_gather(self, x: Tensor) -> Tensor:
        """From a row for each of these tokens to one for each of the whole's."""
        return (
            x
            if self.cp_info is None
            else self.cp_info.cp_group.all_gather(x).index_select(0, self.cp_info.indices.token_to_gathered)
        )

    def cp_select(self, x: Tensor) -> Tensor:
        """The reverse."""
        return x if self.cp_info is None else x.index_select(0, self.unsharded_indices)

    def restore_all_tokens(self, x: Tensor) -> Tensor:
        """A row for each token that the step began with. Those that were dropped get zeros."""
        x, survivors = self.cp_all_gather(x), self.unsharded.kept_tokens
        return x if survivors is None else x.new_zeros(survivors[1], *x.shape[1:]).index_put_(survivors[:1], x)

    def drop_unneeded(self, lookback: int) -> tuple["Batch", Tensor | None]:
        """The tokens from `lookback` before what is needed, as if there were no earlier ones.

        The others are dropped, and the indices of the kept ones returned. In a graph they turn into padding instead.
        """
        spans = self.descriptor.host_metadata
        if self.descriptor.is_decode or (spans is not None and spans.needed_from.max() <= lookback):
            return self, None
        if self.cp_info is not None:  # each token stays on its rank
            whole, kept = self.unsharded.drop_unneeded(lookback)
            if kept is None or not len(kept):
                return whole, kept
            part = whole.cp_shard(self.cp_info.cp_group)
            old_places = self.cp_info.indices.token_to_gathered[kept[part.unsharded_indices]]
            return part, old_places % len(self.seq_indices)  # each rank's part had this many
        floors = self.window_start.maximum(self.needed_from - lookback)
        if spans is None:
            return replace(
                self, window_start=floors, positions=self.positions.where(self.positions >= floors, -1)
            ), None
        spans, (kept, origins, before, *tiling) = spans.drop_unneeded(lookback, floors.device)
        survivors = (self.kept_tokens[0][kept], self.kept_tokens[1]) if self.kept_tokens else (kept, len(floors))
        batch = replace(self, window_start=floors)._select_tokens(kept, spans, *tiling)
        return replace(batch, tokens_before=before, unsharded_indices=origins, kept_tokens=survivors), kept

    def _select_tokens(self, index: Tensor, spans: HostMetadata, tile_of: Tensor, tile_starts: Tensor) -> "Batch":
        names = *_PER_TOKEN_FIELDS, *["engram_rows"] * (self.engram_rows is not None)
        selected = {name: getattr(self, name).index_select(0, index) for name in names}
        outline = self.descriptor._replace(host_metadata=spans)
        return replace(
            self, **selected, unsharded_indices=index, tile_indices=tile_of, tile_starts=tile_starts, descriptor=outline
        )

    def expand_for_drafts(self, token_ids: Tensor) -> "Batch":
        """Of a batch of single tokens: each becomes a chunk, [chunks, size]."""
        count, size = token_ids.shape
        index = torch.arange(count * size + 1, dtype=torch.int32, device=token_ids.device)
        chunk, before = index[:-1] // size, index[:-1] % size
        positions, zeros = self.positions.index_select(0, chunk), torch.zeros_like(chunk)
        return replace(
            self,
            token_ids=token_ids.flatten(),
            positions=(positions + before).where(positions >= 0, -1),
            seq_indices=self.seq_indices.index_select(0, chunk),
            tokens_before=before,
            tokens_after=size - 1 - before,
            window_start=zeros,
            needed_from=zeros,
            is_replayed=zeros,
            next_token_ids=zeros,
            unsharded_indices=index[:-1],
            tile_indices=chunk,
            tile_starts=index[: count + 1] * size,
            descriptor=self.descriptor._replace(max_query_len=size),
        )
