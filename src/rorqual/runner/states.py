"""What the device knows of each running sequence. The host never reads it back."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from rorqual.device.transfer import staged, upload
from rorqual.heartbeat import beat
from rorqual.ops.sampling import GENERATED, IN_PROMPT, NO_TOKEN, STOPS, SamplerState, log_floor
from rorqual.scheduler.output import Admission


class Rows:
    """One more row than there are sequences: the last is the spare, which padding uses."""

    def __init__(
        self, sequences: int, vocab_size: int, device: torch.device, drafts: int = 0, samples_drafts: bool = False
    ) -> None:
        count, self.spare, self.drafts, self.device = sequences + 1, sequences, drafts, device
        self.limits = torch.full((count,), -1, dtype=torch.int32, device=device)  # the most tokens that a row may feed
        self.counting = torch.arange(max(count, 1 + drafts), dtype=torch.int32, device=device)
        self.sampler = SamplerState(
            torch.full_like(self.limits, -1),
            torch.full((count, 1 + drafts), NO_TOKEN, dtype=torch.int32, device=device),
            torch.zeros(count, 6, dtype=torch.float32, device=device),
            torch.zeros(count, 5, dtype=torch.int64, device=device),
            torch.empty(count, vocab_size, dtype=torch.int32, device=device),
            torch.empty(count, vocab_size, dtype=torch.float32, device=device),
            torch.empty(count, drafts, vocab_size, dtype=torch.float16, device=device) if samples_drafts else None,
            torch.zeros(count, 2, dtype=torch.int32, device=device),
            torch.zeros(sequences * (1 + drafts), -(-vocab_size // 32), dtype=torch.int32, device=device),
        )

    def restrict(self, masks: Mapping[int, list[bytes]], same_as: Mapping[int, int] | None = None) -> None:
        """By row, for its first draws. A row in `same_as` uses another's. They hold until `unrestrict`."""
        masked, counts = np.zeros(self.sampler.masked.shape, np.int32), np.array([*map(len, masks.values())])
        masked[list(masks)] = np.stack((counts.cumsum() - counts, counts), 1)
        if same_as:
            masked[list(same_as)] = masked[list(same_as.values())]
        bits = np.frombuffer(bytearray().join(chain(*masks.values())), np.int32).reshape(counts.sum(), -1)
        self.sampler.masked.copy_(staged(masked, self.device), non_blocking=True)
        self.sampler.masks[: len(bits)].copy_(staged(bits, self.device), non_blocking=True)

    def unrestrict(self) -> None:
        self.sampler.masked.zero_()

    def take_back(self, rows: list[int]) -> None:
        """Undoes a decode that has drawn nothing. Its tokens stay upcoming, and will be written to the same places."""
        self.sampler.lengths[upload(np.array(rows), self.device)] -= 1

    def admit(self, admissions: Sequence[Admission]) -> None:
        reals, integers = [], []
        for admission in admissions:
            how = admission.sampling
            penalties = how.repetition_penalty, how.presence_penalty, how.frequency_penalty
            adjusted = bool(penalties != (1, 0, 0) or how.logit_bias or how.min_tokens)
            reals.append((how.temperature, how.top_p, log_floor(how.min_p), *penalties))
            may_stop, limit = admission.prompt_length + how.min_tokens, admission.prompt_length + how.max_tokens - 1
            integers.append(
                (admission.row, admission.length, limit, how.seed, how.top_k, may_stop, adjusted, how.repeatable)
            )
            if adjusted:
                self._fill_tables(admission)
                beat()
        table = upload(np.array(integers, np.int64), self.device)
        rows = table[:, 0]
        self.sampler.lengths[rows], self.limits[rows] = table[:, 1:3].int().T
        self.sampler.upcoming.index_fill_(0, rows, NO_TOKEN)
        self.sampler.integers[rows] = table[:, 3:]
        self.sampler.reals[rows] = upload(np.clip(reals, -1e30, 1e30).astype(np.float32), self.device)

    def _fill_tables(self, admission: Admission) -> None:
        vocab_size, how = self.sampler.history.shape[1], admission.sampling
        tokens = np.array(admission.tokens)
        history = np.bincount(tokens[admission.prompt_length :], minlength=vocab_size).astype(np.int32) * GENERATED
        history[tokens[: admission.prompt_length]] |= IN_PROMPT
        history[list(how.stop_token_ids)] |= STOPS
        bias = np.zeros(vocab_size, np.float32)
        bias[list(how.logit_bias)] = list(how.logit_bias.values())
        self.sampler.history[admission.row].copy_(staged(history, self.device), non_blocking=True)
        self.sampler.bias[admission.row].copy_(staged(bias, self.device), non_blocking=True)
