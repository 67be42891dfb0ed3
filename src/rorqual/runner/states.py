"""Holds the state of each running sequence on the device.

The device owns lengths and tokens, so a step can start before the host has seen the previous step's results. Of this
state the host reads only `next_input_ids`: for Engram rows, for grammar bitmasks, and to skip absent drafts on a CPU.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from rorqual.device.transfer import to_pinned, upload
from rorqual.heartbeat import record_progress
from rorqual.ops.sampling import (
    GENERATED,
    IN_PROMPT,
    NO_TOKEN,
    STOP_TOKEN,
    FloatParams,
    IntParams,
    SamplerState,
    min_p_to_cutoff,
)
from rorqual.scheduler.output import AdmittedSequence
from rorqual.sizes import cdiv

# Sampling parameters are clipped to this magnitude, so that they stay finite in float32.
_MAX_FLOAT_PARAM = 1e30


class SequenceStates:
    """The tensors that have a row for each sequence index, and a last row, `padding_idx`, that padding uses."""

    def __init__(
        self,
        max_num_seqs: int,
        vocab_size: int,
        device: torch.device,
        num_speculative_tokens: int = 0,
        use_probabilistic_drafts: bool = False,
    ) -> None:
        self.padding_idx = max_num_seqs
        self.num_speculative_tokens = num_speculative_tokens
        self.device = device
        num_rows = max_num_seqs + 1
        decode_query_len = 1 + num_speculative_tokens
        max_num_samples = max_num_seqs * decode_query_len

        draft_logits = None
        if use_probabilistic_drafts:
            draft_logits = torch.empty(num_rows, num_speculative_tokens, vocab_size, dtype=torch.float16, device=device)
        self.sampler = SamplerState(
            lengths=torch.full((num_rows,), -1, dtype=torch.int32, device=device),
            max_lengths=torch.full((num_rows,), -1, dtype=torch.int32, device=device),
            next_input_ids=torch.full((num_rows, decode_query_len), NO_TOKEN, dtype=torch.int32, device=device),
            float_params=torch.zeros(num_rows, len(FloatParams._fields), dtype=torch.float32, device=device),
            int_params=torch.zeros(num_rows, len(IntParams._fields), dtype=torch.int64, device=device),
            token_history=torch.empty(num_rows, vocab_size, dtype=torch.int32, device=device),
            logit_bias=torch.empty(num_rows, vocab_size, dtype=torch.float32, device=device),
            draft_logits=draft_logits,
            draft_maxima=torch.zeros(num_rows, num_speculative_tokens, dtype=torch.int64, device=device),
            bitmask_ranges=torch.zeros(num_rows, 2, dtype=torch.int32, device=device),
            bitmasks=torch.zeros(max_num_samples, cdiv(vocab_size, 32), dtype=torch.int32, device=device),
        )

    def admit(self, admitted_seqs: Sequence[AdmittedSequence]) -> None:
        """Fills the rows of sequences that start, or that resume after a preemption."""
        float_rows = []
        int_rows = []
        for seq in admitted_seqs:
            params = seq.sampling_params
            penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
            needs_penalties = bool(penalties != (1, 0, 0) or params.logit_bias or params.min_tokens)
            float_params = FloatParams(
                temperature=params.temperature,
                top_p=params.top_p,
                log_min_p=min_p_to_cutoff(params.min_p),
                repetition_penalty=params.repetition_penalty,
                presence_penalty=params.presence_penalty,
                frequency_penalty=params.frequency_penalty,
            )
            int_params = IntParams(
                seed=params.seed,
                top_k=params.top_k,
                first_stop_position=seq.prompt_len + params.min_tokens,
                needs_penalties=needs_penalties,
                is_draft_invariant=params.is_draft_invariant,
            )
            max_length = seq.prompt_len + params.max_tokens - 1
            float_rows.append(float_params)
            int_rows.append((seq.seq_idx, seq.num_computed_tokens, max_length, *int_params))
            if needs_penalties:
                self._fill_penalty_tables(seq)
                record_progress()

        # All the integers go to the device in one copy.
        int_table = upload(np.array(int_rows, np.int64), self.device)
        index_column, length_columns, param_columns = int_table.split([1, 2, len(IntParams._fields)], dim=1)
        seq_indices = index_column[:, 0]
        lengths, max_lengths = length_columns.int().T
        self.sampler.lengths[seq_indices] = lengths
        self.sampler.max_lengths[seq_indices] = max_lengths
        self.sampler.next_input_ids.index_fill_(0, seq_indices, NO_TOKEN)
        self.sampler.int_params[seq_indices] = param_columns

        float_table = np.clip(float_rows, -_MAX_FLOAT_PARAM, _MAX_FLOAT_PARAM).astype(np.float32)
        self.sampler.float_params[seq_indices] = upload(float_table, self.device)

    def set_bitmasks(self, by_seq_idx: Mapping[int, list[bytes]], shared_with: Mapping[int, int] | None = None) -> None:
        """Sets the grammar bitmasks, which apply until `clear_bitmasks`.

        A sequence's list has one bitmask for each of its first samples. `shared_with` maps a sequence index to another
        whose bitmasks it uses.
        """
        counts = np.array([len(bitmasks) for bitmasks in by_seq_idx.values()])
        starts = counts.cumsum() - counts
        ranges = np.zeros(self.sampler.bitmask_ranges.shape, np.int32)
        ranges[list(by_seq_idx)] = np.stack((starts, counts), 1)
        if shared_with:
            ranges[list(shared_with)] = ranges[list(shared_with.values())]

        all_bytes = bytearray().join(chain(*by_seq_idx.values()))
        bitmasks = np.frombuffer(all_bytes, np.int32).reshape(counts.sum(), -1)
        self.sampler.bitmask_ranges.copy_(to_pinned(ranges, self.device), non_blocking=True)
        self.sampler.bitmasks[: len(bitmasks)].copy_(to_pinned(bitmasks, self.device), non_blocking=True)

    def clear_bitmasks(self) -> None:
        self.sampler.bitmask_ranges.zero_()

    def rollback(self, seq_indices: list[int]) -> None:
        """Undoes the forward pass of decodes that will sample nothing.

        Their tokens stay in `next_input_ids`, so the next step runs them again at the same positions.
        """
        self.sampler.lengths[upload(np.array(seq_indices), self.device)] -= 1

    def _fill_penalty_tables(self, seq: AdmittedSequence) -> None:
        """Fills a sequence's rows of `token_history` and `logit_bias`."""
        vocab_size = self.sampler.token_history.shape[1]
        params = seq.sampling_params
        token_ids = np.array(seq.token_ids)
        prompt_ids = token_ids[: seq.prompt_len]
        generated_ids = token_ids[seq.prompt_len :]

        history = np.bincount(generated_ids, minlength=vocab_size).astype(np.int32) * GENERATED
        history[prompt_ids] |= IN_PROMPT
        history[list(params.stop_token_ids)] |= STOP_TOKEN
        logit_bias = np.zeros(vocab_size, np.float32)
        logit_bias[list(params.logit_bias)] = list(params.logit_bias.values())

        self.sampler.token_history[seq.seq_idx].copy_(to_pinned(history, self.device), non_blocking=True)
        self.sampler.logit_bias[seq.seq_idx].copy_(to_pinned(logit_bias, self.device), non_blocking=True)
