"""However a request is chunked, batched, cached or preempted, it matches its plain run. Float32, random weights."""

import pytest
import torch

from rorqual.ops.common import dispatch
from tests.support.driving import (
    EXHAUSTIVE,
    EngineDriver,
    assert_matches_baseline,
    compute_baseline_logprobs,
    generate,
    poison_cache,
    random_prompt,
    start_engine,
)

LENGTHS = (*range(1, 10), 127, 128, 129, 255, 256, 257)


def pages_for(folder, tokens, count=1, **options):
    layout = start_engine(folder, **options).resolved_config.layout
    return count * layout.num_pages_for(tokens) * layout.page_bytes


@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 3, 127, 128, 129, 300])
def test_state_survives_chunk_and_group_edges(family, chunk):
    """Failure kind 4. Decoding passes the next edge of a group of 4, and from 127 and 255 that of a group of 128."""
    core = poison_cache(start_engine(family, max_num_batched_tokens=chunk, max_num_seqs=1, enable_prefix_caching=False))
    # Tiny chunks are slow, and on the way to the longest length they stop at or beside every other.
    for length in LENGTHS if chunk > 3 or EXHAUSTIVE else (*LENGTHS[:10], LENGTHS[-1]):
        prompt = random_prompt(length, length)
        [run] = generate(core, [prompt], 6, score_prompt=True)
        assert len(run.logprob_entries) == length + 5
        assert_matches_baseline(family, prompt, run)


def test_a_group_of_128_that_is_mostly_decoded(deepseek):
    [run] = generate(poison_cache(start_engine(deepseek)), [prompt := random_prompt(129)], 135)
    assert_matches_baseline(deepseek, prompt, run)


def test_uneven_hits_in_a_small_poisoned_workspace(deepseek, monkeypatch):
    """Failure kind 5."""
    core = poison_cache(start_engine(deepseek, enforce_eager=True, max_num_seqs=16))
    prompts = [random_prompt(32 * units + 1, units) for units in (1, 2, 3, 5, 8, 9, 13, 17, 21, 24, 30)]
    generate(core, prompts)
    picked, implementation = [], dispatch.select_implementation

    def recording(twin, first):
        def top_entries(scores, *args):
            implementation(twin, first)(scores, *args)
            picked.append(args[-1].tolist())
            scores.fill_(torch.nan)

        return top_entries if twin.__name__ == "topk" else implementation(twin, first)

    monkeypatch.setattr(dispatch, "select_implementation", recording)
    for prompt in prompts:
        generate(core, [prompt])
    alone = [rows[0] for rows in picked]
    picked.clear()
    arena = core.runner.step.kv_cache
    arena.workspace = arena.workspace[:800].fill_(torch.nan)  # three rows at the longest context
    runs = generate(core, prompts)
    assert [len(rows) for rows in picked] == [3, 3, 3, 2]
    assert [row for rows in picked for row in rows] == alone
    for prompt, run in zip(prompts, runs, strict=True):
        assert run.num_cached_tokens == len(prompt) - 1
        assert_matches_baseline(deepseek, prompt, run)


@pytest.mark.parametrize("enforce_eager", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_nan_in_free_memory_stays_there(family, quantized, enforce_eager):
    """Failure kind 8."""
    prompt = random_prompt(5)
    [run] = generate(poison_cache(start_engine(family, enforce_eager=enforce_eager)), [prompt], 8)
    assert_matches_baseline(family, prompt, run)
    clean = start_engine(quantized, enforce_eager=enforce_eager)
    clean.runner.step.kv_cache.pages.zero_()
    [expected], [run] = generate(clean, [prompt], 8), generate(poison_cache(clean), [prompt], 8)
    assert run.logprobs.isfinite().all() and torch.equal(run.logprobs, expected.logprobs)


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_pool_barely_big_enough_for_one(family, overlap):
    """Failure kind 13: it resumes from its own prefix, with others queued behind it."""
    options = {"max_model_len": 256, "async_scheduling": overlap, "max_num_batched_tokens": 90}
    core = poison_cache(start_engine(family, kv_cache_memory_bytes=pages_for(family, 256), **options))
    [first] = generate(core, [prompt := random_prompt(200)], 10)
    prompts = [prompt + first.tokens, *(random_prompt(40 * seed, seed) for seed in range(1, 6))]
    runs = generate(core, prompts, 46)
    assert runs[0].num_cached_tokens >= 192 and core.get_scheduler_stats().used_pages == 0
    for prompt, run in zip(prompts, runs, strict=True):
        assert_matches_baseline(family, prompt, run)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_nothing(family, overlap, caching):
    """Failure kind 13. Sampled and penalised output too, since a resumed row rebuilds its history."""
    options = {"block_size": 128, "max_model_len": 256, "enable_prefix_caching": caching, "async_scheduling": overlap}
    prompts = [random_prompt(110 + seed, seed) for seed in range(4)]

    def serve(**memory):
        driver = EngineDriver(poison_cache(start_engine(family, max_num_batched_tokens=150, **options, **memory)))
        sampled = {"temperature": 0.9, "seed": 5, "presence_penalty": 1.0, "frequency_penalty": 0.5, "min_tokens": 30}
        runs = [driver.add(prompt, 40, score_prompt=True) for prompt in prompts[:2]]
        runs += [driver.add(prompt, 40, stop_token_ids=tuple(range(128)), **sampled) for prompt in prompts[2:]]
        driver.finish()
        return runs, driver.core.get_scheduler_stats().preemptions

    (roomy, none), (tight, some) = serve(), serve(kv_cache_memory_bytes=pages_for(family, 128, 4, **options))
    assert none == 0 < some
    assert [run.tokens for run in tight] == [run.tokens for run in roomy]
    for prompt, run in zip(prompts, tight, strict=True):
        expected = compute_baseline_logprobs(family, prompt + run.tokens[:-1])[-len(run.logprob_entries) :]
        torch.testing.assert_close(run.logprobs, expected, atol=1e-3, rtol=0)


def test_an_abort_in_flight_leaves_the_others_alone(family):
    driver = EngineDriver(
        poison_cache(start_engine(family, async_scheduling=True, max_num_seqs=2, max_num_batched_tokens=40))
    )
    prompts = [random_prompt(length, length) for length in (10, 150, 30, 150)]
    runs = [driver.add(prompt, 12) for prompt in prompts]
    for victim in runs[:2]:
        driver.step()
        driver.step()
        driver.core.abort(victim.id)
    driver.finish()
    assert [run.finish_reason for run in runs] == [None, None, "length", "length"]
    for prompt, run in zip(prompts[2:], runs[2:], strict=True):
        assert_matches_baseline(family, prompt, run)


@pytest.mark.parametrize("geometry", [(128, 32, 32), (128, 64, 2), (256, 128, 32), (384, 64, 64)])
@pytest.mark.parametrize("model", ["quantized", "quantized_v41"])
def test_page_geometry_changes_no_bit(request, model, geometry):
    quantized = request.getfixturevalue(model)
    options = dict(zip(("block_size", "swa_block_size", "prefix_match_unit"), geometry, strict=True))
    # The unit decides how many tokens V4.1's decoder runs, and on a GPU a batch's size decides the order of its sums.
    prompt, defaults = random_prompt(390), {"prefix_match_unit": options["prefix_match_unit"]}
    [expected], [run] = (generate(poison_cache(start_engine(quantized, **o)), [prompt], 3) for o in (defaults, options))
    assert torch.equal(run.logprobs, expected.logprobs)
