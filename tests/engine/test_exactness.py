"""Tests that chunking, batching, caching and preemption do not change a request's logprobs.

The baseline is the same request alone, in one forward pass. The models have random float32 weights.
"""

import pytest
import torch

from rorqual.ops.common import dispatch
from tests.support.driving import (
    EngineDriver,
    assert_matches_baseline,
    compute_baseline_logprobs,
    generate,
    poison_cache,
    random_prompt,
    start_engine,
)
from tests.support.variants import BOTH, FAMILIES, combine, slow

# DeepSeek V4 compresses tokens in groups of 4 and of 128. These lengths lie on and beside the ends of such groups.
SHORT_PROMPT_LENS = list(range(1, 10))
LONG_PROMPT_LENS = [127, 128, 129, 255, 256, 257]


def compute_cache_bytes(folder, seq_len, num_seqs=1, **options):
    """Returns the size of a KV cache that holds exactly `num_seqs` sequences of `seq_len` tokens."""
    layout = start_engine(folder, **options).resolved_config.layout
    return num_seqs * layout.num_pages_for(seq_len) * layout.page_bytes


def check_chunked_prefills(folder, chunk_size, prompt_lens):
    """Compares each prompt's logprobs, and those of six decoded tokens, with the baseline."""
    core = start_engine(folder, max_num_batched_tokens=chunk_size, max_num_seqs=1, enable_prefix_caching=False)
    poison_cache(core)
    for prompt_len in prompt_lens:
        prompt = random_prompt(prompt_len, seed=prompt_len)
        [generation] = generate(core, [prompt], max_tokens=6, score_prompt=True)
        assert len(generation.logprob_entries) == prompt_len + 5
        assert_matches_baseline(folder, prompt, generation)


@pytest.mark.parametrize(
    ("family", "chunk_size"),
    combine(FAMILIES, [1, 3, 127, 128, 129, 300], default=[("llama", 128), ("deepseek", 129), ("v41", 127)]),
    indirect=["family"],
)
def test_state_survives_the_ends_of_chunks_and_compression_groups(family, chunk_size):
    """The decodes cross the end of a group of 4 tokens, and from lengths 127 and 255 the end of a group of 128."""
    check_chunked_prefills(family, chunk_size, SHORT_PROMPT_LENS + LONG_PROMPT_LENS)


@pytest.mark.parametrize("family", ["llama", "deepseek", slow("v41")], indirect=True)
def test_state_survives_tiny_chunks(family):
    """On the way to the longest length, chunks of three tokens end on or beside each of the other long lengths."""
    check_chunked_prefills(family, chunk_size=3, prompt_lens=[*SHORT_PROMPT_LENS, 127, 257])


def test_a_group_of_128_tokens_that_is_mostly_decoded_matches_the_baseline(deepseek):
    core = poison_cache(start_engine(deepseek))
    prompt = random_prompt(129)
    [generation] = generate(core, [prompt], max_tokens=135)
    assert_matches_baseline(deepseek, prompt, generation)


def test_the_indexer_reads_no_stale_scores_when_uneven_hits_share_a_small_workspace(deepseek, monkeypatch):
    core = poison_cache(start_engine(deepseek, enforce_eager=True, max_num_seqs=16))
    prompts = [
        random_prompt(32 * num_units + 1, seed=num_units) for num_units in (1, 2, 3, 5, 8, 9, 13, 17, 21, 24, 30)
    ]
    generate(core, prompts)

    # Each call of top-k records its indices, and then fills its scores with NaN for the next call to find.
    indices_by_call = []
    select_implementation = dispatch.select_implementation

    def select_with_recording(reference, first_argument):
        implementation = select_implementation(reference, first_argument)

        def recording_topk(scores, num_scores, topk_indices, candidates):
            implementation(scores, num_scores, topk_indices, candidates)
            indices_by_call.append(topk_indices.tolist())
            scores.values.fill_(torch.nan)

        return recording_topk if reference.__name__ == "topk" else implementation

    monkeypatch.setattr(dispatch, "select_implementation", select_with_recording)
    for prompt in prompts:
        generate(core, [prompt])
    indices_when_alone = [rows[0] for rows in indices_by_call]
    indices_by_call.clear()

    # This workspace holds the scores of three tokens at the longest context.
    kv_cache = core.runner.step.kv_cache
    kv_cache.workspace = kv_cache.workspace[:800].fill_(torch.nan)
    generations = generate(core, prompts)
    assert [len(rows) for rows in indices_by_call] == [3, 3, 3, 2]
    assert [row for rows in indices_by_call for row in rows] == indices_when_alone
    for prompt, generation in zip(prompts, generations, strict=True):
        assert generation.num_cached_tokens == len(prompt) - 1
        assert_matches_baseline(deepseek, prompt, generation)


eager_and_graphs = pytest.mark.parametrize("enforce_eager", [True, pytest.param(False, marks=pytest.mark.gpu)])


@eager_and_graphs
def test_nan_in_free_memory_does_not_reach_the_output(family, enforce_eager):
    core = poison_cache(start_engine(family, enforce_eager=enforce_eager))
    prompt = random_prompt(5)
    [generation] = generate(core, [prompt], max_tokens=8)
    assert_matches_baseline(family, prompt, generation)


@eager_and_graphs
def test_nan_in_free_memory_changes_no_bit_of_a_quantized_model(quantized, enforce_eager):
    core = start_engine(quantized, enforce_eager=enforce_eager)
    prompt = random_prompt(5)
    core.runner.step.kv_cache.pages.zero_()
    [expected] = generate(core, [prompt], max_tokens=8)

    poison_cache(core)
    [generation] = generate(core, [prompt], max_tokens=8)
    assert generation.logprobs.isfinite().all()
    assert torch.equal(generation.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("family", "async_scheduling"), combine(FAMILIES, BOTH, default=[("llama", True)]), indirect=["family"]
)
def test_a_cache_with_room_for_one_sequence_resumes_its_prefix_and_serves_a_queue(family, async_scheduling):
    core = start_engine(
        family,
        kv_cache_memory_bytes=compute_cache_bytes(family, seq_len=256),
        max_model_len=256,
        max_num_batched_tokens=90,
        async_scheduling=async_scheduling,
    )
    poison_cache(core)
    first_prompt = random_prompt(200)
    [first] = generate(core, [first_prompt], max_tokens=10)

    prompts = [first_prompt + first.tokens]
    prompts += [random_prompt(40 * seed, seed) for seed in range(1, 6)]
    generations = generate(core, prompts, max_tokens=46)
    assert generations[0].num_cached_tokens >= 192
    assert core.get_scheduler_stats().used_pages == 0
    for prompt, generation in zip(prompts, generations, strict=True):
        assert_matches_baseline(family, prompt, generation)


@pytest.mark.parametrize(
    ("family", "async_scheduling", "enable_prefix_caching"),
    combine(FAMILIES, BOTH, BOTH, default=[("llama", False, True), ("llama", True, False), ("v41", True, True)]),
    indirect=["family"],
)
def test_preemption_changes_no_output(family, async_scheduling, enable_prefix_caching):
    """Two requests sample with penalties, because a resumed sequence must rebuild the history that those read."""
    options = {
        "block_size": 128,
        "max_model_len": 256,
        "enable_prefix_caching": enable_prefix_caching,
        "async_scheduling": async_scheduling,
    }
    sampling = {
        "temperature": 0.9,
        "seed": 5,
        "presence_penalty": 1.0,
        "frequency_penalty": 0.5,
        "min_tokens": 30,
        "stop_token_ids": tuple(range(128)),
    }
    prompts = [random_prompt(110 + seed, seed) for seed in range(4)]

    def serve(**memory_options):
        """Returns the generations and the number of preemptions."""
        core = poison_cache(start_engine(family, max_num_batched_tokens=150, **options, **memory_options))
        driver = EngineDriver(core)
        generations = [driver.add(prompt, max_tokens=40, score_prompt=True) for prompt in prompts[:2]]
        generations += [driver.add(prompt, max_tokens=40, **sampling) for prompt in prompts[2:]]
        driver.finish()
        return generations, core.get_scheduler_stats().preemptions

    expected_generations, num_preemptions = serve()
    assert num_preemptions == 0
    small_cache_bytes = compute_cache_bytes(family, seq_len=128, num_seqs=4, **options)
    generations, num_preemptions = serve(kv_cache_memory_bytes=small_cache_bytes)
    assert num_preemptions > 0

    for prompt, generation, expected in zip(prompts, generations, expected_generations, strict=True):
        assert generation.tokens == expected.tokens
        baseline_logprobs = compute_baseline_logprobs(family, prompt + generation.tokens[:-1])
        num_positions = len(generation.logprob_entries)
        torch.testing.assert_close(generation.logprobs, baseline_logprobs[-num_positions:], atol=1e-3, rtol=0)


def test_aborting_a_sequence_with_a_step_in_flight_does_not_affect_the_others(family):
    core = poison_cache(start_engine(family, async_scheduling=True, max_num_seqs=2, max_num_batched_tokens=40))
    driver = EngineDriver(core)
    prompts = [random_prompt(prompt_len, seed=prompt_len) for prompt_len in (10, 150, 30, 150)]
    generations = [driver.add(prompt, max_tokens=12) for prompt in prompts]
    for aborted in generations[:2]:
        driver.step()
        driver.step()
        core.abort(aborted.id)
    driver.finish()

    assert [generation.finish_reason for generation in generations] == [None, None, "length", "length"]
    for prompt, generation in zip(prompts[2:], generations[2:], strict=True):
        assert_matches_baseline(family, prompt, generation)


@pytest.mark.parametrize(
    ("block_size", "swa_block_size", "prefix_match_unit"),
    [(128, 32, 32), slow(128, 64, 2), slow(256, 128, 32), (384, 64, 64)],
)
@pytest.mark.parametrize("model", ["quantized", "quantized_v41"])
def test_page_geometry_changes_no_bit(request, model, block_size, swa_block_size, prefix_match_unit):
    folder = request.getfixturevalue(model)
    prompt = random_prompt(390)

    def compute_logprobs(**geometry):
        # Both runs use the same unit. It decides how many tokens V4.1's decoder runs, and on a GPU the size of a batch
        # decides the order of its sums.
        core = poison_cache(start_engine(folder, prefix_match_unit=prefix_match_unit, **geometry))
        [generation] = generate(core, [prompt], max_tokens=3)
        return generation.logprobs

    assert torch.equal(compute_logprobs(block_size=block_size, swa_block_size=swa_block_size), compute_logprobs())
