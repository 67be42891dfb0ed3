"""Tests that speculative decoding changes nothing but the number of steps.

Models with random weights accept almost no drafts, so most tests script them. A *draft rule* is a function from the
position of the token that has just been sampled to the number of drafts after it that are right.
"""

from itertools import product

import pytest
import torch

from rorqual import LLM, SamplingParams
from rorqual.errors import ConfigError
from rorqual.ops.kv_records import get_region_views
from tests.support.checkpoints import speculative_options
from tests.support.drafts import (
    assert_same_generations,
    cycle_draft_lengths,
    run_requests,
    start_engine_with_scripted_drafts,
)
from tests.support.driving import DEVICE, generate, poison_cache, random_prompt, start_engine, start_engine_with_graphs
from tests.support.variants import combine, slow

# DeepSeek V4's smallest compression group has this many tokens.
GROUP_LEN = 4
# The number of latest records that are compared in a compressor's ring, and in a sliding window's ring.
COMPRESSOR_STATE_LEN = 2 * GROUP_LEN
WINDOW_HISTORY_LEN = 11  # The test models' smallest window has 12 tokens, including the current token.


def read_live_records(core, seq):
    """Returns, for each cache region, the latest records of a sequence that a later step could read."""
    layout = core.resolved_config.layout
    num_computed_tokens = seq.num_tokens - 1
    page_table = torch.tensor(seq.page_table)

    records_by_region = {}
    for name, region in layout.regions.items():
        if region.ring_len:
            window_len = COMPRESSOR_STATE_LEN if name.endswith("compressor_state") else WINDOW_HISTORY_LEN
            positions = torch.arange(max(num_computed_tokens - window_len, 0), num_computed_tokens)
            record_indices = region.first_record + positions % region.ring_len
        else:
            num_records = num_computed_tokens * region.records_per_page // layout.block_size
            record_indices = region.first_record + torch.arange(num_records)
        data, *_ = get_region_views(core.runner.step.kv_cache.pages, region)
        pages = page_table[record_indices // region.records_per_page]
        offsets = record_indices % region.records_per_page
        records_by_region[name] = data[pages, offsets].view(torch.float32)
    return records_by_region


def record_final_states(core):
    """Returns a dictionary that receives each sequence's live records when it ends, keyed by its seed."""
    states_by_seed = {}
    manager = core.scheduler.kv_cache_manager
    free = manager.free

    def record_and_free(seq):
        states_by_seed[seq.sampling_params.seed] = read_live_records(core, seq)
        free(seq)

    manager.free = record_and_free
    return states_by_seed


def build_exhaustive_draft_rules(prompts, output_len, num_speculative_tokens):
    """Returns a draft rule for each prompt, such that each number of drafts is accepted at each offset in a group."""
    possible_counts = range(num_speculative_tokens + 1)
    num_uses = dict.fromkeys(product(range(GROUP_LEN), possible_counts), 0)
    rules = []
    for prompt in prompts:
        count_by_position = {}
        position = len(prompt)
        while position + num_speculative_tokens < len(prompt) + output_len - 1:
            offset = position % GROUP_LEN
            _, rarest_count = min((num_uses[offset, count], count) for count in possible_counts)
            count_by_position[position] = rarest_count
            num_uses[offset, rarest_count] += 1
            position += 1 + rarest_count
        rules.append(lambda position, counts=count_by_position: counts.get(position, 2))
    assert min(num_uses.values()) > 0
    return rules


@pytest.mark.parametrize(
    ("model", "num_speculative_tokens"),
    [("llama-ngram", 3), ("v4-mtp", 1), slow("v4-dspark", 5), slow("v41-dspark", 3), slow("v41-ngram", 9)],
)
def test_rejected_drafts_leave_no_trace_in_outputs_or_in_the_cache(monkeypatch, drafted, model, num_speculative_tokens):
    """The replies cross the end of a 128-token compression group, and every ring wraps around."""
    folder, method = drafted[model]
    output_len = 230 if DEVICE == "cuda" else 75
    options = {"max_num_seqs": 16, "async_scheduling": True}
    if model != "llama-ngram":
        options |= {"swa_block_size": 32, "prefix_match_unit": 4}
    prompts = [random_prompt(90 + seed, seed) for seed in range(12)]
    requests = [(prompt, {"max_tokens": output_len}) for prompt in prompts]

    baseline_core = start_engine(folder, **options)
    expected_states = record_final_states(baseline_core)
    expected = run_requests(baseline_core, requests)

    # The first three requests always have all, none or one of their drafts right.
    rules = [lambda _: num_speculative_tokens, lambda _: 0, lambda _: 1]
    rules += build_exhaustive_draft_rules(prompts[3:], output_len, num_speculative_tokens)
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, num_speculative_tokens, requests, expected, rules, **options
    )
    states = record_final_states(core)
    assert_same_generations(run_requests(core, requests), expected)
    for seed, expected_state in expected_states.items():
        # The drafter has regions of its own, which the baseline lacks.
        state = {name: states[seed][name] for name in expected_state}
        torch.testing.assert_close(state, expected_state, atol=1e-3, rtol=1e-3)

    stats = core.stats().speculation
    assert stats.accepted == sorted(stats.accepted, reverse=True)
    assert stats.accepted[-1] >= output_len // (1 + num_speculative_tokens) - 1
    assert stats.verifications + sum(stats.accepted) >= len(requests) * (output_len - 2)

    # A next turn hits the same prefix with and without drafts, and gives the same output.
    next_turns = [
        (prompt + generation.tokens + [7], {"max_tokens": 2})
        for prompt, generation in zip(prompts, expected, strict=True)
    ]
    generations = run_requests(core, next_turns)
    expected_generations = run_requests(baseline_core, next_turns)
    assert_same_generations(generations, expected_generations)
    for generation, expected_generation in zip(generations, expected_generations, strict=True):
        assert generation.num_cached_tokens == expected_generation.num_cached_tokens
    assert generations[0].num_cached_tokens > 90


@pytest.mark.parametrize(
    ("model", "async_scheduling"),
    [("llama-ngram", False), ("llama-ngram", True), slow("v41-dspark", False), ("v41-dspark", True)],
)
def test_drafts_respect_stops_limits_penalties_and_preemption(monkeypatch, drafted, model, async_scheduling):
    """The cache holds two sequences, chunks are small, and one request ends on the last position of the context."""
    folder, method = drafted[model]
    num_speculative_tokens = 4
    options = {
        "max_model_len": 64,
        "max_num_batched_tokens": 30,
        "max_num_seqs": 5,
        "block_size": 4,
        "async_scheduling": async_scheduling,
    }
    baseline_core = start_engine(folder, **options)
    prompt = random_prompt(40)
    [unstopped] = generate(baseline_core, [prompt], max_tokens=24)

    with_stop_token = {"max_tokens": 24, "stop_token_ids": (unstopped.tokens[6],)}
    with_penalties = {"max_tokens": 30, "frequency_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {5: 3.0}}
    requests = [
        (prompt, {"max_tokens": 24}),
        (prompt, with_stop_token),
        (prompt, with_stop_token | {"min_tokens": 9}),
        *[(random_prompt(1 + limit, seed=limit), {"max_tokens": limit}) for limit in (1, 2, 3, 6)],
        (random_prompt(20, seed=8), with_penalties),
        (random_prompt(9, seed=9), {"max_tokens": 50, "score_prompt": True}),
        (random_prompt(7, seed=7), with_penalties | {"temperature": 0.9, "top_k": 30, "top_p": 0.9}),
    ]
    expected = run_requests(baseline_core, requests)
    assert expected[1].finish_reason == "stop"
    assert len(expected[2].tokens) > 9

    # Every draft of the first three requests is right, so that they end in the middle of a step's tokens.
    rules = [lambda _: num_speculative_tokens] * 3
    for index in range(3, len(requests)):
        rules.append(lambda position, index=index: (position + index) % (num_speculative_tokens + 1))
    drafter_options = speculative_options(method, num_speculative_tokens)
    layout = start_engine(folder, enforce_eager=True, **drafter_options, **options).resolved_config.layout
    options["kv_cache_memory_bytes"] = (layout.num_pages_for(64) + layout.num_pages_for(8)) * layout.page_bytes
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, num_speculative_tokens, requests, expected, rules, **options
    )

    assert_same_generations(run_requests(core, requests), expected)
    stats = core.stats()
    assert stats.load.preemptions > 0
    assert stats.load.used_pages == 0
    assert stats.speculation.accepted[-1] > 0


@pytest.mark.parametrize(
    ("block_size", "swa_block_size"),
    combine([64, 128, 256], [32, 64, 128], default=[(64, 32), (256, 128)]),
)
def test_drafts_change_no_output_in_any_page_geometry(monkeypatch, drafted, block_size, swa_block_size):
    folder, method = drafted["v41-dspark"]
    num_speculative_tokens = 5
    options = {"block_size": block_size, "swa_block_size": swa_block_size, "max_num_seqs": 1}
    requests = [(random_prompt(247), {"max_tokens": 14})]
    expected = run_requests(start_engine(folder, enforce_eager=True, **options), requests)

    rules = [lambda position: 1 + position % num_speculative_tokens]
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, num_speculative_tokens, requests, expected, rules, **options
    )
    assert_same_generations(run_requests(core, requests), expected)


@pytest.mark.parametrize("model", ["llama-ngram", "v4-mtp", "v4-dspark", "v41-dspark"])
def test_the_real_drafters_change_no_greedy_or_seeded_output(drafted, model):
    folder, method = drafted[model]
    prompts = [random_prompt(6, seed) * (3 + 9 * seed) for seed in range(3)]
    core = poison_cache(start_engine(folder, max_num_batched_tokens=50, **speculative_options(method, 3)))

    def assert_same_as_without_drafts(**sampling):
        expected = generate(start_engine(folder), prompts, max_tokens=12, **sampling)
        assert_same_generations(generate(core, prompts, max_tokens=12, **sampling), expected)

    assert_same_as_without_drafts()

    # Rejection sampling may give other tokens than sampling without drafts, but it must be repeatable.
    first_run = generate(core, prompts, max_tokens=12, temperature=1.0, seed=5, cache_salt="a")
    second_run = generate(core, prompts, max_tokens=12, temperature=1.0, seed=5, cache_salt="b")
    assert_same_generations(first_run, second_run)
    num_accepted_before = core.stats().speculation.accepted[0]

    assert_same_as_without_drafts(temperature=1.0, seed=5, is_draft_invariant=True)
    if method != "ngram":  # A random model does not repeat its prompt, so n-gram drafts need not be accepted.
        assert num_accepted_before > 0
        assert core.stats().speculation.accepted[0] > num_accepted_before


def test_a_seeded_request_gets_the_same_tokens_with_and_without_speculation(drafted):
    folder, _ = drafted["v4-mtp"]
    sampling_params = SamplingParams(seed=3, n=2, max_tokens=15, ignore_eos=True)

    def generate_token_ids(speculative_config):
        llm = LLM(
            folder,
            skip_tokenizer_init=True,
            kv_cache_memory_bytes="16M",
            max_num_seqs=2,
            max_model_len=64,
            speculative_config=speculative_config,
        )
        [output] = llm.generate([5, 6], sampling_params)
        return [completion.token_ids for completion in output.outputs]

    assert generate_token_ids({"method": "deepseek_mtp"}) == generate_token_ids(None)


@pytest.mark.parametrize("model", ["llama-ngram", slow("v4-mtp"), "v41-dspark"])
def test_a_changing_number_of_drafts_changes_no_output(monkeypatch, drafted, model):
    """Steps have graphs of their own width or are padded to a wider one, and prefills come between them."""
    monkeypatch.setattr("rorqual.runner.capture_sizes._MIN_SAVED_PADDING", 6)
    folder, method = drafted[model]
    options = {
        "max_num_seqs": 3,
        "max_num_batched_tokens": 24,
        "max_cudagraph_capture_size": 6,
        "async_scheduling": True,
    }
    sampling = {"temperature": 0.8, "is_draft_invariant": True, "frequency_penalty": 0.5}
    requests = [(random_prompt(9 + 7 * index, index), {"max_tokens": 30 - 3 * index} | sampling) for index in range(4)]
    expected = run_requests(start_engine(folder, enforce_eager=True, **options), requests)

    cycle_draft_lengths(monkeypatch, [5, 0, 0, 1, 3, 2, 0, 5, 5, 1])
    rules = [lambda position: position % 6] * len(requests)
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, 5, requests, expected, rules, is_adaptive=True, **options
    )
    assert_same_generations(run_requests(core, requests), expected)
    assert core.stats().speculation.accepted[3] > 0
    assert {shape.query_len for shape in core.runner.graphs.decode_graphs} == {1, 2, 4, 6}


@pytest.mark.parametrize("model", ["v4-mtp", "v4-dspark"])
def test_steps_without_drafts_keep_the_drafters_window_complete(monkeypatch, drafted, model):
    folder, method = drafted[model]
    requests = [(random_prompt(9 + 11 * seed, seed), {"max_tokens": 8}) for seed in range(2)]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 12, "max_cudagraph_capture_size": 1}

    def run_and_read_states(core):
        states = record_final_states(poison_cache(core))
        run_requests(core, requests)
        return states

    expected_states = run_and_read_states(start_engine(folder, **options, **speculative_options(method, 1)))
    cycle_draft_lengths(monkeypatch, [0])
    core = start_engine_with_graphs(
        folder, **options, **speculative_options(method, 1, enable_adaptive_verification=True)
    )
    torch.testing.assert_close(run_and_read_states(core), expected_states, atol=1e-3, rtol=1e-3)
    assert core.stats().speculation.drafted == 0


@pytest.mark.parametrize("model", ["v4-mtp", "v4-dspark"])
def test_chunks_longer_than_the_ring_fill_the_drafters_window_as_short_ones_do(drafted, model):
    folder, method = drafted[model]
    requests = [(random_prompt(150 + 30 * seed, seed), {"max_tokens": 1}) for seed in range(2)]
    options = speculative_options(method, 1) | {"swa_block_size": 32, "enforce_eager": True}

    def read_states(max_num_batched_tokens):
        core = poison_cache(start_engine(folder, max_num_batched_tokens=max_num_batched_tokens, **options))
        assert core.runner.step.drafter.layers[0].attn.params.window_region.ring_len < 150
        states = record_final_states(core)
        run_requests(core, requests)
        return states

    torch.testing.assert_close(read_states(512), read_states(40), atol=1e-3, rtol=1e-3)


def test_an_unseeded_program_repeats_whatever_the_number_of_drafts(monkeypatch, drafted):
    folder, _ = drafted["v4-mtp"]

    def generate_token_ids(draft_lengths):
        cycle_draft_lengths(monkeypatch, draft_lengths)
        speculative_config = {"method": "mtp", "num_speculative_tokens": 2}
        options = {"kv_cache_memory_bytes": "16M", "max_num_seqs": 1, "max_model_len": 64}
        llm = LLM(folder, skip_tokenizer_init=True, speculative_config=speculative_config, **options)
        [output] = llm.generate([5, 6], SamplingParams(max_tokens=12, ignore_eos=True))
        return output.outputs[0].token_ids

    assert generate_token_ids([2, 1]) == generate_token_ids([0])


def test_the_ngram_drafter_finds_matches_in_a_cached_prefix(llama):
    core = start_engine(llama, **speculative_options("ngram", 2))
    prompt = [3, 4] * 20 + random_prompt(200)
    generate(core, [prompt])

    # The sequence continues with 3 and 4, which occur together only in the part of the prompt that is cached.
    [generation] = generate(core, [[*prompt, 3]], max_tokens=3, logit_bias={4: 100.0})
    assert generation.num_cached_tokens == 240
    assert generation.tokens == [4] * 3
    assert core.stats().speculation.drafted == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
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
def test_an_impossible_speculative_config_is_refused(drafted, model, options, message):
    folder, _ = drafted[model]
    with pytest.raises(ConfigError, match=message):
        start_engine(folder, **options)
