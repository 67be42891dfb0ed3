"""What the host knows of a step's chunks, and the index arrays that it derives for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rorqual.batch.context_parallel import Dealing
from rorqual.device.transfer import upload_parts

TILE_TOKENS = 64

T = TypeVar("T")


class KeyRun(NamedTuple):
    """Some neighbouring prompts, whose keys are gathered end to end."""

    tokens: slice  # of the batch
    longest: int  # the most keys of one
    total: int
    rows: Tensor  # int32, by prompt: of the page table
    offsets: Tensor  # and where its keys start; then `total`
    starts: Tensor  # by token: its prompt's offset


class KeyTable(NamedTuple):
    """Room for every record that the prompts attend to. From a prompt's middle row, entries go down and windows up."""

    first: int  # token of the first prompt
    rows: int
    most_entries: int  # of one prompt
    most_window_rows: int
    lasts: Tensor  # int32, by prompt: its last token
    middles: Tensor  # by token


@dataclass(frozen=True)
class Spans:
    """By chunk. Decodes come first, and their ends are only upper bounds.

    Each method remembers its result. So a step that runs again uploads nothing, and a graph of it can be captured.
    """

    rows: np.ndarray
    ends: np.ndarray
    sizes: np.ndarray  # of a context rank's part, just the tokens that it has
    needed_from: np.ndarray
    decodes: int
    owners: np.ndarray | None = None  # by token: its context rank
    _memory: dict[Any, Any] = field(default_factory=dict, init=False)

    def narrowed(self, lookback: int, device: torch.device) -> tuple["Spans", list[Tensor]]:
        """Also the kept tokens' indices, their count from 0, and their `offsets`."""

        def derive() -> tuple[Spans, list[Tensor]]:
            sizes = self.sizes - (self.needed_from - lookback - (self.ends - self.sizes).clip(0)).clip(0, self.sizes)
            before, *tiling = offsets(sizes)
            kept = (self.sizes.cumsum() - sizes).repeat(sizes) + before
            spans = replace(self, sizes=sizes, owners=None if self.owners is None else self.owners[kept])
            return spans, upload_parts((kept, np.arange(len(kept)), before, *tiling), device)

        return self._remembered(("narrowed", lookback), derive)

    def part(self, rank: int, ranks: int, device: torch.device) -> tuple["Spans", Dealing]:
        """One context rank's tokens, padded to the number that the busiest has."""

        def derive() -> tuple[Spans, Dealing]:
            assert self.owners is not None
            counts = np.bincount(self.owners, minlength=ranks)
            width, order = counts.max(), np.empty_like(self.owners)
            order[self.owners.argsort(kind="stable")] = np.flatnonzero(np.arange(width) < counts[:, None])
            dealt = np.full(ranks * width, -1)
            dealt[order] = np.arange(len(order))
            chunks = np.arange(len(self.sizes)).repeat(self.sizes)
            sizes = np.bincount(chunks[self.owners == rank], minlength=len(self.sizes))
            tiling = offsets(np.append(sizes, width - counts[rank]))[1:]
            parts = order, dealt.clip(0), dealt[rank * width : (rank + 1) * width], *tiling
            return replace(self, sizes=sizes, owners=None), Dealing(*upload_parts(parts, device))

        return self._remembered("part", derive)

    def key_runs(self, ratio: int, picks: int, capacity: int, device: torch.device) -> list[KeyRun]:
        """For the prompts that have tokens here. One whose every key will be picked needs none gathered."""

        def derive() -> list[KeyRun]:
            chunks, first = self._prompts()
            counts = self.ends[chunks] // ratio
            counts, runs = counts * (counts > picks), []
            while len(chunks):
                taken = max(int(counts.cumsum().searchsorted(capacity, "right")), 1)
                places, sizes = np.append(0, counts[:taken].cumsum()), self.sizes[chunks[:taken]]
                parts = upload_parts((self.rows[chunks[:taken]], places, places[:-1].repeat(sizes)), device)
                tokens = slice(first, first + int(sizes.sum()))
                runs.append(KeyRun(tokens, int(counts[:taken].max()), int(places[-1]), *parts))
                chunks, counts, first = chunks[taken:], counts[taken:], tokens.stop
            return runs

        return self._remembered(("keys", ratio), derive)

    def key_table(
        self, whole: np.ndarray, ratio: int, window: int, tokens: int, device: torch.device
    ) -> KeyTable | None:
        """For the prompts that have any of these `tokens`, if there are some. `whole` has their sizes on all ranks."""

        def derive() -> KeyTable | None:
            chunks, first = self._prompts()
            if not len(chunks):
                return None
            entries, windows = self.ends[chunks] // ratio if ratio else 0 * chunks, whole[chunks] + window
            ends = (entries + windows).cumsum()
            middles = np.pad((ends - windows).repeat(self.sizes[chunks]), (first, tokens - self.sizes.sum()))
            parts = upload_parts((self.sizes.cumsum()[chunks] - 1, middles), device)
            return KeyTable(first, int(ends[-1]), int(entries.max()), int(windows.max()), *parts)

        return self._remembered(("table", ratio), derive)

    def _prompts(self) -> tuple[np.ndarray, int]:
        """The chunks of those that have tokens here, and the first such token."""
        return np.flatnonzero(self.sizes[self.decodes :]) + self.decodes, int(self.sizes[: self.decodes].sum())

    def _remembered(self, key: object, derive: Callable[[], T]) -> T:
        if key not in self._memory:
            self._memory[key] = derive()
        result: T = self._memory[key]
        return result


def offsets(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's place in its chunk, its tile, and where the tiles start."""
    ends = sizes.cumsum()
    before = np.arange(ends[-1]) - (ends - sizes).repeat(sizes)
    opens = before % TILE_TOKENS == 0
    return before, opens.cumsum() - 1, np.append(np.flatnonzero(opens), ends[-1])
