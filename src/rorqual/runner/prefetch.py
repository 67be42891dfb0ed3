"""Fetches a step's rows from the tables that stay on the host, just ahead of the step."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rorqual.models.interface import Lookup
from rorqual.scheduler.output import Admission, Chunk


class Sampled(NamedTuple):
    """On its way to the host."""

    chunks: Sequence[Chunk]
    tokens: Tensor  # by draw
    upcoming: Tensor | None  # by row; None without drafts, or if nobody reads them
    done: torch.cuda.Event | None


class Prefetcher:
    """A decode's rows depend on the tokens that the step before samples and drafts, so this is the one place where the
    host waits for the device before a launch. Prompt tokens are fetched first, while that step still runs."""

    def __init__(self, lookup: Lookup, rows: int, drafts: int, pinned: bool) -> None:
        self.lookup, self.pinned = lookup, pinned
        # By row, oldest first: the last tokens that it has fed for certain, then the drafts that followed them.
        self.fed = np.full((rows, lookup.history + drafts), -1)
        self.accepted = np.zeros(rows, np.int64)  # of those drafts
        self.upcoming = np.zeros((rows, 1 + drafts), np.int64)
        self._before = np.zeros((rows, lookup.history), np.int64)  # what its last decode followed
        self._unread: deque[Sampled] = deque()

    def admit(self, admissions: Sequence[Admission]) -> None:
        history = self.lookup.history
        for row, length, tokens in ((each.row, each.length, each.tokens) for each in admissions):
            self.fed[row, :history] = [tokens[at] if at >= 0 else -1 for at in range(length - history, length)]

    def expect(self, sampled: Sampled) -> None:
        self._unread.append(sampled)
        self.catch_up(leave=2)

    def fetch(self, chunks: Sequence[Chunk]) -> Tensor:
        history, ends = self.lookup.history, np.cumsum([chunk.size for chunk in chunks])
        fetched = torch.empty(ends[-1], self.lookup.token_bytes, dtype=torch.uint8, pin_memory=self.pinned)
        out, decodes = fetched.numpy(), [chunk for chunk in chunks if chunk.tokens is None]
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.tokens is not None:
                tokens = np.concatenate((self.fed[chunk.row, :history], chunk.tokens))
                self.lookup(sliding_window_view(tokens, 1 + history)[:, ::-1], out[end - chunk.size : end])
                self.fed[chunk.row, :history] = tokens[-history:]
        if decodes:
            assert chunks[len(decodes) - 1] is decodes[-1]  # they come first
            self.catch_up()
            rows, sizes = np.array([(chunk.row, chunk.size) for chunk in decodes]).T
            kept = self.fed[rows[:, None], self.accepted[rows, None] + np.arange(history)]
            tokens = np.hstack((kept, self.upcoming[rows]))
            grams = sliding_window_view(tokens, 1 + history, 1)[np.arange(self.upcoming.shape[1]) < sizes[:, None]]
            self.lookup(grams[:, ::-1], out[: len(grams)])
            self.fed[rows], self._before[rows] = tokens[:, 1:], kept
        return fetched

    def close(self) -> None:
        self._unread.clear()
        self.lookup.close()

    def take_back(self, rows: list[int]) -> None:
        """The decodes just fetched for these rows will run again."""
        self.fed[rows, : self.lookup.history], self.accepted[rows] = self._before[rows], 0

    def catch_up(self, leave: int = 0) -> None:
        """Waits for all steps but the last `leave`."""
        while len(self._unread) > leave:
            chunks, tokens, upcoming, done = self._unread.popleft()
            if done is not None:
                done.synchronize()
            rows = [chunk.row for chunk in chunks if chunk.samples]
            if upcoming is None:
                self.upcoming[rows, 0] = tokens.numpy()
            elif rows:
                starts = np.cumsum([0, *(chunk.draws for chunk in chunks if chunk.samples)])[:-1]
                self.accepted[rows] = np.add.reduceat((tokens.numpy() >= 0).astype(int), starts) - 1
                self.upcoming[rows] = upcoming.numpy()[rows]
