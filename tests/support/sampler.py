"""Builds the sampler's state for sequences with a mix of sampling options."""

import torch

from rorqual.runner.states import SequenceStates
from rorqual.scheduler.messages import EngineSamplingParams
from rorqual.scheduler.output import AdmittedSequence
from tests.support.driving import DEVICE

NUM_SPECULATIVE_TOKENS = 4
# Greedy sequences, seeded ones and ones for rejection sampling take turns.
OPTIONS = [
    {"temperature": 1.0},
    {},
    {"temperature": 0.6, "is_draft_invariant": True},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 20, "min_p": 0.05},
]


def admit_sequences(sampling_params, lengths, vocab_size, num_speculative_tokens, use_probabilistic_drafts):
    """Returns the `SequenceStates` of one sequence for each of the `sampling_params`, with these cached lengths."""
    seq_states = SequenceStates(
        max_num_seqs=len(sampling_params),
        vocab_size=vocab_size,
        device=torch.device(DEVICE),
        num_speculative_tokens=num_speculative_tokens,
        use_probabilistic_drafts=use_probabilistic_drafts,
    )
    admitted_seqs = [
        AdmittedSequence(
            seq_idx=seq_idx, num_computed_tokens=length, token_ids=[0], prompt_len=1, sampling_params=params
        )
        for seq_idx, (params, length) in enumerate(zip(sampling_params, lengths, strict=True))
    ]
    seq_states.admit(admitted_seqs)
    return seq_states


def start_sequences(num_seqs, vocab_size, use_probabilistic_drafts=True):
    """Returns the sequences' indices, in another order than that of their rows, and their state."""
    sampling_params = [
        EngineSamplingParams(max_tokens=999, seed=seq_idx, **OPTIONS[seq_idx % len(OPTIONS)])
        for seq_idx in range(num_seqs)
    ]
    seq_states = admit_sequences(
        sampling_params, range(num_seqs), vocab_size, NUM_SPECULATIVE_TOKENS, use_probabilistic_drafts
    )
    return torch.arange(num_seqs, dtype=torch.int32, device=DEVICE).flip(0), seq_states.sampler
