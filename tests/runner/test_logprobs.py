"""A row's logprobs have the same bits, and its tied tokens the same order, in any batch."""

import pytest
import torch

from rorqual.runner.logprobs import LOGPROBS_SLICE_ROWS, compute_logprobs
from tests.support.driving import DEVICE

VOCAB_SIZES = [255, 256, *[pytest.param(size, marks=pytest.mark.gpu) for size in (1027, 32_000, 32_003, 129_280)]]


def compute_entries(logits, token_ids, num_logprobs):
    tensors = compute_logprobs(logits.clone(), token_ids, num_logprobs)
    torch.get_device_module(DEVICE).synchronize()
    return tensors.to_list()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("num_logprobs", [5, 40])
def test_a_row_has_the_same_logprobs_in_any_batch(vocab_size, num_logprobs):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(LOGPROBS_SLICE_ROWS, vocab_size, generator=generator).to(DEVICE)
    logits[::2] = logits[::2].round()  # Every other row has many ties.
    token_ids = torch.randint(vocab_size, (LOGPROBS_SLICE_ROWS,), generator=generator).to(DEVICE)
    expected = compute_entries(logits, token_ids, num_logprobs)
    for start, num_rows in enumerate([1, 1, 2, 3, 20, 21, 40, 41, 80, 81, 110]):
        rows = slice(start, start + num_rows)
        assert compute_entries(logits[rows], token_ids[rows], num_logprobs) == expected[rows]


def test_the_padding_of_a_vocabulary_has_no_effect():
    logits = torch.tensor([[0.0, 2.0, 1.0]], device=DEVICE)
    [entry] = compute_entries(logits, torch.tensor([2], device=DEVICE), num_logprobs=4)
    assert entry.top_token_ids == [1, 2, 0]
    assert entry.top_logprobs == pytest.approx((torch.tensor([2.0, 1.0, 0.0]) - logits.cpu().logsumexp(1)).tolist())
    assert entry.rank == 2
