"""Speculation changes nothing but the number of steps. Random weights accept almost nothing, so drafts are scripted."""

import pytest
import torch

from rorqual import LLM, SamplingParams
from rorqual.errors import ConfigError
from rorqual.ops.kv_records import get_region_views
from tests.support.checkpoints import speculative_options
from tests.support.drafts import assert_same_generations, run_requests, start_engine_with_scripted_drafts
from tests.support.driving import (
    DEVICE,
    GEOMETRIES,
    generate,
    poison_cache,
    random_prompt,
    start_engine,
)

ON_GPU = DEVICE == "cuda"


def keep_final_state(core):
    """By seed: every record that a sequence could still read, when it ends. A drafter's come last."""
    states, release = {}, core.scheduler.kv_cache_manager.free

    def recording(sequence):
        length, table, state = sequence.num_tokens - 1, torch.tensor(sequence.page_table), {}
        for name, region in core.resolved_config.layout.regions.items():
            if region.ring_len:
                numbers = (
                    region.first_record
                    + torch.arange(max(length - 8 if "carry" in name else length - 11, 0), length) % region.ring_len
                )
            else:
                numbers = region.first_record + torch.arange(
                    length * region.records_per_page // core.resolved_config.layout.block_size
                )
            data = get_region_views(core.runner.step.kv_cache.pages, region)[0]
            state[name] = data[table[numbers // region.records_per_page], numbers % region.records_per_page].view(
                torch.float32
            )
        states[sequence.sampling_params.seed] = state
        release(sequence)

    core.scheduler.kv_cache_manager.free = recording
    return states


CASES = [("llama-ngram", 3), ("v4-mtp", 1), ("v4-dspark", 5), ("v41-dspark", 3), ("v41-ngram", 9)]


@pytest.mark.parametrize(("name", "drafts"), [*CASES[:-1], pytest.param(*CASES[-1], marks=pytest.mark.slow)])
def test_every_acceptance_count_at_every_offset(monkeypatch, drafted, name, drafts):
    """Failure kinds 6 and 7. Replies cross the end of a 128-token run, and each ring wraps."""
    (folder, method), length = drafted[name], 230 if ON_GPU else 75
    geometry = {} if name == "llama-ngram" else {"swa_block_size": 32, "prefix_match_unit": 4}
    options = geometry | {"max_num_seqs": 16, "async_scheduling": True}
    requests = [(random_prompt(90 + seed, seed), {"max_tokens": length}) for seed in range(12)]
    plain = start_engine(folder, **options)
    plain_states, expected = keep_final_state(plain), run_requests(plain, requests)

    seen = {(offset, count): 0 for offset in range(4) for count in range(drafts + 1)}

    def rarest(at):
        return min(range(drafts + 1), key=lambda count: seen[at % 4, count])

    counts = [{} for _ in range(9)]
    for (prompt, _), own in zip(requests[3:], counts, strict=True):
        at = len(prompt)
        while at + drafts < len(prompt) + length - 1:
            own[at] = count = rarest(at)
            seen[at % 4, count] += 1
            at += 1 + count
    assert min(seen.values()) > 0
    rules = [lambda at: drafts, lambda at: 0, lambda at: 1, *(lambda at, own=own: own.get(at, 2) for own in counts)]
    core = start_engine_with_scripted_drafts(monkeypatch, folder, method, drafts, requests, expected, rules, **options)
    states = keep_final_state(core)
    assert_same_generations(run_requests(core, requests), expected)
    for seed, state in plain_states.items():
        torch.testing.assert_close({key: states[seed][key] for key in state}, state, atol=1e-3, rtol=1e-3)
    accepted = core.stats().speculation.accepted
    assert accepted == sorted(accepted, reverse=True) and accepted[-1] >= length // (1 + drafts) - 1
    assert core.stats().speculation.verifications + sum(accepted) >= 12 * (length - 2)

    turns = [
        (prompt + run.tokens + [7], {"max_tokens": 2}) for (prompt, _), run in zip(requests, expected, strict=True)
    ]
    runs, expected = run_requests(core, turns), run_requests(plain, turns)
    assert_same_generations(runs, expected)
    assert [run.num_cached_tokens for run in runs] == [run.num_cached_tokens for run in expected] and runs[
        0
    ].num_cached_tokens > 90


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["llama-ngram", "v41-dspark"])
def test_stops_limits_penalties_and_preemption(monkeypatch, drafted, name, overlap):
    """A pool for two sequences, small chunks, and one request that ends on the last position of the context."""
    (folder, method), prompt = drafted[name], random_prompt(40)
    options = {"max_model_len": 64, "max_num_batched_tokens": 30, "async_scheduling": overlap, "block_size": 4}
    options |= {"max_num_seqs": 5}
    plain = start_engine(folder, **options)
    [first] = generate(plain, [prompt], 24)
    stops = {"max_tokens": 24, "stop_token_ids": (first.tokens[6],)}
    penalised = {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {5: 3.0}, "max_tokens": 30}
    requests = [(prompt, {"max_tokens": 24}), (prompt, stops), (prompt, stops | {"min_tokens": 9})]
    requests += [(random_prompt(1 + count, count), {"max_tokens": count}) for count in (1, 2, 3, 6)]
    requests += [(random_prompt(20, 8), penalised), (random_prompt(9, 9), {"max_tokens": 50, "score_prompt": True})]
    requests += [(random_prompt(7, 7), penalised | {"temperature": 0.9, "top_k": 30, "top_p": 0.9})]
    expected = run_requests(plain, requests)
    assert expected[1].finish_reason == "stop" and len(expected[2].tokens) > 9
    rules = [lambda at, seed=seed: 4 if seed < 3 else (at + seed) % 5 for seed in range(len(requests))]
    layout = start_engine(
        folder, enforce_eager=True, **speculative_options(method, 4), **options
    ).resolved_config.layout
    options["kv_cache_memory_bytes"] = (layout.num_pages_for(64) + layout.num_pages_for(8)) * layout.page_bytes
    core = start_engine_with_scripted_drafts(monkeypatch, folder, method, 4, requests, expected, rules, **options)
    assert_same_generations(run_requests(core, requests), expected)
    assert (
        core.get_scheduler_stats().preemptions
        and not core.get_scheduler_stats().used_pages
        and core.stats().speculation.accepted[-1]
    )


@pytest.mark.parametrize(("block_size", "swa_block_size"), GEOMETRIES)
def test_every_geometry(monkeypatch, drafted, block_size, swa_block_size):
    folder, method = drafted["v41-dspark"]
    options = {"block_size": block_size, "swa_block_size": swa_block_size, "max_num_seqs": 1}
    requests = [(random_prompt(247), {"max_tokens": 14})]
    expected = run_requests(start_engine(folder, enforce_eager=True, **options), requests)
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, 5, requests, expected, [lambda at: 1 + at % 5], **options
    )
    assert_same_generations(run_requests(core, requests), expected)


@pytest.mark.parametrize("name", ["llama-ngram", "v4-mtp", "v4-dspark", "v41-dspark"])
def test_the_real_drafters_leave_greedy_output_alone_and_repeat_themselves(drafted, name):
    folder, method = drafted[name]
    prompts = [random_prompt(6, seed) * (3 + 9 * seed) for seed in range(3)]
    core = poison_cache(start_engine(folder, max_num_batched_tokens=50, **speculative_options(method, 3)))
    assert_same_generations(generate(core, prompts, 12), generate(start_engine(folder), prompts, 12))
    sampled = [generate(core, prompts, 12, temperature=1.0, seed=5, cache_salt=salt) for salt in "ab"]
    assert_same_generations(*sampled)
    assert method == "ngram" or (accepted := core.stats().speculation.accepted[0])
    seeded = {"temperature": 1.0, "seed": 5, "repeatable": True}
    assert_same_generations(
        generate(core, prompts, 12, **seeded), generate(start_engine(folder), prompts, 12, **seeded)
    )
    assert method == "ngram" or core.stats().speculation.accepted[0] > accepted


def test_a_requests_own_seed_gives_what_it_gives_without_speculation(drafted):
    folder, params = drafted["v4-mtp"][0], SamplingParams(seed=3, n=2, max_tokens=15, ignore_eos=True)
    options = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": "16M", "max_num_seqs": 2, "max_model_len": 64}
    replies = [
        [
            reply.token_ids
            for reply in LLM(folder, **options, speculative_config=config).generate([5, 6], params)[0].outputs
        ]
        for config in (None, {"method": "deepseek_mtp"})
    ]
    assert replies[0] == replies[1]


def test_ngram_drafts_from_a_cached_prefix(llama):
    """With only two tokens to choose from, whatever is said has been said in the prompt."""
    prompt, core = [3, 4] * 20 + random_prompt(200), start_engine(llama, **speculative_options("ngram", 2))
    generate(core, [prompt])
    [run] = generate(core, [[*prompt, 3]], 3, logit_bias={4: 100.0})
    assert run.num_cached_tokens == 240 and run.tokens == [4] * 3 and core.stats().speculation.drafted == 1


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama-ngram", speculative_options("mtp", 1), "no mtp drafter; use ngram"),
        ("v4-mtp", speculative_options("dspark", 1), "no dspark drafter; use mtp or ngram"),
        ("v41-dspark", speculative_options("mtp", 1), "no mtp drafter; use dspark or ngram"),
        ("v4-dspark", speculative_options("dspark", 6), "num_speculative_tokens=6 is too many.*at most 5"),
        ("v4-mtp", speculative_options("eagle", 1), "the methods are dspark, mtp and ngram"),
        ("v4-mtp", speculative_options("mtp", 0), "num_speculative_tokens"),
        ("v4-mtp", speculative_options("mtp", 1, prompt_lookup_max=3), "prompt_lookup_max is for the method ngram"),
        ("v4-mtp", speculative_options("ngram", 1, prompt_lookup_min=4, prompt_lookup_max=3), "exceeds"),
        (
            "v4-mtp",
            speculative_options("ngram", 4) | {"max_num_batched_tokens": 4},
            "cannot hold one token and its 4 drafts",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(drafted, name, config, message):
    with pytest.raises(ConfigError, match=message):
        start_engine(drafted[name][0], **config)
