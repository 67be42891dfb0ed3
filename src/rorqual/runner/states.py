"""What the device knows of each running sequence. The host never reads it back."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from rorqual.device.transfer import to_pinned, upload
from rorqual.heartbeat import record_progress
from rorqual.ops.sampling import GENERATED, IN_PROMPT, NO_TOKEN, STOP_TOKEN, SamplerState, min_p_to_cutoff
from rorqual.scheduler.output import AdmittedSequence


class SequenceStates:
    """One more row than there are sequences: the last is the spare, which padding uses."""

    def __init__(
        self, sequences: int, vocab_size: int, device: torch.device, drafts: int = 0, samples_drafts: bool = False
    ) -> None:
        count, self.padding_idx, self.num_speculative_tokens, self.device = sequences + 1, sequences, drafts, device
        self.max_lengths = torch.full(
            (count,), -1, dtype=torch.int32, device=device
        )  # the most tokens that a row may feed
        self.arange = torch.arange(max(count, 1 + drafts), dtype=torch.int32, device=device)
        self.sampler = SamplerState(
            torch.full_like(self.max_lengths, -1),
            torch.full((count, 1 + drafts), NO_TOKEN, dtype=torch.int32, device=device),
            torch.zeros(count, 6, dtype=torch.float32, device=device),
            torch.zeros(count, 5, dtype=torch.int64, device=device),
            torch.empty(count, vocab_size, dtype=torch.int32, device=device),
            torch.empty(count, vocab_size, dtype=torch.float32, device=device),
            torch.empty(count, drafts, vocab_size, dtype=torch.float16, device=device) if samples_drafts else None,
            torch.zeros(count, 2, dtype=torch.int32, device=device),
            torch.zeros(sequences * (1 + drafts), -(-vocab_size // 32), dtype=torch.int32, device=device),
        )

    def set_bitmasks(self, masks: Mapping[int, list[bytes]], same_as: Mapping[int, int] | None = None) -> None:
        """By row, for its first draws. A row in `same_as` uses another's. They hold until `unrestrict`."""
        masked, counts = np.zeros(self.sampler.bitmask_ranges.shape, np.int32), np.array([*map(len, masks.values())])
        masked[list(masks)] = np.stack((counts.cumsum() - counts, counts), 1)
        if same_as:
            masked[list(same_as)] = masked[list(same_as.values())]
        bits = np.frombuffer(bytearray().join(chain(*masks.values())), np.int32).reshape(counts.sum(), -1)
        self.sampler.bitmask_ranges.copy_(to_pinned(masked, self.device), non_blocking=True)
        self.sampler.bitmasks[: len(bits)].copy_(to_pinned(bits, self.device), non_blocking=True)

    def clear_bitmasks(self) -> None:
        self.sampler.bitmask_ranges.zero_()

    def rollback(self, rows: list[int]) -> None:
        """Undoes a decode that has drawn nothing. Its tokens stay upcoming, and will be written to the same places."""
        self.sampler.lengths[upload(np.array(rows), self.device)] -= 1

    def admit(self, admissions: Sequence[AdmittedSequence]) -> None:
        reals, integers = [], []
        for admission in admissions:
            how = admission.sampling_params
            penalties = how.repetition_penalty, how.presence_penalty, how.frequency_penalty
            adjusted = bool(penalties != (1, 0, 0) or how.logit_bias or how.min_tokens)
            reals.append((how.temperature, how.top_p, min_p_to_cutoff(how.min_p), *penalties))
            may_stop, limit = admission.prompt_len + how.min_tokens, admission.prompt_len + how.max_tokens - 1
            integers.append(
                (
                    admission.seq_idx,
                    admission.num_computed_tokens,
                    limit,
                    how.seed,
                    how.top_k,
                    may_stop,
                    adjusted,
                    how.is_draft_invariant,
                )
            )
            if adjusted:
                self._fill_penalty_tables(admission)
                record_progress()
        table = upload(np.array(integers, np.int64), self.device)
        rows = table[:, 0]
        self.sampler.lengths[rows], self.max_lengths[rows] = table[:, 1:3].int().T
        self.sampler.next_input_ids.index_fill_(0, rows, NO_TOKEN)
        self.sampler.int_params[rows] = table[:, 3:]
        self.sampler.float_params[rows] = upload(np.clip(reals, -1e30, 1e30).astype(np.float32), self.device)

    def _fill_penalty_tables(self, admission: AdmittedSequence) -> None:
        vocab_size, how = self.sampler.token_history.shape[1], admission.sampling_params
        tokens = np.array(admission.token_ids)
        history = np.bincount(tokens[admission.prompt_len :], minlength=vocab_size).astype(np.int32) * GENERATED
        history[tokens[: admission.prompt_len]] |= IN_PROMPT
        history[list(how.stop_token_ids)] |= STOP_TOKEN
        bias = np.zeros(vocab_size, np.float32)
        bias[list(how.logit_bias)] = list(how.logit_bias.values())
        self.sampler.token_history[admission.seq_idx].copy_(to_pinned(history, self.device), non_blocking=True)
        self.sampler.logit_bias[admission.seq_idx].copy_(to_pinned(bias, self.device), non_blocking=True)
