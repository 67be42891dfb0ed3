"""Rejection sampling, on a model small enough to know its whole distribution: logits depend on the last token alone."""

import math
from itertools import product

import pytest
import torch

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.sampling import reference as sampling
from rorqual.runner.states import SequenceStates
from rorqual.scheduler.messages import EngineSamplingParams
from rorqual.scheduler.output import AdmittedSequence
from tests.support.driving import DEVICE, build_bitmask

VOCAB, DRAFTS, LENGTH = 5, 2, 3
GENERATOR = torch.Generator().manual_seed(0)
TARGET = torch.randn(VOCAB, VOCAB, generator=GENERATOR)
DRAFTER = TARGET + torch.randn(VOCAB, VOCAB, generator=GENERATOR)
OPERATIONS = sampling.sample_drafts, sampling.sample, sampling.accept_tokens
OPTIONS = [
    {"temperature": 1.0},
    {"temperature": 1.5, "top_k": 4, "top_p": 0.85, "repetition_penalty": 1.4, "frequency_penalty": 0.7},
    {"temperature": 1.5, "top_k": 3, "masked": True},
]


def may_follow(token):
    """The grammar of the masked runs, which their drafter knows nothing of."""
    return [other for other in range(VOCAB) if other != int(DRAFTER[token].argmax())]


def speculate(runs, options, sampled=True, operations=OPERATIONS, target=TARGET, drafter=DRAFTER):
    """The first LENGTH tokens after token 0, for each seed, and how many drafts were accepted."""
    (draft, sample, commit), masked = operations, (options := dict(options)).pop("masked", False)
    rows, target, drafter = (
        SequenceStates(runs, len(target), torch.device(DEVICE), DRAFTS, sampled),
        target.to(DEVICE),
        drafter.to(DEVICE),
    )
    rows.admit(
        [
            AdmittedSequence(row, 0, [0], 1, EngineSamplingParams(max_tokens=99, seed=row, **options))
            for row in range(runs)
        ]
    )
    state, index, texts, accepted = rows.sampler, rows.arange[:runs], [[] for _ in range(runs)], 0
    state.next_input_ids[:, 0] = 0
    depths = torch.arange(1 + DRAFTS, dtype=torch.int32, device=DEVICE).repeat(runs)
    for _ in range(LENGTH):
        for depth in range(DRAFTS):
            state.next_input_ids[:runs, depth + 1] = draft(
                drafter[state.next_input_ids[:runs, depth]], index, depth, state
            )
        state.lengths.add_(1)
        if masked:
            masks = [build_bitmask(may_follow(token), VOCAB) for token in range(VOCAB)]
            rows.set_bitmasks(
                dict(enumerate([masks[token] for token in fed] for fed in state.next_input_ids[:runs].tolist()))
            )
        drawn = sample(
            target[state.next_input_ids[:runs].flatten()], index.repeat_interleave(1 + DRAFTS), depths, state
        )
        commit(drawn, index, rows.arange[: runs + 1] * (1 + DRAFTS), state)
        accepted += int((drawn >= 0).sum()) - runs
        for text, tokens in zip(texts, drawn.view(runs, -1).tolist(), strict=True):
            text += [token for token in tokens if token >= 0]
    return [tuple(text[:LENGTH]) for text in texts], accepted


def probability(text, temperature, top_k=VOCAB, top_p=1.0, repetition_penalty=1.0, frequency_penalty=0.0, masked=False):
    chance = 1.0
    for at, token in enumerate(text):
        logits = TARGET[(0, *text)[at]].clone()
        for seen in {0, *text[:at]}:
            logits[seen] *= 1 / repetition_penalty if logits[seen] > 0 else repetition_penalty
            logits[seen] -= frequency_penalty * text[:at].count(seen)
        if masked:
            logits[[*{*range(VOCAB)} - {*may_follow((0, *text)[at])}]] = -math.inf
        weights, order = (logits / temperature).topk(top_k)
        weights = weights.softmax(0)
        weights = weights * (weights.cumsum(0) - weights < top_p)
        chance *= float(weights[order == token].sum() / weights.sum())
    return chance


def deviations(texts, options):
    """How many standard deviations the chi-squared statistic lies above its mean. Rare texts share a cell."""
    chances = {text: probability(text, **options) for text in product(range(VOCAB), repeat=LENGTH)}
    if not all(chances[text] for text in texts):
        return math.inf
    cells = [[text] for text, chance in chances.items() if chance * len(texts) >= 5]
    cells.append([text for text, chance in chances.items() if 0 < chance * len(texts) < 5])
    pairs = [(sum(map(texts.count, cell)), len(texts) * sum(map(chances.get, cell))) for cell in cells if cell]
    statistic, freedom = sum((seen - due) ** 2 / due for seen, due in pairs), len(pairs) - 1
    return (statistic - freedom) / math.sqrt(2 * freedom)


@pytest.mark.parametrize(("options", "sampled"), [*((options, True) for options in OPTIONS), (OPTIONS[1], False)])
def test_the_distribution_is_the_targets(options, sampled):
    texts, accepted = speculate(50_000 if DEVICE == "cuda" else 1200, options, sampled)
    assert accepted > len(texts) and deviations(texts, options) < 4


def without_residual(target, guess, draft, seed, position, judge=sampling._rejection_sample):
    judged = judge(target, guess, draft, seed, position)
    return judged if judged.isfinite().sum() == 1 else target


def as_if_chosen_outright(target, guess, draft, seed, position, judge=sampling._rejection_sample):
    return judge(target, guess * 3, draft, seed, position)


@pytest.mark.skipif(DEVICE == "cuda", reason="it spoils the twin, and the next test ties the kernel to the twin")
@pytest.mark.parametrize("rule", [without_residual, as_if_chosen_outright])
def test_a_wrong_rule_would_be_caught(monkeypatch, rule):
    monkeypatch.setattr(sampling, "_rejection_sample", rule)
    assert deviations(speculate(1200, OPTIONS[0])[0], OPTIONS[0]) > 4


@pytest.mark.parametrize("options", [*OPTIONS, {"presence_penalty": 0.9}, OPTIONS[0] | {"repeatable": True}])
def test_the_kernels_draw_the_twins_tokens(kernels, options):
    twins = [operation.__wrapped__ for operation in OPERATIONS]
    runs = 200 if DEVICE == "cuda" else 5
    assert speculate(runs, options, True, [*map(find_launcher, twins)]) == speculate(runs, options, True, twins)


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_drafter_that_equals_the_target_is_always_accepted(repeatable):
    assert speculate(40, OPTIONS[0] | {"repeatable": repeatable}, drafter=TARGET)[1] == 40 * LENGTH * DRAFTS


def test_a_broken_drafter_costs_only_speed():
    texts, _ = speculate(600, OPTIONS[0], drafter=torch.full_like(TARGET, torch.nan))
    assert deviations(texts, OPTIONS[0]) < 4
