"""Looks up a step's Engram rows in the tables that stay on the host."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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

    A decode's tokens are sampled and drafted by the previous step, so fetching its rows waits for that step. The rows
    of prefills are fetched first, while that step still runs.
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
        # [1 + num_speculative_tokens, 1 + history_len]. In a decode's history followed by its input, these are the
        # columns of each input token's n-gram, newest first.
        self._ngram_columns = np.arange(1 + num_speculative_tokens)[:, None] + np.arange(history_len, -1, -1)
        self._background_thread = ThreadPoolExecutor(1, thread_name_prefix="rorqual-engram-prefill")

    def admit(self, admitted_seqs: Sequence[AdmittedSequence]) -> None:
        """Notes the tokens that precede each sequence's first chunk, with -1 for positions before its start."""
        history_len = self.host_embedding.history_len
        for seq in admitted_seqs:
            positions = range(seq.num_computed_tokens - history_len, seq.num_computed_tokens)
            history = [seq.token_ids[position] if position >= 0 else -1 for position in positions]
            self.recent_token_ids[seq.seq_idx, :history_len] = history

    def add_pending_step(self, sampled: SampledTokens) -> None:
        # A decode need not wait for the middle of a prompt, which neither gives it a token nor reads its buffer.
        if any(chunk.needs_sampling or chunk.token_ids is None for chunk in sampled.chunks):
            self._pending_steps.append(sampled)
        self.read_pending_steps(num_left_pending=_MAX_PENDING_STEPS)

    def read_pending_steps(self, num_left_pending: int = 0) -> None:
        """Waits for all but the last `num_left_pending` steps, and notes what they sampled, accepted and drafted."""
        while len(self._pending_steps) > num_left_pending:
            sampled = self._pending_steps.popleft()
            # The GPU is waiting for what follows the wait, so all that can be done before it is.
            chunks = [chunk for chunk in sampled.chunks if chunk.needs_sampling]
            if not chunks:
                sampled.wait()
                continue
            seq_indices = np.array([chunk.seq_idx for chunk in chunks])
            token_ids = sampled.token_ids.numpy()
            if sampled.next_input_ids is None:
                sampled.wait()
                self.next_input_ids[seq_indices, 0] = token_ids
                continue

            sample_starts = np.cumsum([0, *(chunk.num_samples for chunk in chunks)])[:-1]
            next_input_ids = sampled.next_input_ids.numpy()
            sampled.wait()
            # A chunk's last accepted token is not a draft.
            self.num_accepted_drafts[seq_indices] = np.add.reduceat(token_ids >= 0, sample_starts, dtype=int) - 1
            self.next_input_ids[seq_indices] = next_input_ids[seq_indices]

    def fetch(self, chunks: Sequence[ScheduledChunk]) -> Tensor:
        """Returns the chunks' Engram rows on the host, as [num_tokens, bytes_per_token] uint8."""
        decodes = [chunk for chunk in chunks if chunk.token_ids is None]
        # Decodes come first in a batch.
        assert not decodes or chunks[len(decodes) - 1] is decodes[-1]
        prefills = chunks[len(decodes) :]

        engram_rows = self._allocate_rows(chunks)
        if prefills:
            ngrams = self._take_prefill_ngrams(prefills)
            self._gather(ngrams, engram_rows[-len(ngrams) :])
        if decodes:
            for _ in self.iter_fetch_decodes(decodes, engram_rows.numpy()):
                pass
        return engram_rows

    def fetch_in_background(self, prefills: Sequence[ScheduledChunk]) -> Future[Tensor]:
        """Does what `fetch` does on another thread, so that decodes go on while a long prompt's rows are read."""
        ngrams = self._take_prefill_ngrams(prefills)
        return self._background_thread.submit(self._gather, ngrams, self._allocate_rows(prefills))

    def iter_fetch_decodes(self, decodes: Sequence[ScheduledChunk], out: np.ndarray) -> Iterator[int]:
        """Writes the decodes' rows to the start of `out`, and yields as `HostEmbedding.iter_gather` does."""
        history_len = self.host_embedding.history_len
        seq_indices, query_lens = np.array([(chunk.seq_idx, chunk.num_tokens) for chunk in decodes]).T
        # Each row of `all_token_ids` will hold a decode's history, and then its input.
        all_token_ids = np.empty((len(decodes), history_len + self.next_input_ids.shape[1]), np.int64)
        rows, depths = np.nonzero(np.arange(self.next_input_ids.shape[1]) < query_lens[:, None])
        ngram_offsets = rows[:, None] * all_token_ids.shape[1] + self._ngram_columns[depths]
        seq_column = seq_indices[:, None]
        history_offsets = seq_column * self.recent_token_ids.shape[1] + np.arange(history_len)
        out = out[: len(rows)]

        self.read_pending_steps()
        # Each accepted draft moves a sequence's history forward by one column.
        history = self.recent_token_ids.take(history_offsets + self.num_accepted_drafts[seq_column])
        all_token_ids[:, :history_len] = history
        all_token_ids[:, history_len:] = self.next_input_ids.take(seq_indices, axis=0)
        yield from self.host_embedding.iter_gather(all_token_ids.take(ngram_offsets), out)

        self.recent_token_ids[seq_indices] = all_token_ids[:, 1:]
        self._rollback_token_ids[seq_indices] = history

    def rollback(self, seq_indices: list[int]) -> None:
        """Undoes the last fetch for these sequences, whose decodes will run again."""
        history_len = self.host_embedding.history_len
        self.recent_token_ids[seq_indices, :history_len] = self._rollback_token_ids[seq_indices]
        self.num_accepted_drafts[seq_indices] = 0

    def close(self) -> None:
        self._pending_steps.clear()
        self.host_embedding.close()
        self._background_thread.shutdown(cancel_futures=True)

    def _allocate_rows(self, chunks: Sequence[ScheduledChunk]) -> Tensor:
        shape = (sum(chunk.num_tokens for chunk in chunks), self.host_embedding.bytes_per_token)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.pin_memory)

    def _take_prefill_ngrams(self, prefills: Sequence[ScheduledChunk]) -> np.ndarray:
        """Returns the [num_tokens, 1 + history_len] n-grams, newest first, and advances the sequences' histories."""
        history_len = self.host_embedding.history_len
        ngrams = []
        for chunk in prefills:
            assert chunk.token_ids is not None
            all_token_ids = np.concatenate((self.recent_token_ids[chunk.seq_idx, :history_len], chunk.token_ids))
            ngrams.append(sliding_window_view(all_token_ids, 1 + history_len)[:, ::-1])
            self.recent_token_ids[chunk.seq_idx, :history_len] = all_token_ids[-history_len:]
        return np.concatenate(ngrams)

    def _gather(self, ngrams: np.ndarray, out: Tensor) -> Tensor:
        for _ in self.host_embedding.iter_gather(ngrams, out.numpy()):
            pass
        return out
