"""The host-side lengths of a step's chunks, and the index tensors that are derived from them for the device.

A chunk is the tokens of one sequence in one step. A tile is at most `TILE_TOKENS` consecutive tokens of one chunk.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rorqual.batch.context_parallel import CPIndices, compute_gathered_order
from rorqual.device.transfer import upload_packed

TILE_TOKENS = 64

T = TypeVar("T")


class Tiling(NamedTuple):
    """The division of a batch's chunks into tiles."""

    tokens_before: np.ndarray  # [num_tokens] int. Each token's offset in its chunk.
    tile_indices: np.ndarray  # [num_tokens] int. The tile that holds each token.
    tile_starts: np.ndarray  # [num_tiles + 1] int. Each tile's first token, followed by num_tokens.


def compute_tiling(query_lens: np.ndarray) -> Tiling:
    """Divides chunks of the given lengths, [num_chunks] int, into tiles."""
    chunk_ends = query_lens.cumsum()
    chunk_starts = chunk_ends - query_lens
    num_tokens = chunk_ends[-1]

    tokens_before = np.arange(num_tokens) - chunk_starts.repeat(query_lens)
    is_tile_start = tokens_before % TILE_TOKENS == 0
    return Tiling(
        tokens_before=tokens_before,
        tile_indices=is_tile_start.cumsum() - 1,
        tile_starts=np.append(np.flatnonzero(is_tile_start), num_tokens),
    )


class ReducedBatchIndices(NamedTuple):
    """The index tensors of a batch from which the first tokens of some chunks have been dropped."""

    kept_range: slice | None  # The kept tokens in the batch before the drop, if they are consecutive.
    # [num_kept_tokens] int32. Each kept token's index in the batch before the drop.
    kept_indices: Tensor
    # The remaining tensors become the reduced batch's fields of the same names.
    unsharded_indices: Tensor  # [num_kept_tokens] int32
    tokens_before: Tensor  # [num_kept_tokens] int32
    tile_indices: Tensor  # [num_kept_tokens] int32
    tile_starts: Tensor  # [num_tiles + 1] int32


class GatherGroup(NamedTuple):
    """Consecutive prefills of a batch, whose indexer keys are gathered into one contiguous buffer."""

    tokens: slice  # The group's tokens in the batch.
    max_keys_per_seq: int
    num_keys: int
    seq_indices: Tensor  # [num_prefills] int32
    cu_num_keys: Tensor  # [num_prefills + 1] int32. Each prefill's first key in the buffer, followed by `num_keys`.
    key_starts: Tensor  # [num_group_tokens] int32. The first key in the buffer of each token's sequence.


@dataclass(frozen=True)
class HostMetadata:
    """The lengths of a step's chunks, held on the host so that planning never waits for the device.

    Decodes come before prefills. Every method memoizes its result, so all layers share one upload. A step that runs a
    second time uploads nothing, which allows it to be captured in a CUDA graph.
    """

    # [num_chunks] int. Each chunk's row in the page table.
    seq_indices: np.ndarray
    # [num_chunks] int. The sequence's length after this step. For a decode it is only an upper bound.
    seq_lens: np.ndarray
    # [num_chunks] int. The chunk's number of tokens. A context-parallel shard counts only its own tokens.
    query_lens: np.ndarray
    # [num_chunks] int. The first position whose output from the last layer is needed.
    needed_from: np.ndarray
    num_decodes: int
    # [num_tokens] int. Each token's context-parallel rank. It is None if there is nothing left to shard.
    cp_ranks: np.ndarray | None = None
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def drop_unneeded(self, lookback: int, device: torch.device) -> tuple["HostMetadata", ReducedBatchIndices]:
        """Describes the batch without the tokens that are more than `lookback` positions before `needed_from`."""

        def compute() -> tuple[HostMetadata, ReducedBatchIndices]:
            first_positions = (self.seq_lens - self.query_lens).clip(0)
            num_dropped = (self.needed_from - lookback - first_positions).clip(0, self.query_lens)
            return self._drop_first_tokens(num_dropped, device)

        return self._memoize(("drop_unneeded", lookback), compute)

    def keep_chunk_ends(self, max_len: int, device: torch.device) -> tuple["HostMetadata", ReducedBatchIndices]:
        """Describes the batch with only the last `max_len` tokens of each chunk."""
        num_dropped = (self.query_lens - max_len).clip(0)
        return self._memoize(("keep_chunk_ends", max_len), lambda: self._drop_first_tokens(num_dropped, device))

    def _drop_first_tokens(
        self, num_dropped: np.ndarray, device: torch.device
    ) -> tuple["HostMetadata", ReducedBatchIndices]:
        """Describes the batch without the first tokens of each chunk. `num_dropped` is [num_chunks] int."""
        query_lens = self.query_lens - num_dropped

        tiling = compute_tiling(query_lens)
        first_kept = self.query_lens.cumsum() - query_lens
        kept_indices = first_kept.repeat(query_lens) + tiling.tokens_before

        cp_ranks = None if self.cp_ranks is None else self.cp_ranks[kept_indices]
        metadata = replace(self, query_lens=query_lens, cp_ranks=cp_ranks)
        arrays = (
            kept_indices,
            np.arange(len(kept_indices)),
            tiling.tokens_before,
            tiling.tile_indices,
            tiling.tile_starts,
        )
        is_consecutive = len(kept_indices) > 0 and kept_indices[-1] - kept_indices[0] == len(kept_indices) - 1
        kept_range = slice(int(kept_indices[0]), int(kept_indices[-1]) + 1) if is_consecutive else None
        return metadata, ReducedBatchIndices(kept_range, *upload_packed(arrays, device))

    def cp_shard(self, cp_rank: int, cp_size: int, device: torch.device) -> tuple["HostMetadata", CPIndices]:
        """Describes one context-parallel rank's shard, which is padded to the length of the longest shard."""

        def compute() -> tuple[HostMetadata, CPIndices]:
            assert self.cp_ranks is not None
            token_to_gathered, shard_tokens = compute_gathered_order(self.cp_ranks, cp_size)
            local_to_token = shard_tokens[cp_rank]

            num_chunks = len(self.query_lens)
            token_to_chunk = np.arange(num_chunks).repeat(self.query_lens)
            local_to_chunk = token_to_chunk[self.cp_ranks == cp_rank]
            query_lens = np.bincount(local_to_chunk, minlength=num_chunks)

            # The padding is tiled as one more chunk.
            num_padding = len(local_to_token) - len(local_to_chunk)
            tiling = compute_tiling(np.append(query_lens, num_padding))

            metadata = replace(self, query_lens=query_lens, cp_ranks=None)
            arrays = (
                token_to_gathered,
                shard_tokens.ravel().clip(0),
                local_to_token,
                tiling.tile_indices,
                tiling.tile_starts,
            )
            return metadata, CPIndices._make(upload_packed(arrays, device))

        return self._memoize("cp_shard", compute)

    def plan_gather_groups(
        self, compress_ratio: int, top_k: int, max_keys: int, device: torch.device
    ) -> list[GatherGroup]:
        """Divides the prefills that have tokens in this batch into groups of at most `max_keys` indexer keys.

        A prefill with more keys than that is a group by itself. A prefill with at most `top_k` keys selects them all
        without scoring them, so none of its keys is gathered.
        """

        def compute() -> list[GatherGroup]:
            chunk_indices, first_token = self._find_prefills()
            num_keys = self.seq_lens[chunk_indices] // compress_ratio
            num_keys = np.where(num_keys > top_k, num_keys, 0)

            groups = []
            while len(chunk_indices):
                group_size = max(int(num_keys.cumsum().searchsorted(max_keys, "right")), 1)
                group = self._build_gather_group(chunk_indices[:group_size], num_keys[:group_size], first_token, device)
                groups.append(group)
                chunk_indices = chunk_indices[group_size:]
                num_keys = num_keys[group_size:]
                first_token = group.tokens.stop
            return groups

        return self._memoize(("gather_groups", compress_ratio), compute)

    def _build_gather_group(
        self, chunk_indices: np.ndarray, num_keys: np.ndarray, first_token: int, device: torch.device
    ) -> GatherGroup:
        """Builds the group of the given chunks. `chunk_indices` and `num_keys` are both [num_prefills] int."""
        query_lens = self.query_lens[chunk_indices]
        cu_num_keys = np.append(0, num_keys.cumsum())
        key_starts = cu_num_keys[:-1].repeat(query_lens)
        arrays = (self.seq_indices[chunk_indices], cu_num_keys, key_starts)
        device_seq_indices, device_cu_num_keys, device_key_starts = upload_packed(arrays, device)
        return GatherGroup(
            tokens=slice(first_token, first_token + int(query_lens.sum())),
            max_keys_per_seq=int(num_keys.max()),
            num_keys=int(cu_num_keys[-1]),
            seq_indices=device_seq_indices,
            cu_num_keys=device_cu_num_keys,
            key_starts=device_key_starts,
        )

    def _find_prefills(self) -> tuple[np.ndarray, int]:
        """Returns the chunk indices of the prefills that have tokens in this batch, and their first token's index."""
        chunk_indices = np.flatnonzero(self.query_lens[self.num_decodes :]) + self.num_decodes
        first_token = int(self.query_lens[: self.num_decodes].sum())
        return chunk_indices, first_token

    def _memoize(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Calls `compute` once for each key. A key leaves out the arguments that are the same throughout a step."""
        if key not in self._memo:
            self._memo[key] = compute()
        result: T = self._memo[key]
        return result
