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

twin = sample.__wrapped__


@pytest.fixture(params=["twin", "kernel"])
def sampler(request):
    if request.param == "twin":
        return twin
    request.getfixturevalue("kernels")
    return find_launcher(twin)


def draw(sampler, logits, settings, prompt=(0,), generated=(), lengths=None, allowed=None):
    """One row for each of `settings`, all with the same logits and history. `allowed` has tokens, by row."""
    rows, tokens = SequenceStates(len(settings), len(logits), torch.device(DEVICE)), [*prompt, *generated]
    lengths = lengths or [len(tokens)] * len(settings)
    how = [EngineSamplingParams(max_tokens=99, **options) for options in settings]
    rows.admit([AdmittedSequence(row, lengths[row], tokens, len(prompt), how[row]) for row in range(len(settings))])
    if allowed:
        rows.set_bitmasks({row: [build_bitmask(tokens, len(logits))] for row, tokens in allowed.items()})
    indices = torch.arange(len(settings), dtype=torch.int32, device=DEVICE)
    return sampler(
        logits.to(DEVICE).repeat(len(settings), 1), indices, torch.zeros_like(indices), rows.sampler
    ).tolist()


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.8},
        {"min_p": 0.15},
        {"temperature": 2, "top_k": 9, "top_p": 0.7},
    ],
)
def test_the_distribution_is_that_of_transformers_filters(options, varied):
    logits, draws, options = torch.linspace(0, 4, 20).roll(7), 4000, {"temperature": 1.0} | options
    scores = logits[None] / options["temperature"]
    scores = MinPLogitsWarper(options.get("min_p", 0))(None, scores)
    scores = TopKLogitsWarper(options.get("top_k", 20))(None, scores)
    expected = TopPLogitsWarper(options.get("top_p", 1))(None, scores)[0].softmax(0) * draws
    settings = [options | {"seed": index if varied == "seed" else 7} for index in range(draws)]
    tokens = draw(twin, logits, settings, lengths=list(range(1, draws + 1)) if varied == "position" else None)
    counts = torch.tensor(tokens).bincount(minlength=20)
    assert not counts[expected == 0].any()
    freedom = int((expected > 0).sum()) - 1
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("vocab", [301, 20_000])
def test_the_kernel_draws_the_twins_tokens(kernels, vocab):
    logits = (torch.randn(vocab, generator=torch.Generator().manual_seed(0)) * 1.5).round(decimals=1)  # with ties
    filters = [{}, {"top_k": 1}, {"top_k": 40}, {"top_k": vocab}, {"top_p": 0.9}, {"top_p": 1e-9}, {"min_p": 0.02}]
    filters += [{"min_p": 1.0}, {"top_k": 50, "top_p": 0.6, "min_p": 0.01, "repetition_penalty": 1.3}]
    seeds = (0, 2**63 - 1, 2**32, 12345) if DEVICE == "cpu" else range(2**40, 2**40 + 100)
    pairs = ((seed ^ index, options) for index, options in enumerate(filters) for seed in seeds)
    settings = [{"temperature": 0.7 + seed % 3, "seed": seed} | options for seed, options in pairs]
    tokens = draw(find_launcher(twin), logits, settings)
    assert tokens == draw(twin, logits, settings) and len(set(tokens)) > 9


def test_penalties_bias_and_min_tokens(sampler):
    logits = torch.tensor([4.0, 3.9, 3.5, 3.0, -1.0])  # 0 is in the prompt; 1 was generated twice and 2 once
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
    assert draw(sampler, logits, [how for how, _ in cases], generated=(1, 2, 1)) == [token for _, token in cases]
    assert draw(sampler, -logits[:4], [{"repetition_penalty": 1.5}], prompt=(3,)) == [2]


@pytest.mark.parametrize("vocab", [301, 5000])
def test_a_mask_comes_before_every_filter_and_binds_only_its_row(sampler, vocab):
    logits, last = torch.linspace(0, 200, vocab), vocab - 1
    settings = [{}, {}, {"logit_bias": {0: 100.0, last: 100.0}}, {"temperature": 1.0, "top_k": 1}]
    settings += [{"temperature": 1.0, "top_p": 0.01, "min_p": 0.5}, {}]
    allowed = {3: [0, 32], 1: [7, 31], 2: [0, 63], 4: [1], 5: [5, last]}
    assert draw(sampler, logits, settings, allowed=allowed) == [last, 31, 0, 32, 1, last]


def test_ties_go_to_the_lowest_token(sampler):
    logits = torch.zeros(20_000).index_fill(0, torch.tensor([8200, 9, 17_000]), 1)
    assert draw(sampler, logits, [{}]) == [9]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_not_finite_is_reported_whatever_the_settings(sampler, value):
    settings = [{}, {"temperature": 1.0}, {"temperature": 1e-6, "top_k": 3, "top_p": 0.5, "presence_penalty": 1.0}]
    one_bad = torch.zeros(5000).index_fill(0, torch.tensor(4321), value)
    for logits in torch.full((10,), value), one_bad:
        assert draw(sampler, logits, settings) == [NOT_FINITE] * 3
    assert draw(sampler, one_bad, settings, allowed=dict.fromkeys(range(3), (1, 2))) == [NOT_FINITE] * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_largest_finite_logits_still_give_a_token(sampler):
    largest = torch.finfo(torch.float32).max
    logits = torch.full((10,), -largest).index_fill(0, torch.tensor(4), largest)
    settings = [{}, {"temperature": 1.0}, {"temperature": 0.1, "top_k": 3, "repetition_penalty": 0.5}]
    assert draw(sampler, logits, settings, prompt=(4,)) == [4] * 3
