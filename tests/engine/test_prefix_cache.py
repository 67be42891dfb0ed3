"""Prefix hits in real models, against plain runs. Float32, random weights."""

import pytest

from tests.support.driving import (
    EngineDriver,
    assert_matches_baseline,
    generate,
    poison_cache,
    random_prompt,
    start_engine,
)

THINK, END_THINK, ASSISTANT, EOS = 250, 251, 252, 1


@pytest.mark.parametrize("overlap", [False, True])
def test_prefix_hits_restore_all_state(family, overlap):
    """Failure kind 1."""
    core = poison_cache(start_engine(family, max_num_seqs=2, async_scheduling=overlap))
    unit, prompt = core.resolved_config.prefix_match_unit, random_prompt(300)
    [first] = generate(core, [prompt], 45)
    generate(core, [random_prompt(70, seed) for seed in range(1, 5)], 3)  # through every row
    for follower, shared in (prompt, 299), (prompt + random_prompt(40, 9), 300), (prompt + first.tokens + [7], 344):
        [run] = generate(core, [follower], 6)
        assert run.num_cached_tokens == shared // unit * unit
        assert_matches_baseline(family, follower, run)
    for shared in 127, 128, 129, 255, 256, 257:  # the first branch leaves a snapshot for the second
        for seed in 1, 2:
            [run] = generate(core, [branch := prompt[:shared] + random_prompt(20, shared * seed + 1)], 6)
            assert_matches_baseline(family, branch, run)
        assert run.num_cached_tokens == shared // unit * unit
    assert generate(core, [prompt], cache_salt="another tenant")[0].num_cached_tokens == 0


def test_equal_prompts_are_prefilled_once(family):
    core, prompt = start_engine(family, max_num_batched_tokens=100), random_prompt(230)
    runs = generate(core, [prompt] * 4, 3)
    assert [run.num_cached_tokens for run in runs] == [0, 224, 224, 224]
    assert_matches_baseline(family, prompt, runs[-1])


def test_a_reset_forgets_every_prefix_unless_sequences_run_and_must_go_on(deepseek):
    driver, prompt = EngineDriver(core := start_engine(deepseek, async_scheduling=True)), random_prompt(70)
    generate(core, [prompt])
    assert core.reset_prefix_cache() and generate(core, [prompt])[0].num_cached_tokens == 0
    run = driver.add(prompt, 8)
    for _ in range(3):
        driver.step()
    assert not core.reset_prefix_cache() and run.num_cached_tokens == 64 and not core.get_scheduler_stats().preemptions
    assert core.reset_prefix_cache(reset_running_requests=True) and core.get_scheduler_stats().preemptions == 1
    prefilled, known = poison_cache(core).stats().prefilled, len(prompt + run.tokens)
    driver.finish()
    assert core.stats().prefilled == prefilled + known
    assert_matches_baseline(deepseek, prompt, run)


def test_unrelated_traffic_leaves_a_hit_alone(family):
    """Failure kind 2, in a pool with room for all three and little more."""
    layout, prompt = start_engine(family).resolved_config.layout, random_prompt(250)
    pages = sum(layout.num_pages_for(length) + 2 * layout.num_ring_pages for length in (260, 310, 960))
    core = poison_cache(
        start_engine(family, kv_cache_memory_bytes=pages * layout.page_bytes, max_num_batched_tokens=100)
    )
    generate(core, [prompt], 5)
    generate(core, [random_prompt(300, 1)], 5)
    [run] = generate(core, [extended := prompt + random_prompt(700, 2)], 5)
    assert 250 - run.num_cached_tokens <= core.resolved_config.prefix_match_unit
    assert_matches_baseline(family, extended, run)


@pytest.mark.parametrize("reasoning_sent_back", [True, False])
def test_a_tool_loop_reuses_each_turn(family, reasoning_sent_back):
    """Failure kind 3. Without its reasoning, a turn lacks the marker that ended the prompt before."""
    core, history, previous = poison_cache(start_engine(family, async_scheduling=True)), random_prompt(63), []
    for turn in range(10):
        prompt = [*history, ASSISTANT, THINK]  # 65 at first, so that the dropped marker is just past a unit's edge
        [run] = generate(core, [prompt], 21)
        pairs = enumerate(zip(previous, prompt, strict=False))
        shared = next((index for index, (old, new) in pairs if old != new), len(previous))
        assert shared - run.num_cached_tokens <= core.resolved_config.prefix_match_unit
        assert_matches_baseline(family, prompt, run)
        previous = prompt + run.tokens
        reply = [ASSISTANT, THINK, *run.tokens] if reasoning_sent_back else [END_THINK, *run.tokens[-6:]]
        history = [*history, *reply, EOS, *random_prompt(23 + turn, turn)]


@pytest.mark.parametrize("model", ["deepseek", "v41"])
def test_a_first_branch_restores_a_periodic_snapshot(request, model):
    folder, prompt = request.getfixturevalue(model), random_prompt(600)
    core = poison_cache(start_engine(folder, max_num_batched_tokens=150))
    core.scheduler.kv_cache_manager.snapshot_interval = 192
    [first] = generate(core, [prompt], 230, logprobs=None)
    for shared in 200, 417, 590, 815:
        [run] = generate(core, [branch := (prompt + first.tokens)[:shared] + random_prompt(9, shared)], 3)
        assert shared - run.num_cached_tokens <= 192
        assert_matches_baseline(folder, branch, run)
