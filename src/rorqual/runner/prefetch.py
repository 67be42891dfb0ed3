"""Looks up a step's Engram rows in the tables that stay on the host, just before the step is launched."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rorqual.models.interface import HostEmbedding
from rorqual.scheduler.output import AdmittedSequence, ScheduledChunk

# Only decodes read the pending steps, so this bounds the queue during a long prefill. Older steps have already ended.
_MAX_PENDING_STEPS = 2


class SampledTokens(NamedTuple):
    """A step's tokens, which are being copied to the host. They may be read after `wait`."""

    chunks: Sequence[ScheduledChunk]
    # [num_samples] int32. A sample that does not count is negative.
    token_ids: Tensor
    # [max_num_seqs + 1, 1 + num_speculative_tokens] int32. It is None without drafts, or if nothing will read them.
    next_input_ids: Tensor | None
    # This event follows the copies. It is None on a CPU, where the step has already run.
    copy_done: torch.cuda.Event | None

    def wait(self) -> None:
        if self.copy_done is not None:
            self.copy_done.synchronize()


class EngramPrefetcher:
    """Follows each sequence's last tokens on the host, since a token's Engram rows depend on the n-gram that it ends.

    A decode's tokens are sampled and drafted by the previous step, so this is the only place where the host waits for
    the device before a launch. The rows of prefills are fetched first, while that step still runs.
    """

    def __init__(
        self, host_embedding: HostEmbedding, num_seq_indices: int, num_speculative_tokens: int, pin_memory: bool
    ) -> None:
        self.host_embedding = host_embedding
        self.pin_memory = pin_memory
        history_len = host_embedding.history_len

        # These arrays are int64, and have a row for each sequence index.
        # A row holds the last `history_len` committed input tokens, oldest first, and then the drafts that followed.
        self.recent_token_ids = np.full((num_seq_indices, history_len + num_speculative_tokens), -1)
        # How many of the drafts in `recent_token_ids` were accepted.
        self.num_accepted_drafts = np.zeros(num_seq_indices, np.int64)
        # The host's copy of `SamplerState.next_input_ids`.
        self.next_input_ids = np.zeros((num_seq_indices, 1 + num_speculative_tokens), np.int64)
        # The tokens that preceded each sequence's last decode, which `rollback` restores.
        self._rollback_token_ids = np.zeros((num_seq_indices, history_len), np.int64)
        # The launched steps whose tokens have not been read yet, oldest first.
        self._pending_steps: deque[SampledTokens] = deque()

    def admit(self, admitted_seqs: Sequence[AdmittedSequence]) -> None:
        """Notes the tokens that precede each sequence's first chunk, with -1 for positions before its start."""
        history_len = self.host_embedding.history_len
        for seq in admitted_seqs:
            positions = range(seq.num_computed_tokens - history_len, seq.num_computed_tokens)
            history = [seq.token_ids[position] if position >= 0 else -1 for position in positions]
            self.recent_token_ids[seq.seq_idx, :history_len] = history

    def add_pending_step(self, sampled: SampledTokens) -> None:
        self._pending_steps.append(sampled)
        self.read_pending_steps(num_left_pending=_MAX_PENDING_STEPS)

    def read_pending_steps(self, num_left_pending: int = 0) -> None:
        """Waits for all but the last `num_left_pending` steps, and notes what they sampled, accepted and drafted."""
        while len(self._pending_steps) > num_left_pending:
            sampled = self._pending_steps.popleft()
            sampled.wait()
            chunks = [chunk for chunk in sampled.chunks if chunk.needs_sampling]
            seq_indices = [chunk.seq_idx for chunk in chunks]

            if sampled.next_input_ids is None:
                self.next_input_ids[seq_indices, 0] = sampled.token_ids.numpy()
            elif seq_indices:
                sample_starts = np.cumsum([0, *(chunk.num_samples for chunk in chunks)])[:-1]
                is_accepted = sampled.token_ids.numpy() >= 0
                # A chunk's last accepted token is not a draft.
                self.num_accepted_drafts[seq_indices] = np.add.reduceat(is_accepted.astype(int), sample_starts) - 1
                self.next_input_ids[seq_indices] = sampled.next_input_ids.numpy()[seq_indices]

    def fetch(self, chunks: Sequence[ScheduledChunk]) -> Tensor:
        """Returns the chunks' Engram rows on the host, as [num_tokens, bytes_per_token] uint8."""
        chunk_ends = np.cumsum([chunk.num_tokens for chunk in chunks])
        bytes_per_token = self.host_embedding.bytes_per_token
        engram_rows = torch.empty(chunk_ends[-1], bytes_per_token, dtype=torch.uint8, pin_memory=self.pin_memory)
        out = engram_rows.numpy()

        for chunk, end in zip(chunks, chunk_ends, strict=True):
            if chunk.token_ids is not None:
                self._fetch_prefill(chunk.seq_idx, chunk.token_ids, out[end - chunk.num_tokens : end])

        decodes = [chunk for chunk in chunks if chunk.token_ids is None]
        if decodes:
            # Decodes come first in a batch.
            assert chunks[len(decodes) - 1] is decodes[-1]
            self.read_pending_steps()
            self._fetch_decodes(decodes, out)
        return engram_rows

    def rollback(self, seq_indices: list[int]) -> None:
        """Undoes the last fetch for these sequences, whose decodes will run again."""
        history_len = self.host_embedding.history_len
        self.recent_token_ids[seq_indices, :history_len] = self._rollback_token_ids[seq_indices]
        self.num_accepted_drafts[seq_indices] = 0

    def close(self) -> None:
        self._pending_steps.clear()
        self.host_embedding.close()

    def _fetch_prefill(self, seq_idx: int, token_ids: list[int], out: np.ndarray) -> None:
        history_len = self.host_embedding.history_len
        all_token_ids = np.concatenate((self.recent_token_ids[seq_idx, :history_len], token_ids))
        ngrams = sliding_window_view(all_token_ids, 1 + history_len)
        # The embedding takes each n-gram with its newest token first.
        self.host_embedding(ngrams[:, ::-1], out)
        self.recent_token_ids[seq_idx, :history_len] = all_token_ids[-history_len:]

    def _fetch_decodes(self, decodes: Sequence[ScheduledChunk], out: np.ndarray) -> None:
        """Writes the decodes' rows to the start of `out`."""
        history_len = self.host_embedding.history_len
        seq_indices, query_lens = np.array([(chunk.seq_idx, chunk.num_tokens) for chunk in decodes]).T

        # Each accepted draft moves a sequence's history forward by one column.
        history_columns = self.num_accepted_drafts[seq_indices, None] + np.arange(history_len)
        history = self.recent_token_ids[seq_indices[:, None], history_columns]
        all_token_ids = np.hstack((history, self.next_input_ids[seq_indices]))

        is_in_batch = np.arange(self.next_input_ids.shape[1]) < query_lens[:, None]
        ngrams = sliding_window_view(all_token_ids, 1 + history_len, axis=1)[is_in_batch]
        self.host_embedding(ngrams[:, ::-1], out[: len(ngrams)])

        self.recent_token_ids[seq_indices] = all_token_ids[:, 1:]
        self._rollback_token_ids[seq_indices] = history
