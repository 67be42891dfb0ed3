"""Checks rejection sampling on a bigram model, which is small enough that its whole distribution is known."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import pytest
import torch

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.sampling import accept_tokens, reference, sample, sample_drafts
from rorqual.ops.sampling.reference import _rejection_sample
from rorqual.scheduler.messages import EngineSamplingParams
from tests.support.driving import DEVICE, build_bitmask
from tests.support.sampler import admit_sequences

VOCAB_SIZE = 5
NUM_SPECULATIVE_TOKENS = 2
DECODE_QUERY_LEN = 1 + NUM_SPECULATIVE_TOKENS
# Every sequence has the prompt [0], and this many of its output tokens are compared.
OUTPUT_LEN = 3
# A distribution is wrong if its chi-squared statistic is this many standard deviations above the mean.
MAX_Z_SCORE = 4

# Row i has the logits of the token that follows token i.
_generator = torch.Generator().manual_seed(0)
TARGET_LOGITS = torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=_generator)
DRAFTER_LOGITS = TARGET_LOGITS + torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=_generator)

# These are sampling options, apart from `use_grammar`, which applies `list_allowed_tokens`.
PLAIN = {"temperature": 1.0}
WITH_PENALTIES = {"temperature": 1.5, "top_k": 4, "top_p": 0.85, "repetition_penalty": 1.4, "frequency_penalty": 0.7}
WITH_GRAMMAR = {"temperature": 1.5, "top_k": 3, "use_grammar": True}


class Operations(NamedTuple):
    """One implementation of the three sampling operations."""

    sample_drafts: Callable
    sample: Callable
    accept_tokens: Callable


DEVICE_OPERATIONS = Operations(sample_drafts, sample, accept_tokens)


def list_allowed_tokens(previous_id):
    """Defines a grammar that forbids the drafter's favorite token. The drafter does not know of it."""
    favorite_id = int(DRAFTER_LOGITS[previous_id].argmax())
    return [token_id for token_id in range(VOCAB_SIZE) if token_id != favorite_id]


def run_speculation(
    num_seqs, options, use_probabilistic_drafts=True, operations=DEVICE_OPERATIONS, drafter_logits=DRAFTER_LOGITS
):
    """Decodes with one seed for each sequence, and returns the outputs and the total number of accepted drafts."""
    sampling_options = dict(options)
    use_grammar = sampling_options.pop("use_grammar", False)
    target_logits = TARGET_LOGITS.to(DEVICE)
    drafter_logits = drafter_logits.to(DEVICE)
    bitmask_after = [build_bitmask(list_allowed_tokens(token_id), VOCAB_SIZE) for token_id in range(VOCAB_SIZE)]

    sampling_params = [EngineSamplingParams(max_tokens=99, seed=seed, **sampling_options) for seed in range(num_seqs)]
    seq_states = admit_sequences(
        sampling_params, [0] * num_seqs, VOCAB_SIZE, NUM_SPECULATIVE_TOKENS, use_probabilistic_drafts
    )
    state = seq_states.sampler
    input_ids = state.next_input_ids[:num_seqs]
    input_ids[:, 0] = 0

    arange = torch.arange(num_seqs + 1, dtype=torch.int32, device=DEVICE)
    seq_indices = arange[:-1]
    sample_seq_indices = seq_indices.repeat_interleave(DECODE_QUERY_LEN)
    draft_depths = torch.arange(DECODE_QUERY_LEN, dtype=torch.int32, device=DEVICE).repeat(num_seqs)
    sample_starts = arange * DECODE_QUERY_LEN

    outputs = [[] for _ in range(num_seqs)]
    num_accepted_drafts = 0
    for _ in range(OUTPUT_LEN):
        for depth in range(NUM_SPECULATIVE_TOKENS):
            logits = drafter_logits[input_ids[:, depth]]
            input_ids[:, depth + 1] = operations.sample_drafts(logits, seq_indices, depth, state)

        # This stands for the forward pass.
        logits = target_logits[input_ids.flatten()]
        state.lengths.add_(1)
        if use_grammar:
            bitmasks = [[bitmask_after[token_id] for token_id in seq_ids] for seq_ids in input_ids.tolist()]
            seq_states.set_bitmasks(dict(enumerate(bitmasks)))

        token_ids = operations.sample(logits, sample_seq_indices, draft_depths, state)
        operations.accept_tokens(token_ids, seq_indices, sample_starts, state)
        num_accepted_drafts += int((token_ids >= 0).sum()) - num_seqs
        for output, sampled_ids in zip(outputs, token_ids.view(num_seqs, -1).tolist(), strict=True):
            output += [token_id for token_id in sampled_ids if token_id >= 0]
    return [tuple(output[:OUTPUT_LEN]) for output in outputs], num_accepted_drafts


def compute_probability(
    output, temperature, top_k=VOCAB_SIZE, top_p=1.0, repetition_penalty=1.0, frequency_penalty=0.0, use_grammar=False
):
    """Returns the exact probability with which the target model alone would generate `output`."""
    probability = 1.0
    for output_idx, token_id in enumerate(output):
        generated_ids = output[:output_idx]
        previous_id = generated_ids[-1] if generated_ids else 0
        logits = TARGET_LOGITS[previous_id].clone()
        for seen_id in {0, *generated_ids}:
            logits[seen_id] *= 1 / repetition_penalty if logits[seen_id] > 0 else repetition_penalty
            logits[seen_id] -= frequency_penalty * generated_ids.count(seen_id)
        if use_grammar:
            forbidden_ids = set(range(VOCAB_SIZE)) - set(list_allowed_tokens(previous_id))
            logits[list(forbidden_ids)] = -math.inf

        top_logits, top_ids = (logits / temperature).topk(top_k)
        weights = top_logits.softmax(0)
        weights = weights.where(weights.cumsum(0) - weights < top_p, 0)
        probability *= float(weights[top_ids == token_id].sum() / weights.sum())
    return probability


def compute_z_score(outputs, options):
    """Returns by how many standard deviations the outputs' chi-squared statistic exceeds its mean."""
    observed = Counter(outputs)
    all_outputs = product(range(VOCAB_SIZE), repeat=OUTPUT_LEN)
    expected = {output: len(outputs) * compute_probability(output, **options) for output in all_outputs}
    if any(expected[output] == 0 for output in observed):
        return math.inf

    # The statistic needs an expected count of about 5 in each cell, so the rare outputs share one.
    cells = [[output] for output, count in expected.items() if count >= 5]
    rare_outputs = [output for output, count in expected.items() if 0 < count < 5]
    if rare_outputs:
        cells.append(rare_outputs)

    chi_squared = 0.0
    for cell in cells:
        observed_count = sum(observed[output] for output in cell)
        expected_count = sum(expected[output] for output in cell)
        chi_squared += (observed_count - expected_count) ** 2 / expected_count
    degrees_of_freedom = len(cells) - 1
    return (chi_squared - degrees_of_freedom) / math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize(
    ("options", "use_probabilistic_drafts"),
    [
        pytest.param(PLAIN, True, id="plain", marks=pytest.mark.slow),
        pytest.param(WITH_PENALTIES, True, id="penalties"),
        pytest.param(WITH_GRAMMAR, True, id="grammar"),
        pytest.param(WITH_PENALTIES, False, id="penalties-greedy-drafts", marks=pytest.mark.slow),
    ],
)
def test_outputs_follow_the_target_distribution(options, use_probabilistic_drafts):
    num_seqs = 50_000 if DEVICE == "cuda" else 1200
    outputs, num_accepted_drafts = run_speculation(num_seqs, options, use_probabilistic_drafts)
    assert num_accepted_drafts > num_seqs
    assert compute_z_score(outputs, options) < MAX_Z_SCORE


def recover_from_the_target(target_logits, draft_logits, draft_id, seed, position):
    """Wrongly samples from p after a rejection, instead of from max(p - q, 0)."""
    logits = _rejection_sample(target_logits, draft_logits, draft_id, seed, position)
    is_accepted = logits.isfinite().sum() == 1
    return logits if is_accepted else target_logits


def assume_a_sharper_drafter(target_logits, draft_logits, draft_id, seed, position):
    """Wrongly verifies a draft as if it had been chosen almost greedily."""
    return _rejection_sample(target_logits, draft_logits * 3, draft_id, seed, position)


@pytest.mark.skipif(DEVICE == "cuda", reason="it patches the reference, with which the next test compares the kernels")
@pytest.mark.parametrize(
    "wrong_rule", [pytest.param(recover_from_the_target, marks=pytest.mark.slow), assume_a_sharper_drafter]
)
def test_the_statistic_detects_a_wrong_acceptance_rule(monkeypatch, wrong_rule):
    monkeypatch.setattr(reference, "_rejection_sample", wrong_rule)
    outputs, _ = run_speculation(1200, PLAIN)
    assert compute_z_score(outputs, PLAIN) > MAX_Z_SCORE


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(PLAIN, id="plain", marks=pytest.mark.slow),
        pytest.param(WITH_PENALTIES, id="penalties"),
        pytest.param(WITH_GRAMMAR, id="grammar"),
        pytest.param({"presence_penalty": 0.9}, id="greedy"),
        pytest.param(PLAIN | {"is_draft_invariant": True}, id="draft-invariant"),
    ],
)
def test_the_kernels_sample_the_same_tokens_as_the_reference(kernels, options):
    references = Operations._make(operation.__wrapped__ for operation in DEVICE_OPERATIONS)
    launchers = Operations._make(find_launcher(function) for function in references)
    num_seqs = 200 if DEVICE == "cuda" else 5
    expected = run_speculation(num_seqs, options, operations=references)
    assert run_speculation(num_seqs, options, operations=launchers) == expected


@pytest.mark.parametrize("is_draft_invariant", [False, True])
def test_a_drafter_that_equals_the_target_is_always_accepted(is_draft_invariant):
    num_seqs = 40
    options = PLAIN | {"is_draft_invariant": is_draft_invariant}
    _, num_accepted_drafts = run_speculation(num_seqs, options, drafter_logits=TARGET_LOGITS)
    assert num_accepted_drafts == num_seqs * OUTPUT_LEN * NUM_SPECULATIVE_TOKENS


def test_a_drafter_with_nan_logits_does_not_change_the_distribution():
    outputs, _ = run_speculation(600, PLAIN, drafter_logits=torch.full_like(TARGET_LOGITS, torch.nan))
    assert compute_z_score(outputs, PLAIN) < MAX_Z_SCORE
