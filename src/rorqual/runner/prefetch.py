"""Fetches a step's rows from the tables that stay on the host, just ahead of the step."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rorqual.models.interface import HostEmbedding
from rorqual.scheduler.output import AdmittedSequence, ScheduledChunk


class SampledTokens(NamedTuple):
    """On its way to the host."""

    chunks: Sequence[ScheduledChunk]
    token_ids: Tensor  # by draw
    next_input_ids: Tensor | None  # by row; None without drafts, or if nobody reads them
    copy_done: torch.cuda.Event | None


class EngramPrefetcher:
    """A decode's rows depend on the tokens that the step before samples and drafts, so this is the one place where the
    host waits for the device before a launch. Prompt tokens are fetched first, while that step still runs."""

    def __init__(self, lookup: HostEmbedding, rows: int, drafts: int, pinned: bool) -> None:
        self.host_embedding, self.pin_memory = lookup, pinned
        # By row, oldest first: the last tokens that it has fed for certain, then the drafts that followed them.
        self.recent_token_ids = np.full((rows, lookup.history_len + drafts), -1)
        self.num_accepted_drafts = np.zeros(rows, np.int64)  # of those drafts
        self.next_input_ids = np.zeros((rows, 1 + drafts), np.int64)
        self._rollback_token_ids = np.zeros((rows, lookup.history_len), np.int64)  # what its last decode followed
        self._pending_steps: deque[SampledTokens] = deque()

    def admit(self, admissions: Sequence[AdmittedSequence]) -> None:
        history = self.host_embedding.history_len
        for row, length, tokens in ((each.seq_idx, each.num_computed_tokens, each.token_ids) for each in admissions):
            self.recent_token_ids[row, :history] = [
                tokens[at] if at >= 0 else -1 for at in range(length - history, length)
            ]

    def add_pending_step(self, sampled: SampledTokens) -> None:
        self._pending_steps.append(sampled)
        self.read_pending_steps(leave=2)

    def fetch(self, chunks: Sequence[ScheduledChunk]) -> Tensor:
        history, ends = self.host_embedding.history_len, np.cumsum([chunk.num_tokens for chunk in chunks])
        fetched = torch.empty(
            ends[-1], self.host_embedding.bytes_per_token, dtype=torch.uint8, pin_memory=self.pin_memory
        )
        out, decodes = fetched.numpy(), [chunk for chunk in chunks if chunk.token_ids is None]
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.token_ids is not None:
                tokens = np.concatenate((self.recent_token_ids[chunk.seq_idx, :history], chunk.token_ids))
                self.host_embedding(
                    sliding_window_view(tokens, 1 + history)[:, ::-1], out[end - chunk.num_tokens : end]
                )
                self.recent_token_ids[chunk.seq_idx, :history] = tokens[-history:]
        if decodes:
            assert chunks[len(decodes) - 1] is decodes[-1]  # they come first
            self.read_pending_steps()
            rows, sizes = np.array([(chunk.seq_idx, chunk.num_tokens) for chunk in decodes]).T
            kept = self.recent_token_ids[rows[:, None], self.num_accepted_drafts[rows, None] + np.arange(history)]
            tokens = np.hstack((kept, self.next_input_ids[rows]))
            grams = sliding_window_view(tokens, 1 + history, 1)[
                np.arange(self.next_input_ids.shape[1]) < sizes[:, None]
            ]
            self.host_embedding(grams[:, ::-1], out[: len(grams)])
            self.recent_token_ids[rows], self._rollback_token_ids[rows] = tokens[:, 1:], kept
        return fetched

    def close(self) -> None:
        self._pending_steps.clear()
        self.host_embedding.close()

    def rollback(self, rows: list[int]) -> None:
        """The decodes just fetched for these rows will run again."""
        self.recent_token_ids[rows, : self.host_embedding.history_len], self.num_accepted_drafts[rows] = (
            self._rollback_token_ids[rows],
            0,
        )

    def read_pending_steps(self, leave: int = 0) -> None:
        """Waits for all steps but the last `leave`."""
        while len(self._pending_steps) > leave:
            chunks, tokens, upcoming, done = self._pending_steps.popleft()
            if done is not None:
                done.synchronize()
            rows = [chunk.seq_idx for chunk in chunks if chunk.needs_sampling]
            if upcoming is None:
                self.next_input_ids[rows, 0] = tokens.numpy()
            elif rows:
                starts = np.cumsum([0, *(chunk.num_samples for chunk in chunks if chunk.needs_sampling)])[:-1]
                self.num_accepted_drafts[rows] = np.add.reduceat((tokens.numpy() >= 0).astype(int), starts) - 1
                self.next_input_ids[rows] = upcoming.numpy()[rows]
