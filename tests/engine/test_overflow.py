"""Tests that logits which overflow end their own request with an error, and affect no other request."""

import pytest
import torch

from tests.support.driving import (
    EngineDriver,
    assert_matches_baseline,
    generate,
    random_prompt,
    start_engine,
    start_engine_with_graphs,
)

OVERFLOWING_TOKEN = 0  # No random prompt contains it.


def make_token_overflow(core):
    """Makes the embedding of `OVERFLOWING_TOKEN` infinite, which has the effect of an overflow in the first layer."""
    with torch.inference_mode():
        core.runner.step.model.embed.weight[OVERFLOWING_TOKEN] = torch.inf


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("async_scheduling", "temperature"), [(False, 0.0), (True, 1.0)])
def test_a_prompt_that_overflows_fails_and_leaves_nothing_in_the_cache(family, async_scheduling, temperature):
    core = start_engine(family, async_scheduling=async_scheduling, max_num_batched_tokens=64)
    make_token_overflow(core)
    cached_prefix = random_prompt(70)
    generate(core, [cached_prefix])

    healthy_prompt = random_prompt(30, seed=2)
    longer_prefix = cached_prefix + random_prompt(90, seed=1)
    driver = EngineDriver(core)
    healthy = driver.add(healthy_prompt, max_tokens=8)
    failing = driver.add([*longer_prefix, OVERFLOWING_TOKEN], max_tokens=8, temperature=temperature, top_p=0.9)
    driver.finish()
    assert failing.finish_reason == "error"
    assert failing.tokens == []
    assert "not finite" in failing.error
    assert_matches_baseline(family, healthy_prompt, healthy)
    assert core.get_scheduler_stats().used_pages == 0

    # Only the prefix that an earlier request computed is still cached.
    [retry] = generate(core, [longer_prefix], max_tokens=2)
    assert retry.num_cached_tokens == 64
    assert_matches_baseline(family, longer_prefix, retry)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("model", ["v41-dspark", "v4-mtp", "llama-ngram"])
def test_a_decode_that_overflows_fails_with_cuda_graphs_and_drafts(drafted, model):
    folder, method = drafted[model]
    core = start_engine_with_graphs(
        folder,
        speculative_config={"method": method, "num_speculative_tokens": 1},
        async_scheduling=True,
        max_num_seqs=2,
        max_cudagraph_capture_size=4,
    )
    make_token_overflow(core)

    healthy_prompt = random_prompt(30, seed=2)
    failing_prompt = random_prompt(70)
    driver = EngineDriver(core)
    healthy = driver.add(healthy_prompt, max_tokens=6)
    failing = driver.add(failing_prompt, max_tokens=6, logit_bias={OVERFLOWING_TOKEN: 100.0})
    driver.finish()
    assert failing.finish_reason == "error"
    assert failing.tokens == [OVERFLOWING_TOKEN]
    assert_matches_baseline(folder, healthy_prompt, healthy)

    [retry] = generate(core, [failing_prompt])
    assert retry.num_cached_tokens == 0


def test_a_prompt_logprob_that_overflows_fails_its_request(llama):
    core = start_engine(llama)
    model = core.runner.step.model
    compute_logits = model.compute_logits

    def overflow_in_the_second_row(hidden_states):
        logits = compute_logits(hidden_states)
        logits[1:2, 7] = torch.inf
        return logits

    object.__setattr__(model, "compute_logits", overflow_in_the_second_row)  # The model may be frozen.
    [generation] = generate(core, [random_prompt(20)], score_prompt=True)
    assert generation.finish_reason == "error"
