"""The tokens of one step as a flat, ragged batch, together with the KV cache that they read and write."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.batch.context_parallel import CPIndices
from rorqual.batch.host_metadata import HostMetadata, ReducedBatchIndices
from rorqual.device.host_signal import HostSignal
from rorqual.parallel.group import Group

# The fields of `Batch` that a shard or a reduced batch takes unchanged for each of its tokens.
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
    """Host-side bounds on a batch, from which launchers choose kernels and grids.

    A CUDA graph freezes those choices, so a graph's descriptor must hold for every batch that the graph replays.
    """

    max_seq_len: int  # Every position is less than this.
    max_query_len: int  # No chunk has more tokens than this.
    is_decode: bool = False  # If true, all chunks are decodes, so the output of every token is needed.
    host_metadata: HostMetadata | None = None  # It is None in a CUDA graph that serves many different batches.
    use_gathered_indexer: bool = False  # If true, the indexer gathers the prefills' keys before it scores them.


class TokenTile(NamedTuple):
    """A host-side copy of one tile's metadata, without the tile's padding, for the reference implementations.

    The tokens' positions ascend. Under context parallelism they have gaps.
    """

    tokens: slice  # The tile's tokens in the batch.
    seq_idx: int
    first_position: int
    tokens_before: int  # The number of tokens of the same chunk that precede the tile.
    window_start: int
    end_position: int  # The last token's position plus one.
    last_unsharded_idx: int  # The last token's index in the unsharded batch.


class CPShardInfo(NamedTuple):
    """Links a context-parallel shard to the batch from which it was taken."""

    unsharded: "Batch"
    cp_group: Group
    indices: CPIndices


class KeptTokens(NamedTuple):
    """Links the result of `Batch.drop_unneeded` to the batch with which the step began."""

    original_indices: Tensor  # [num_tokens] int32. Each remaining token's index in the original batch.
    num_original_tokens: int


class TokenSelection(NamedTuple):
    """Some of a batch's tokens."""

    indices: Tensor  # [num_selected] int32
    token_range: slice | None = None  # This is set if the host knows that the tokens are consecutive.

    def apply(self, x: Tensor) -> Tensor:
        """Selects rows of [num_tokens, ...], as a view if they are consecutive and the view is aligned to 16 bytes."""
        if self.token_range is not None and x.stride(0) * x.itemsize % 16 == 0:
            return x[self.token_range]
        return x.index_select(0, self.indices)

    def apply_to_columns(self, x: Tensor) -> Tensor:
        """Selects columns of [num_rows, num_tokens]. Rows are padded to a multiple of 16, as kernels expect."""
        num_selected = self.indices.shape[0]
        padded_indices = pad(self.indices, (0, -num_selected % 16))
        return x.index_select(1, padded_indices)[:, :num_selected]


@dataclass(frozen=True)
class Batch:
    """The chunks of one step, concatenated. A chunk is the tokens of one sequence in that step.

    A padding token has position -1, and neither reads nor writes the cache. It may be at either end of any chunk.
    """

    # [num_tokens] int32
    token_ids: Tensor
    # [num_tokens] int32. Each token's position in its sequence, or -1 for padding.
    positions: Tensor
    # [num_tokens] int32. The index of each token's sequence, which is its row in the page table.
    seq_indices: Tensor
    # [num_tokens] int32. The number of tokens of the same chunk that precede each token.
    tokens_before: Tensor
    # [num_tokens] int32. The number of tokens of the same chunk that follow each token.
    tokens_after: Tensor
    # [num_tokens] int32. The first position of the sequence that has a sliding-window record. It is 0 unless V4.1 has
    # skipped earlier tokens, either in `drop_unneeded` or in a bounded replay.
    window_start: Tensor
    # [num_tokens] int32. The first position of the sequence whose output from the last layer is needed.
    needed_from: Tensor
    # [num_tokens] int32. It is 1 for a token that V4.1's bounded replay runs again. The compressed entries of such a
    # token are already cached and must not be written.
    is_replayed: Tensor
    # [num_tokens] int32. The id of the token that follows each token's chunk, if that is known.
    next_token_ids: Tensor
    # [num_tokens] int32. Each token's index in the `unsharded` batch.
    unsharded_indices: Tensor
    # [num_tokens] int32. The tile that holds each token. A tile is at most TILE_TOKENS consecutive tokens of one chunk.
    tile_indices: Tensor
    # [num_tiles + 1] int32. Each tile's first token, followed by num_tokens. The last tiles may be empty.
    tile_starts: Tensor
    # [num_tokens, num_bytes] uint8. Each token's rows of V4.1's Engram tables, which stay in host memory.
    engram_rows: Tensor | None
    descriptor: BatchDescriptor
    # [num_pages, page_bytes] uint8. The KV cache. Bytes outside the live records are arbitrary, and may decode to NaN.
    pages: Tensor
    # [max_num_seqs + 1, page_table_width] int32
    page_table: Tensor
    # [workspace_floats] float32. Scratch memory for temporaries that grow with the context, such as indexer scores.
    workspace: Tensor
    # This is set if the host writes `engram_rows` while the step runs. Its parts are the Engram layers.
    engram_signal: HostSignal | None = None
    # This is set if the batch is one context-parallel rank's shard.
    cp_info: CPShardInfo | None = None
    # This is set if `drop_unneeded` has removed tokens. In a shard it is None, and the `unsharded` batch has it.
    kept_tokens: KeptTokens | None = None
    # This holds the results of `count_visible_entries` that are known already.
    num_visible_by_ratio: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def tiles(self) -> list[TokenTile]:
        """The tiles that hold any real token. This waits for the device, so only reference implementations use it."""
        seq_indices = self.seq_indices.tolist()
        positions = self.positions.tolist()
        tokens_before = self.tokens_before.tolist()
        window_start = self.window_start.tolist()
        unsharded_indices = self.unsharded_indices.tolist()

        tiles = []
        for start, end in pairwise(self.tile_starts.tolist()):
            real_tokens = [token for token in range(start, end) if positions[token] >= 0]
            if not real_tokens:
                continue
            first, last = real_tokens[0], real_tokens[-1]
            tile = TokenTile(
                tokens=slice(first, last + 1),
                seq_idx=seq_indices[first],
                first_position=positions[first],
                tokens_before=tokens_before[first],
                window_start=window_start[first],
                end_position=positions[last] + 1,
                last_unsharded_idx=unsharded_indices[last],
            )
            tiles.append(tile)
        return tiles

    @cached_property
    def non_padding(self) -> Tensor | slice:
        """An index that selects the real tokens. This waits for the device, so only reference implementations use it.

        It is a [num_tokens] bool mask, or a full slice if the batch has no padding.
        """
        is_real = self.positions >= 0
        return slice(None) if is_real.all() else is_real

    def count_visible_entries(self, compress_ratio: int) -> Tensor:
        """Returns [num_tokens] int32: the number of compressed entries that are complete at each token's position."""
        if compress_ratio not in self.num_visible_by_ratio:
            self.num_visible_by_ratio[compress_ratio] = (self.positions + 1) // compress_ratio
        return self.num_visible_by_ratio[compress_ratio]

    def cp_shard(self, cp_group: Group) -> "Batch":
        """Returns this context-parallel rank's tokens, or the batch itself if the step is not sharded.

        Every rank keeps a full copy of the KV cache, so operations that write to it must run on `unsharded`.
        """
        metadata = self.descriptor.host_metadata
        if metadata is None or metadata.cp_ranks is None:
            return self

        shard_metadata, indices = metadata.cp_shard(cp_group.rank, cp_group.size, self.seq_indices.device)
        shard = self._select_tokens(
            TokenSelection(indices.local_to_token.clamp_min(0)),
            shard_metadata,
            tile_indices=indices.tile_indices,
            tile_starts=indices.tile_starts,
        )
        return replace(
            shard,
            positions=shard.positions.where(indices.local_to_token >= 0, -1),
            cp_info=CPShardInfo(self, cp_group, indices),
            kept_tokens=None,
        )

    @property
    def unsharded(self) -> "Batch":
        """The batch with the tokens of all context-parallel ranks. It is this batch, unless this is a shard."""
        return self if self.cp_info is None else self.cp_info.unsharded

    def cp_all_gather(self, x: Tensor) -> Tensor:
        """All-gathers each rank's [num_tokens, ...] into [num_unsharded_tokens, ...], in the unsharded order."""
        if self.cp_info is None:
            return x
        gathered = self.cp_info.cp_group.all_gather(x)
        return gathered.index_select(0, self.cp_info.indices.token_to_gathered)

    def cp_select(self, x: Tensor) -> Tensor:
        """Selects this context-parallel rank's rows, [num_tokens, ...], from [num_unsharded_tokens, ...]."""
        return x if self.cp_info is None else x.index_select(0, self.unsharded_indices)

    def restore_all_tokens(self, x: Tensor) -> Tensor:
        """Expands [num_tokens, ...] to one row for each token with which the step began.

        This undoes both `cp_shard` and `drop_unneeded`. The rows of dropped tokens are zero.
        """
        x = self.cp_all_gather(x)
        kept_tokens = self.unsharded.kept_tokens
        if kept_tokens is None:
            return x
        restored = x.new_zeros(kept_tokens.num_original_tokens, *x.shape[1:])
        return restored.index_put_((kept_tokens.original_indices,), x)

    def drop_unneeded(self, lookback: int) -> tuple["Batch", TokenSelection | None]:
        """Drops the tokens that are more than `lookback` positions before `needed_from`.

        V4.1 calls this before each layer of its decoder, where earlier tokens affect no output that is needed. The
        remaining tokens attend to their sliding windows as if the dropped tokens did not exist.

        Returns:
            The reduced batch, and the tokens of this batch that it kept. The selection is None if no row was removed.
            That includes a batch without host metadata: its shape is fixed by a CUDA graph, so the unneeded tokens
            become padding instead.
        """
        metadata = self.descriptor.host_metadata
        if self.descriptor.is_decode or (metadata is not None and metadata.needed_from.max() <= lookback):
            return self, None
        if self.cp_info is not None:
            return self._drop_unneeded_from_shard(self.cp_info, lookback)

        window_start = self.window_start.maximum(self.needed_from - lookback)
        if metadata is None:
            positions = self.positions.where(self.positions >= window_start, -1)
            return replace(self, window_start=window_start, positions=positions), None

        return replace(self, window_start=window_start)._reduce(*metadata.drop_unneeded(lookback, window_start.device))

    def keep_chunk_ends(self, max_len: int) -> tuple["Batch", TokenSelection | None]:
        """Keeps the last `max_len` tokens of each chunk of an unsharded batch, which are all that a ring retains.

        The results are those of `drop_unneeded`. A batch without host metadata keeps all of its tokens.
        """
        metadata = self.descriptor.host_metadata
        if metadata is None or self.descriptor.max_query_len <= max_len:
            return self, None
        return self._reduce(*metadata.keep_chunk_ends(max_len, self.positions.device))

    def _reduce(self, reduced_metadata: HostMetadata, indices: ReducedBatchIndices) -> tuple["Batch", TokenSelection]:
        """Drops the first tokens of some chunks, as the host has planned it."""
        kept_indices = indices.kept_indices
        if self.kept_tokens is None:
            kept_tokens = KeptTokens(kept_indices, len(self.positions))
        else:
            original_indices = self.kept_tokens.original_indices[kept_indices]
            kept_tokens = KeptTokens(original_indices, self.kept_tokens.num_original_tokens)
        selection = TokenSelection(kept_indices, indices.kept_range)

        reduced = self._select_tokens(
            selection, reduced_metadata, tile_indices=indices.tile_indices, tile_starts=indices.tile_starts
        )
        reduced = replace(
            reduced,
            tokens_before=indices.tokens_before,
            unsharded_indices=indices.unsharded_indices,
            kept_tokens=kept_tokens,
        )
        return reduced, selection

    def _drop_unneeded_from_shard(self, cp_info: CPShardInfo, lookback: int) -> tuple["Batch", TokenSelection | None]:
        """Reduces the unsharded batch and shards it again. Each token stays on its rank, so no rows are exchanged."""
        unsharded, selection = cp_info.unsharded.drop_unneeded(lookback)
        if selection is None or not len(selection.indices):
            return unsharded, selection

        shard = unsharded.cp_shard(cp_info.cp_group)
        old_unsharded_indices = selection.indices[shard.unsharded_indices]
        old_gathered_indices = cp_info.indices.token_to_gathered[old_unsharded_indices]
        old_shard_len = len(self.seq_indices)
        return shard, TokenSelection(old_gathered_indices % old_shard_len)

    def _select_tokens(
        self, selection: TokenSelection, metadata: HostMetadata, tile_indices: Tensor, tile_starts: Tensor
    ) -> "Batch":
        """Returns a batch of the selected tokens, with the given metadata and tiles."""
        fields = torch.stack([getattr(self, name) for name in _PER_TOKEN_FIELDS])  # One gather then serves them all.
        selected: dict[str, Any] = dict(zip(_PER_TOKEN_FIELDS, selection.apply_to_columns(fields), strict=True))
        engram_rows = None if self.engram_rows is None else selection.apply(self.engram_rows)
        return replace(
            self,
            **selected,
            engram_rows=engram_rows,
            unsharded_indices=selection.indices,
            tile_indices=tile_indices,
            tile_starts=tile_starts,
            descriptor=self.descriptor._replace(host_metadata=metadata),
        )
