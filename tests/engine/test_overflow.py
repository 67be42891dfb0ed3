"""Finite weights whose logits overflow end one request, and no other."""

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

BAD = 0  # No random prompt holds this token.


def overflow_on(core, token):
    """Makes one row of the embedding infinite, as an overflow in the first layer would."""
    model = core.runner.step.model
    with torch.inference_mode():
        model.embedding[token] = torch.inf
    return core


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("overlap", "temperature"), [(False, 0.0), (True, 1.0)])
def test_a_prompt_that_overflows_fails_and_leaves_nothing_in_the_cache(family, overlap, temperature):
    core = overflow_on(start_engine(family, async_scheduling=overlap, max_num_batched_tokens=64), BAD)
    shared, own = random_prompt(70), random_prompt(90, 1)
    generate(core, [shared])
    driver = EngineDriver(core)
    healthy = driver.add(random_prompt(30, 2), 8)
    failing = driver.add([*shared, *own, BAD], 8, temperature=temperature, top_p=0.9)
    driver.finish()
    assert (failing.finish_reason, failing.tokens) == ("error", [])
    assert "not finite" in failing.error
    assert_matches_baseline(family, random_prompt(30, 2), healthy)
    assert core.get_scheduler_stats().used_pages == 0

    [retry] = generate(core, [shared + own], 2)
    assert retry.num_cached_tokens == 64
    assert_matches_baseline(family, shared + own, retry)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["v41-dspark", "v4-mtp", "llama-ngram"])
def test_a_decode_that_overflows_fails_inside_graphs_with_drafts(drafted, name):
    folder, method = drafted[name]
    speculation = {"method": method, "num_speculative_tokens": 1}
    options = {"async_scheduling": True, "max_num_seqs": 2, "max_cudagraph_capture_size": 4}
    core = overflow_on(start_engine_with_graphs(folder, speculative_config=speculation, **options), BAD)
    driver = EngineDriver(core)
    healthy = driver.add(random_prompt(30, 2), 6)
    failing = driver.add(random_prompt(70), 6, logit_bias={BAD: 100.0})
    driver.finish()
    assert (failing.finish_reason, failing.tokens) == ("error", [BAD])
    assert_matches_baseline(folder, random_prompt(30, 2), healthy)
    assert generate(core, [random_prompt(70)])[0].num_cached_tokens == 0


def test_a_prompt_score_that_overflows_fails_its_request(llama):
    core = start_engine(llama)
    logits = core.runner.step.model.compute_logits

    def overflow_in_the_second_row(states):
        values = logits(states)
        values[1:2, 7] = torch.inf
        return values

    object.__setattr__(core.runner.step.model, "compute_logits", overflow_in_the_second_row)
    [run] = generate(core, [random_prompt(20)], score_prompt=True)
    assert run.finish_reason == "error"
