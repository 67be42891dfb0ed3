"""What the device knows of each running sequence. The host never reads it back."""

from collections.abc import Sequence

import numpy as np
import torch

from rorqual.ops.sampling import GENERATED, IN_PROMPT, STOPS, SamplerState, log_floor
from rorqual.ops.transfer import staged, upload
from rorqual.scheduler.plan import Admission


class Rows:
    """One more row than there are sequences: the last is the spare, which padding uses."""

    def __init__(self, sequences: int, vocab_size: int, device: torch.device) -> None:
        count, self.spare, self.device = sequences + 1, sequences, device
        self.lengths = torch.full((count,), -1, dtype=torch.int32, device=device)
        self.last_tokens = torch.zeros(count, dtype=torch.int32, device=device)
        self.sampler = SamplerState(
            torch.zeros(count, 6, dtype=torch.float32, device=device),
            torch.zeros(count, 4, dtype=torch.int64, device=device),
            torch.empty(count, vocab_size, dtype=torch.int32, device=device),
            torch.empty(count, vocab_size, dtype=torch.float32, device=device),
        )

    def admit(self, admissions: Sequence[Admission]) -> None:
        reals, integers = [], []
        for admission in admissions:
            how = admission.sampling
            penalties = how.repetition_penalty, how.presence_penalty, how.frequency_penalty
            adjusted = bool(penalties != (1, 0, 0) or how.logit_bias or how.min_tokens)
            reals.append((how.temperature, how.top_p, log_floor(how.min_p), *penalties))
            may_stop = admission.prompt_length + how.min_tokens
            integers.append((admission.row, admission.length, how.seed, how.top_k, may_stop, adjusted))
            if adjusted:
                self._fill_tables(admission)
        table = upload(np.array(integers, np.int64), self.device)
        self.lengths[table[:, 0]] = table[:, 1].int()
        self.sampler.integers[table[:, 0]] = table[:, 2:]
        self.sampler.reals[table[:, 0]] = upload(np.clip(reals, -1e30, 1e30).astype(np.float32), self.device)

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
