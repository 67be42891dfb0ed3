"""Checks the sampler without drafts: its distribution, penalties and bitmasks, and logits that are not finite."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.sampling import NOT_FINITE, sample
from rorqual.runner.states import SequenceStates
from rorqual.scheduler.messages import EngineSamplingParams
from rorqual.scheduler.output import AdmittedSequence
from tests.support.driving import DEVICE, build_bitmask

reference_sample = sample.__wrapped__


@pytest.fixture(params=["reference", "kernel"])
def sampler(request):
    if request.param == "reference":
        return reference_sample
    request.getfixturevalue("kernels")
    return find_launcher(reference_sample)


def sample_tokens(sampler, logits, options_by_seq, prompt=(0,), generated=(), positions=None, allowed_tokens=None):
    """Samples one token for each dict of sampling options. All sequences have the same logits and the same history.

    `allowed_tokens` maps some sequence indices to the tokens that their bitmasks allow.
    """
    num_seqs = len(options_by_seq)
    vocab_size = len(logits)
    token_ids = [*prompt, *generated]
    positions = positions or [len(token_ids)] * num_seqs

    seq_states = SequenceStates(num_seqs, vocab_size, torch.device(DEVICE))
    admitted_seqs = [
        AdmittedSequence(
            seq_idx=seq_idx,
            num_computed_tokens=positions[seq_idx],
            token_ids=token_ids,
            prompt_len=len(prompt),
            sampling_params=EngineSamplingParams(max_tokens=99, **options),
        )
        for seq_idx, options in enumerate(options_by_seq)
    ]
    seq_states.admit(admitted_seqs)
    if allowed_tokens:
        bitmasks = {seq_idx: [build_bitmask(allowed, vocab_size)] for seq_idx, allowed in allowed_tokens.items()}
        seq_states.set_bitmasks(bitmasks)

    seq_indices = torch.arange(num_seqs, dtype=torch.int32, device=DEVICE)
    draft_depths = torch.zeros_like(seq_indices)
    return sampler(logits.to(DEVICE).repeat(num_seqs, 1), seq_indices, draft_depths, seq_states.sampler).tolist()


FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.15},
    {"temperature": 2, "top_k": 9, "top_p": 0.7},
]


@pytest.mark.parametrize(
    ("options", "noise_source"),
    [
        *((options, "seed") for options in FILTERS),
        (FILTERS[0], "position"),
        *(pytest.param(options, "position", marks=pytest.mark.slow) for options in FILTERS[1:]),
    ],
)
def test_the_distribution_matches_the_filters_of_transformers(options, noise_source):
    vocab_size = 20
    num_samples = 4000
    logits = torch.linspace(0, 4, vocab_size).roll(7)
    options = {"temperature": 1.0} | options

    scores = logits[None] / options["temperature"]
    scores = MinPLogitsWarper(options.get("min_p", 0))(None, scores)
    scores = TopKLogitsWarper(options.get("top_k", vocab_size))(None, scores)
    scores = TopPLogitsWarper(options.get("top_p", 1))(None, scores)
    expected_counts = scores[0].softmax(0) * num_samples

    if noise_source == "seed":
        options_by_seq = [options | {"seed": seed} for seed in range(num_samples)]
        positions = None
    else:
        options_by_seq = [options | {"seed": 7}] * num_samples
        positions = list(range(1, num_samples + 1))
    token_ids = sample_tokens(reference_sample, logits, options_by_seq, positions=positions)
    counts = torch.tensor(token_ids).bincount(minlength=vocab_size)

    is_possible = expected_counts > 0
    assert not counts[~is_possible].any()
    # The chi-squared statistic must be less than five standard deviations above its mean.
    chi_squared = ((counts - expected_counts) ** 2 / expected_counts)[is_possible].sum()
    degrees_of_freedom = int(is_possible.sum()) - 1
    assert chi_squared < degrees_of_freedom + 5 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize("vocab_size", [pytest.param(301, marks=pytest.mark.slow), 20_000])
def test_the_kernels_sample_the_same_tokens_as_the_reference(kernels, vocab_size):
    generator = torch.Generator().manual_seed(0)
    # Rounding makes many logits tie.
    logits = (torch.randn(vocab_size, generator=generator) * 1.5).round(decimals=1)
    filters = [
        {},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": vocab_size},
        {"top_p": 0.9},
        {"top_p": 1e-9},
        {"min_p": 0.02},
        {"min_p": 1.0},
        {"top_k": 50, "top_p": 0.6, "min_p": 0.01, "repetition_penalty": 1.3},
    ]
    base_seeds = (0, 2**63 - 1, 2**32, 12345) if DEVICE == "cpu" else range(2**40, 2**40 + 100)
    options_by_seq = []
    for filter_idx, options in enumerate(filters):
        for base_seed in base_seeds:
            seed = base_seed ^ filter_idx
            options_by_seq.append({"temperature": 0.7 + seed % 3, "seed": seed} | options)

    token_ids = sample_tokens(find_launcher(reference_sample), logits, options_by_seq)
    assert token_ids == sample_tokens(reference_sample, logits, options_by_seq)
    assert len(set(token_ids)) > 9


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_k": 5, "top_p": 0.7}])
def test_top_k_finds_tokens_that_share_an_offset_in_the_kernels_tiles(kernels, options):
    logits = torch.linspace(-9, -8, 33_000)
    logits[7::8192] = torch.tensor([0.3, 0.0, 0.4, 0.1, 0.2])
    options_by_seq = [options | {"temperature": 1.0, "seed": seed} for seed in range(4)]
    token_ids = sample_tokens(find_launcher(reference_sample), logits, options_by_seq)
    assert token_ids == sample_tokens(reference_sample, logits, options_by_seq)


def test_penalties_bias_and_min_tokens_change_the_greedy_token(sampler):
    logits = torch.tensor([4.0, 3.9, 3.5, 3.0, -1.0])
    cases = [
        ({}, 0),
        ({"repetition_penalty": 1.2}, 0),
        ({"repetition_penalty": 1.5}, 3),
        ({"presence_penalty": -0.2}, 1),
        ({"presence_penalty": 2.0}, 0),
        ({"frequency_penalty": -0.06}, 1),
        ({"frequency_penalty": 0.45, "logit_bias": {0: -9.0}}, 2),
        ({"logit_bias": {4: 5.5}}, 4),
        ({"stop_token_ids": (0, 1), "min_tokens": 4}, 2),
        ({"stop_token_ids": (0, 1), "min_tokens": 3}, 0),
    ]
    options_by_seq = [options for options, _ in cases]
    token_ids = sample_tokens(sampler, logits, options_by_seq, prompt=(0,), generated=(1, 2, 1))
    assert token_ids == [expected_id for _, expected_id in cases]


def test_the_repetition_penalty_lowers_a_negative_logit(sampler):
    logits = torch.tensor([-4.0, -3.9, -3.5, -3.0])
    assert sample_tokens(sampler, logits, [{"repetition_penalty": 1.5}], prompt=(3,)) == [2]


@pytest.mark.parametrize("vocab_size", [301, 5000])
def test_a_bitmask_precedes_every_filter_and_affects_only_its_sequence(sampler, vocab_size):
    logits = torch.linspace(0, 200, vocab_size)
    last_id = vocab_size - 1
    options_by_seq = [
        {},
        {},
        {"logit_bias": {0: 100.0, last_id: 100.0}},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.0, "top_p": 0.01, "min_p": 0.5},
        {},
    ]
    # Sequence 0 has no bitmask, and the others are out of order.
    allowed_tokens = {3: [0, 32], 1: [7, 31], 2: [0, 63], 4: [1], 5: [5, last_id]}
    token_ids = sample_tokens(sampler, logits, options_by_seq, allowed_tokens=allowed_tokens)
    assert token_ids == [last_id, 31, 0, 32, 1, last_id]


def test_ties_go_to_the_lowest_token(sampler):
    logits = torch.zeros(20_000)
    logits[[8200, 9, 17_000]] = 1
    assert sample_tokens(sampler, logits, [{}]) == [9]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_not_finite_is_reported_whatever_the_options(sampler, value):
    options_by_seq = [
        {},
        {"temperature": 1.0},
        {"temperature": 1e-6, "top_k": 3, "top_p": 0.5, "presence_penalty": 1.0},
    ]
    expected = [NOT_FINITE] * len(options_by_seq)
    assert sample_tokens(sampler, torch.full((10,), value), options_by_seq) == expected

    # One such logit is enough, even if a bitmask forbids its token.
    logits = torch.zeros(5000)
    logits[4321] = value
    assert sample_tokens(sampler, logits, options_by_seq) == expected
    allowed_tokens = dict.fromkeys(range(len(options_by_seq)), (1, 2))
    assert sample_tokens(sampler, logits, options_by_seq, allowed_tokens=allowed_tokens) == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_largest_finite_logits_still_give_a_token(sampler):
    float32_max = torch.finfo(torch.float32).max
    logits = torch.full((10,), -float32_max)
    logits[4] = float32_max
    options_by_seq = [{}, {"temperature": 1.0}, {"temperature": 0.1, "top_k": 3, "repetition_penalty": 0.5}]
    assert sample_tokens(sampler, logits, options_by_seq, prompt=(4,)) == [4, 4, 4]
