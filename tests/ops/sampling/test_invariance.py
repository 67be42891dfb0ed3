"""Checks that a sequence's tokens and drafts do not depend on the other sequences of its batch."""

import pytest
import torch

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.sampling import MarkovHead, sample, sample_markov_drafts
from tests.support.driving import DEVICE
from tests.support.sampler import start_sequences

# The Markov kernel's tile grows with the batch up to 32 sequences, and then repeats.
SIZES = [
    pytest.param(1100, 16, (1, 2, 5), id="small"),
    pytest.param(129_280, 256, (1, 2, 8, 9, 32, 33, 130), id="released", marks=pytest.mark.gpu),
]


def draft_and_verify(seq_indices, state, markov, logits):
    """Returns the drafts, their stored logits and the sampled tokens. `logits` is [num_rows, 3, vocab_size]."""
    logits = logits[seq_indices]
    draft_launcher = find_launcher(sample_markov_drafts.__wrapped__)
    draft_ids = draft_launcher(logits[:, :2].contiguous(), seq_indices, seq_indices, markov, state)
    state.next_input_ids[seq_indices, 1:3] = draft_ids

    target_logits = logits[:, 0] + logits[:, 2] / 4
    token_ids = find_launcher(sample.__wrapped__)(target_logits, seq_indices, torch.zeros_like(seq_indices), state)
    return draft_ids, state.draft_logits[seq_indices, :2], token_ids


@pytest.mark.parametrize(("vocab_size", "rank", "batch_sizes"), SIZES)
def test_a_sequence_samples_alike_in_any_batch(kernels, vocab_size, rank, batch_sizes):
    generator = torch.Generator().manual_seed(0)
    num_seqs = batch_sizes[-1]
    markov = MarkovHead(*(torch.randn(2, vocab_size, rank, generator=generator) / 8).to(DEVICE, torch.bfloat16))
    logits = 2 * torch.randn(num_seqs, 3, vocab_size, generator=generator).to(DEVICE)
    all_seq_indices, state = start_sequences(num_seqs, vocab_size)
    state.draft_logits.zero_()
    expected = draft_and_verify(all_seq_indices, state, markov, logits)

    for batch_size in batch_sizes[:-1]:
        rows = torch.randperm(num_seqs, generator=generator)[:batch_size].to(DEVICE)
        actual = draft_and_verify(all_seq_indices[rows], state, markov, logits)
        torch.testing.assert_close(actual, [tensor[rows] for tensor in expected], atol=0, rtol=0)
