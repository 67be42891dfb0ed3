"""Fetches a step's rows from the tables that stay on the host, just ahead of the step."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rorqual.models.interface import Lookup
from rorqual.scheduler.plan import Admission, Chunk


class Prefetcher:
    """A decode's rows depend on the token that the step before samples, so this is the one place where the host waits
    for the device before a launch. Prompt tokens are fetched first, while that step still runs."""

    def __init__(self, lookup: Lookup, rows: int, pinned: bool) -> None:
        self.lookup, self.pinned = lookup, pinned
        self.recent = np.full((rows, lookup.history), -1)  # the last tokens fed, newest first
        self.sampled = np.zeros(rows, np.int64)
        self._unread: deque[tuple[list[int], Tensor, torch.cuda.Event | None]] = deque()

    def admit(self, admissions: Sequence[Admission]) -> None:
        for row, length, tokens in ((each.row, each.length, each.tokens) for each in admissions):
            self.recent[row] = [
                tokens[length - back] if back <= length else -1 for back in range(1, self.lookup.history + 1)
            ]

    def expect(self, chunks: Sequence[Chunk], tokens: Tensor, done: torch.cuda.Event | None) -> None:
        """`tokens` is what these chunks sample, once the step is done."""
        self._unread.append(([chunk.row for chunk in chunks if chunk.samples], tokens, done))
        self._read_sampled(leave=2)

    def fetch(self, chunks: Sequence[Chunk]) -> Tensor:
        ends = np.cumsum([chunk.size for chunk in chunks])
        fetched = torch.empty(ends[-1], self.lookup.token_bytes, dtype=torch.uint8, pin_memory=self.pinned)
        out, decodes = fetched.numpy(), [index for index, chunk in enumerate(chunks) if chunk.tokens is None]
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.tokens is not None:
                tokens = np.concatenate((self.recent[chunk.row, ::-1], chunk.tokens))
                grams = sliding_window_view(tokens, 1 + self.lookup.history)[:, ::-1]
                self.lookup(grams, out[end - chunk.size : end])
                self.recent[chunk.row] = grams[-1, :-1]
        if decodes:
            assert decodes[-1] == len(decodes) - 1  # they come first
            self._read_sampled(leave=0)
            rows = [chunks[index].row for index in decodes]
            grams = np.column_stack((self.sampled[rows], self.recent[rows]))
            self.lookup(grams, out[: len(decodes)])
            self.recent[rows] = grams[:, :-1]
        return fetched

    def _read_sampled(self, leave: int) -> None:
        while len(self._unread) > leave:
            rows, tokens, done = self._unread.popleft()
            if done is not None:
                done.synchronize()
            self.sampled[rows] = tokens.numpy()
