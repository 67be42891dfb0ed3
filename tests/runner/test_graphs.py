"""Checks that steps in CUDA graphs equal eager steps, and that padding affects no real token.

Without a GPU the graphs are emulated. That checks their padding and what they freeze, but not their capture.
"""

import random

import pytest
import torch

from rorqual.scheduler.output import ScheduledChunk
from tests.support.checkpoints import speculative_options
from tests.support.drafts import assert_same_generations
from tests.support.driving import DEVICE, EngineDriver, generate, random_prompt, start_engine, start_engine_with_graphs
from tests.support.variants import slow

# Padding runs token 0. No prompt holds that token, and this bias keeps it from being sampled.
AVOID_TOKEN_0 = {0: -100.0}


def poison_padding(core, embedding_value=torch.nan):
    """Fills the embedding of the padding token with `embedding_value`, and every page with NaN."""
    core.runner.step.model.embed.weight[0] = embedding_value
    core.runner.step.kv_cache.pages.fill_(255)


def decode_at_every_batch_size(core, max_num_seqs):
    """Grows the batch from 1 to `max_num_seqs` sequences and lets it drain. One more request has to wait."""
    poison_padding(core)
    driver = EngineDriver(core)
    generations = []
    for seed in range(max_num_seqs + 1):
        prompt = random_prompt(3 + 11 * seed, seed)
        generations.append(driver.add(prompt, max_tokens=3 * max_num_seqs + 4, logit_bias=AVOID_TOKEN_0))
        for _ in range(3):
            driver.step()
    driver.finish()
    return generations


@pytest.mark.parametrize("model", ["llama", "deepseek", slow("v41")])
@pytest.mark.parametrize("max_capture_size", [None, 2] if DEVICE == "cuda" else [2])
def test_graphs_match_eager_steps_at_every_batch_size(request, model, max_capture_size):
    """NaN in a padding row must not reach a real row, as it would through a scale that the batch shares."""
    folder = request.getfixturevalue(model)
    max_num_seqs = 13 if DEVICE == "cuda" else 5
    core = start_engine_with_graphs(folder, max_num_seqs=max_num_seqs, max_cudagraph_capture_size=max_capture_size)
    replayed_batch_sizes = set()
    original_replay = core.runner.graphs.replay_forward

    def record_replay(chunks, *args):
        replayed_batch_sizes.add(len(chunks))
        return original_replay(chunks, *args)

    core.runner.graphs.replay_forward = record_replay
    generations = decode_at_every_batch_size(core, max_num_seqs)

    eager_core = start_engine(folder, max_num_seqs=max_num_seqs, enforce_eager=True)
    assert_same_generations(generations, decode_at_every_batch_size(eager_core, max_num_seqs))
    assert replayed_batch_sizes == set(range(1, max_num_seqs + 1))
    assert set(core.runner.num_steps_by_mode) == {"full", "piecewise"}


def run_agent_traffic(core):
    """Runs prefix hits with short tails, one prompt that is too long for a graph, and requests that come and go."""
    poison_padding(core)
    driver = EngineDriver(core)
    rng = random.Random(0)
    shared_prefix = random_prompt(70)
    generations = []
    for turn in range(40 if DEVICE == "cuda" else 9):
        is_long = turn == 4
        tail_len = 600 if is_long else rng.choice([1, 2, 9, 65, 140])
        prompt = shared_prefix + random_prompt(tail_len, seed=turn)
        if turn % 3 == 0:
            prompt = prompt[-5:]
        max_tokens = rng.choice([1, 2, 7])
        generations.append(driver.add(prompt, max_tokens, score_prompt=turn == 2, logit_bias=AVOID_TOKEN_0))

        num_steps = rng.choice([0, 1, 4])
        if is_long:
            num_steps += 8
        for _ in range(num_steps):
            driver.step()
    driver.finish()
    return generations


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama-ngram", speculative_options("ngram", 2)),
        slow("v4-mtp", speculative_options("mtp", 2)),
        slow("v4-dspark", {}),
        ("v41-dspark", speculative_options("dspark", 3)),
        slow("v41-dspark", {"swa_bounded_replay": True}),
    ],
)
def test_full_piecewise_and_eager_steps_mix_in_any_order(monkeypatch, drafted, model, options):
    """The graphs share one memory pool, and eager steps allocate memory between their replays."""
    # With this limit, a prompt of 600 tokens is enough to reach an eager step.
    monkeypatch.setattr("rorqual.runner.capture_sizes.MAX_MIXED_TOKENS", 512)
    folder, _ = drafted[model]
    options = options | {"max_num_batched_tokens": 640, "max_num_seqs": 5, "async_scheduling": True}
    core = start_engine_with_graphs(folder, **options)
    generations = run_agent_traffic(core)

    eager_core = start_engine(folder, enforce_eager=True, **options)
    assert_same_generations(generations, run_agent_traffic(eager_core))
    assert set(core.runner.num_steps_by_mode) == {"full", "piecewise", "eager"}


def generate_with_padding(folder, padding_value):
    """Appends padding to every eager step, and returns the logprobs and the pages of the KV cache."""
    core = start_engine(folder, enforce_eager=True)
    poison_padding(core, padding_value)
    runner = core.runner
    padding = [ScheduledChunk(runner.step.seq_states.padding_idx, end=1, token_ids=[0])] * 3
    original_run = runner.run

    def run_with_padding(chunks, mode):
        outputs = original_run(chunks + padding, mode)
        return outputs._replace(token_ids=outputs.token_ids[: -len(padding)])

    runner.run = run_with_padding
    prompts = [random_prompt(5), random_prompt(126, seed=1)]
    generations = generate(core, prompts, max_tokens=6, logit_bias=AVOID_TOKEN_0)

    # A step of only padding must change no page.
    pages = runner.step.kv_cache.pages.clone()
    with torch.inference_mode():
        original_run(padding, "eager")
    assert torch.equal(runner.step.kv_cache.pages, pages)
    return torch.stack([generation.logprobs for generation in generations]), pages


@pytest.mark.parametrize("model", ["llama", "deepseek", slow("quantized"), "quantized_v41"])
def test_padding_changes_no_logit_and_writes_no_page(request, model):
    """The same steps must give the same bits with NaN and with zeros in the padding."""
    folder = request.getfixturevalue(model)
    logprobs, pages = generate_with_padding(folder, torch.nan)
    expected_logprobs, expected_pages = generate_with_padding(folder, 0.0)
    assert logprobs.isfinite().all()
    assert torch.equal(logprobs, expected_logprobs)
    assert torch.equal(pages, expected_pages)
