"""Tests prompts that pause between layers, so that other requests can decode."""

import threading
import weakref
from itertools import count

import pytest
import torch

from rorqual.errors import ConfigError
from rorqual.models.deepseek_v41 import engram_tables
from rorqual.offload.experts.cache import _BULK_COPY_COUNTER
from tests.support.checkpoints import speculative_options
from tests.support.drafts import assert_same_generations
from tests.support.driving import (
    DEVICE,
    SHARED_DEVICE,
    EngineDriver,
    assert_matches_baseline,
    generate,
    poison_cache,
    random_prompt,
    start_engine,
    start_engine_with_graphs,
)
from tests.support.experts import expert_cache_options
from tests.support.variants import BOTH, FAMILIES, combine, slow

# No layer is this quick, so every slice has one layer, whatever the machine's speed.
SLICED = {"max_prefill_stall_ms": 1e-6, "async_scheduling": True, "max_num_seqs": 3}
UNSLICED = SLICED | {"max_prefill_stall_ms": 0}
PROMPT = random_prompt(300)
STREAM_PROMPT = random_prompt(9, seed=1)
STREAM_LEN = 24


def start_stream(core, max_tokens=STREAM_LEN):
    driver = EngineDriver(core)
    stream = driver.add(STREAM_PROMPT, max_tokens)
    while not stream.tokens:
        driver.step()
    return driver, stream


def record_slices(core):
    """Returns a list that receives each slice's layers. The shared scratch memory is poisoned before each."""
    slices = []
    runner = core.runner
    original_launch = runner.launch

    def launch(scheduler_output, *args):
        if scheduler_output.layer_slice:
            slices.append(range(scheduler_output.layer_slice.start, scheduler_output.layer_slice.end))
            runner.step.kv_cache.workspace.fill_(torch.nan)
        return original_launch(scheduler_output, *args)

    runner.launch = launch
    return slices


def run_prompt_beside_stream(core, **options):
    driver, stream = start_stream(poison_cache(core))
    generation = driver.add(PROMPT, max_tokens=4, **options)
    driver.finish()
    return [stream, generation]


def step_until_paused(driver, slices):
    while not any(slices):
        driver.step()
    assert driver.core.scheduler.sliced_prefill


@pytest.mark.parametrize("async_scheduling", [slow(False), True])
def test_a_stream_decodes_between_the_layers_and_no_bit_changes(family, async_scheduling):
    """The stream and the prompt share no step, so even a CPU runs the very batches that each would run alone."""
    options = {"async_scheduling": async_scheduling, "enable_prefix_caching": False}
    core = poison_cache(start_engine(family, **SLICED | options))
    slices = record_slices(core)
    driver, stream = start_stream(core)
    num_tokens_before = len(stream.tokens)
    generation = driver.add(PROMPT, max_tokens=1)
    while not generation.tokens:
        driver.step()
    num_layers = len(core.runner.step.model.layers)
    assert slices == [range(0), *(range(idx, idx + 1) for idx in range(num_layers))]
    assert len(stream.tokens) - num_tokens_before >= num_layers
    driver.finish()

    assert torch.equal(generation.logprobs, generate(core, [PROMPT])[0].logprobs)
    assert torch.equal(stream.logprobs, generate(core, [STREAM_PROMPT], STREAM_LEN)[0].logprobs)


def test_a_prompt_without_streams_is_not_sliced(llama):
    core = start_engine(llama, **SLICED)
    slices = record_slices(core)
    generate(core, [random_prompt(900)], max_tokens=3)
    assert not slices


def test_only_a_gpu_slices_by_default(llama):
    assert start_engine(llama, enforce_eager=True).resolved_config.max_prefill_stall_s == 0.15 * (DEVICE == "cuda")


@pytest.mark.parametrize("value", [-1, float("nan"), "soon"])
def test_an_invalid_limit_is_refused(llama, value):
    with pytest.raises(ConfigError, match="max_prefill_stall_ms"):
        start_engine(llama, max_prefill_stall_ms=value)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama-ngram", speculative_options("ngram", 2)),
        slow("v4-mtp", speculative_options("mtp", 2)),
        slow("v4-dspark", speculative_options("dspark", 3)),
        ("v41-dspark", speculative_options("dspark", 3)),
        slow("v41-dspark", {"swa_bounded_replay": True}),
    ],
)
def test_several_chunks_with_drafts_and_graphs(drafted, model, options):
    folder, _ = drafted[model]
    options = options | {"max_num_batched_tokens": 110, "max_cudagraph_capture_size": 2}
    core = start_engine_with_graphs(folder, **SLICED | options)
    slices = record_slices(core)
    generations = run_prompt_beside_stream(core)

    assert slices.count(range(1)) == 3
    expected = run_prompt_beside_stream(start_engine(folder, enforce_eager=True, **UNSLICED | options))
    assert_same_generations(generations, expected)


def test_a_chunk_whose_decoder_layers_skip_every_token(v41):
    core = start_engine(v41, enable_prefix_caching=False, max_num_batched_tokens=100, **SLICED)
    assert core.scheduler.decoder_reach < 200
    stream, generation = run_prompt_beside_stream(core)
    assert_matches_baseline(v41, STREAM_PROMPT, stream)
    assert_matches_baseline(v41, PROMPT, generation)


@pytest.mark.parametrize("family", [slow("llama"), slow("deepseek"), "v41"], indirect=True)
def test_prompt_logprobs_get_a_slice_of_their_own(family):
    core = start_engine(family, max_num_batched_tokens=160, **SLICED)
    slices = record_slices(core)
    _, generation = run_prompt_beside_stream(core, score_prompt=True)

    num_layers = len(core.runner.step.model.layers)
    assert slices[-1].start == num_layers
    assert len(generation.logprob_entries) == len(PROMPT) + 3
    assert_matches_baseline(family, PROMPT, generation)


@pytest.mark.parametrize(
    ("family", "abort_stream"),
    combine(FAMILIES, BOTH, default=[("llama", True), ("deepseek", False)]),
    indirect=["family"],
)
def test_an_aborted_prompt_finishes_its_chunk_and_leaves_a_valid_prefix(family, abort_stream):
    core = poison_cache(start_engine(family, **SLICED))
    slices = record_slices(core)
    driver, stream = start_stream(core)
    aborted = driver.add(PROMPT, max_tokens=4)
    step_until_paused(driver, slices)
    core.abort(aborted.id)
    if abort_stream:
        core.abort(stream.id)
    driver.finish()
    assert not aborted.tokens
    assert core.stats().load.used_pages == 0

    [repeated] = generate(core, [PROMPT], max_tokens=2)
    assert repeated.num_cached_tokens > len(PROMPT) - 64
    assert_matches_baseline(family, PROMPT, repeated)


@pytest.mark.parametrize("family", ["llama", slow("deepseek"), slow("v41")], indirect=True)
def test_a_reset_of_the_cache_during_a_pause_preempts_both_requests(family):
    core = poison_cache(start_engine(family, **SLICED))
    slices = record_slices(core)
    driver, stream = start_stream(core)
    generation = driver.add(PROMPT, max_tokens=4)
    step_until_paused(driver, slices)
    assert core.reset_prefix_cache(reset_running_requests=True)
    driver.finish()

    assert_matches_baseline(family, STREAM_PROMPT, stream)
    assert_matches_baseline(family, PROMPT, generation)


def test_closing_the_engine_during_a_pause_frees_its_cache(v41):
    core = start_engine(v41, **SLICED)
    driver, _ = start_stream(core)
    driver.add(PROMPT)
    for _ in range(4):
        driver.step()
    assert core.scheduler.sliced_prefill

    pages = weakref.ref(core.runner.step.kv_cache.pages)
    core.close()
    assert pages() is None


def test_streams_go_on_while_a_prompts_engram_rows_come_from_a_slow_disk(v41, monkeypatch):
    """The prompt's layers are far below the limit, so only the disk can be the reason to slice it."""
    core = start_engine(v41, **SLICED | {"max_prefill_stall_ms": 1e6})
    disk_reads = count(step=10**6)
    monkeypatch.setattr(engram_tables, "_count_disk_reads", lambda: next(disk_reads))
    monkeypatch.setattr(engram_tables, "_MIN_THREADED_ROWS", 0)  # Even the decodes would like to use the threads.
    driver, stream = start_stream(core)

    original_gather = engram_tables._gather
    disk_done = threading.Event()

    def gather(table, row_indices, out):
        is_prompt = len(row_indices) > 1
        if is_prompt:
            assert disk_done.wait(timeout=60)
        original_gather(table, row_indices, out)

    monkeypatch.setattr(engram_tables, "_gather", gather)
    generation = driver.add(PROMPT, max_tokens=2)
    while len(stream.tokens) < STREAM_LEN // 2:
        driver.step()
    assert core.runner.is_preparing_prefill
    disk_done.set()
    driver.finish()
    assert_matches_baseline(v41, STREAM_PROMPT, stream)
    assert_matches_baseline(v41, PROMPT, generation)


@pytest.mark.parametrize(("model", "num_cached_layers"), [slow("deepseek", 1.5), ("v41", 3.2)])
def test_decodes_may_use_the_staging_buffers_during_a_pause(request, model, num_cached_layers):
    folder = request.getfixturevalue(model)
    core = start_engine(folder, enforce_eager=True, **expert_cache_options(folder, num_cached_layers), **SLICED)
    slices = record_slices(core)
    generations = run_prompt_beside_stream(core)

    assert len(slices) > 3
    allocation = core.runner.expert_cache.allocation
    assert allocation.num_staging_buffers == (2 if num_cached_layers > 3 else 1)
    # A decode would spoil any experts that were fetched across a pause, and those would be copied again.
    assert core.runner.expert_cache.counters[_BULK_COPY_COUNTER] == allocation.num_experts - sum(
        allocation.num_resident
    )
    expected = run_prompt_beside_stream(start_engine(folder, **SLICED))
    for generation, expected_generation in zip(generations, expected, strict=True):
        torch.testing.assert_close(generation.logprobs, expected_generation.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "option"),
    [
        slow("v41", "prefill_context_parallel_size"),
        slow("v41", "tensor_parallel_size"),
        slow("deepseek", "prefill_context_parallel_size"),
        slow("deepseek", "tensor_parallel_size"),
        ("llama", "tensor_parallel_size"),
    ],
)
def test_ranks_pause_at_the_same_layers(request, model, option):
    folder = request.getfixturevalue(model)
    core = start_engine(folder, device=SHARED_DEVICE, max_num_batched_tokens=160, **SLICED | {option: 2})
    slices = record_slices(core)
    stream, generation = run_prompt_beside_stream(core)
    core.close()

    assert slices.count(range(1)) == 2
    assert_matches_baseline(folder, STREAM_PROMPT, stream)
    assert_matches_baseline(folder, PROMPT, generation)
