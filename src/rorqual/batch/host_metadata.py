"""What the host knows of a step's chunks, and the index arrays that it derives for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rorqual.batch.context_parallel import CPIndices
from rorqual.device.transfer import upload_packed

TILE_TOKENS = 64

T = TypeVar("T")


class GatherGroup(NamedTuple):
    """Some neighbouring prompts, whose keys are gathered end to end."""

    tokens: slice  # of the batch
    max_keys_per_seq: int  # the most keys of one
    num_keys: int
    seq_indices: Tensor  # int32, by prompt: of the page table
    cu_num_keys: Tensor  # and where its keys start; then `total`
    key_starts: Tensor  # by token: its prompt's offset


class KeyTablePlan(NamedTuple):
    """Room for every record that the prompts attend to. From a prompt's middle row, entries go down and windows up."""

    first_prefill_token: int  # token of the first prompt
    num_rows: int
    max_entries: int  # of one prompt
    max_window_rows: int
    last_token_indices: Tensor  # int32, by prompt: its last token
    base_rows: Tensor  # by token


@dataclass(frozen=True)
class HostMetadata:
    """By chunk. Decodes come first, and their ends are only upper bounds.

    Each method remembers its result. So a step that runs again uploads nothing, and a graph of it can be captured.
    """

    seq_indices: np.ndarray
    seq_lens: np.ndarray
    query_lens: np.ndarray  # of a context rank's part, just the tokens that it has
    needed_from: np.ndarray
    num_decodes: int
    cp_ranks: np.ndarray | None = None  # by token: its context rank
    _memo: dict[Any, Any] = field(default_factory=dict, init=False)

    def drop_unneeded(self, lookback: int, device: torch.device) -> tuple["HostMetadata", list[Tensor]]:
        """Also the kept tokens' indices, their count from 0, and their `offsets`."""

        def derive() -> tuple[HostMetadata, list[Tensor]]:
            sizes = self.query_lens - (self.needed_from - lookback - (self.seq_lens - self.query_lens).clip(0)).clip(
                0, self.query_lens
            )
            before, *tiling = compute_tiling(sizes)
            kept = (self.query_lens.cumsum() - sizes).repeat(sizes) + before
            spans = replace(self, query_lens=sizes, cp_ranks=None if self.cp_ranks is None else self.cp_ranks[kept])
            return spans, upload_packed((kept, np.arange(len(kept)), before, *tiling), device)

        return self._memoize(("narrowed", lookback), derive)

    def cp_shard(self, rank: int, ranks: int, device: torch.device) -> tuple["HostMetadata", CPIndices]:
        """One context rank's tokens, padded to the number that the busiest has."""

        def derive() -> tuple[HostMetadata, CPIndices]:
            assert self.cp_ranks is not None
            counts = np.bincount(self.cp_ranks, minlength=ranks)
            width, order = counts.max(), np.empty_like(self.cp_ranks)
            order[self.cp_ranks.argsort(kind="stable")] = np.flatnonzero(np.arange(width) < counts[:, None])
            dealt = np.full(ranks * width, -1)
            dealt[order] = np.arange(len(order))
            chunks = np.arange(len(self.query_lens)).repeat(self.query_lens)
            sizes = np.bincount(chunks[self.cp_ranks == rank], minlength=len(self.query_lens))
            tiling = compute_tiling(np.append(sizes, width - counts[rank]))[1:]
            parts = order, dealt.clip(0), dealt[rank * width : (rank + 1) * width], *tiling
            return replace(self, query_lens=sizes, cp_ranks=None), CPIndices(*upload_packed(parts, device))

        return self._memoize("part", derive)

    def plan_gather_groups(self, ratio: int, picks: int, capacity: int, device: torch.device) -> list[GatherGroup]:
        """For the prompts that have tokens here. One whose every key will be picked needs none gathered."""

        def derive() -> list[GatherGroup]:
            chunks, first = self._find_prefills()
            counts = self.seq_lens[chunks] // ratio
            counts, runs = counts * (counts > picks), []
            while len(chunks):
                taken = max(int(counts.cumsum().searchsorted(capacity, "right")), 1)
                places, sizes = np.append(0, counts[:taken].cumsum()), self.query_lens[chunks[:taken]]
                parts = upload_packed((self.seq_indices[chunks[:taken]], places, places[:-1].repeat(sizes)), device)
                tokens = slice(first, first + int(sizes.sum()))
                runs.append(GatherGroup(tokens, int(counts[:taken].max()), int(places[-1]), *parts))
                chunks, counts, first = chunks[taken:], counts[taken:], tokens.stop
            return runs

        return self._memoize(("keys", ratio), derive)

    def plan_key_table(
        self, whole: np.ndarray, ratio: int, window: int, tokens: int, device: torch.device
    ) -> KeyTablePlan | None:
        """For the prompts that have any of these `tokens`, if there are some. `whole` has their sizes on all ranks."""

        def derive() -> KeyTablePlan | None:
            chunks, first = self._find_prefills()
            if not len(chunks):
                return None
            entries, windows = self.seq_lens[chunks] // ratio if ratio else 0 * chunks, whole[chunks] + window
            ends = (entries + windows).cumsum()
            middles = np.pad((ends - windows).repeat(self.query_lens[chunks]), (first, tokens - self.query_lens.sum()))
            parts = upload_packed((self.query_lens.cumsum()[chunks] - 1, middles), device)
            return KeyTablePlan(first, int(ends[-1]), int(entries.max()), int(windows.max()), *parts)

        return self._memoize(("table", ratio), derive)

    def _find_prefills(self) -> tuple[np.ndarray, int]:
        """The chunks of those that have tokens here, and the first such token."""
        return np.flatnonzero(self.query_lens[self.num_decodes :]) + self.num_decodes, int(
            self.query_lens[: self.num_decodes].sum()
        )

    def _memoize(self, key: object, derive: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = derive()
        result: T = self._memo[key]
        return result


def compute_tiling(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's place in its chunk, its tile, and where the tiles start."""
    ends = sizes.cumsum()
    before = np.arange(ends[-1]) - (ends - sizes).repeat(sizes)
    opens = before % TILE_TOKENS == 0
    return before, opens.cumsum() - 1, np.append(np.flatnonzero(opens), ends[-1])
