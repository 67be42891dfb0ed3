"""Checks sampling and drafting."""

import torch

from tests.support.checks.common import (
    check_exact_outputs,
    clone_tensors,
)


def check_sampler_operation(launcher, reference, first_arg, seq_indices, *args):
    """Checks an operation of the sampler. It may change its first argument, and the `SamplerState` that comes last."""
    *other_args, state = args
    expected_first_arg = first_arg.clone()
    expected_state = clone_tensors(state)
    expected = reference(expected_first_arg, seq_indices, *other_args, expected_state)
    actual = launcher(first_arg, seq_indices, *other_args, state)

    is_real_seq = state.lengths[seq_indices] >= 0  # The logits of padding are arbitrary.
    assert torch.equal(actual[is_real_seq], expected[is_real_seq])
    torch.testing.assert_close(first_arg, expected_first_arg, equal_nan=True, atol=0, rtol=0)
    assert_same_state(state, expected_state)
    return actual


def check_step_tokens_operation(launcher, reference, *args):
    """Checks an operation that only moves integers. It may change the `SamplerState` that comes last."""
    *other_args, state = args
    expected_state = clone_tensors(state)
    expected = reference(*other_args, expected_state)
    actual = launcher(*other_args, state)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert_same_state(state, expected_state)
    return actual


def assert_same_state(state, expected_state):
    for tensor, expected_tensor in zip(state, expected_state, strict=True):
        if tensor is not None:
            # A sum may round the float16 draft logits the other way. All padding shares the last row.
            rtol, atol = (1e-3, 1e-5) if tensor.dtype == torch.float16 else (0, 0)
            torch.testing.assert_close(tensor[:-1], expected_tensor[:-1], equal_nan=True, atol=atol, rtol=rtol)


CHECKS = {
    "accept_tokens": check_sampler_operation,
    "advance_sequences": check_step_tokens_operation,
    "build_draft_chunks": check_step_tokens_operation,
    "ngram_propose": check_exact_outputs,
    "sample": check_sampler_operation,
    "sample_drafts": check_sampler_operation,
    "sample_markov_drafts": check_sampler_operation,
    "store_drafts": check_step_tokens_operation,
}
STATELESS_OPERATIONS = set()
