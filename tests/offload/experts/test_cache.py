"""Checks whole engines with an expert cache against the same engines with every expert resident."""

from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.errors import CheckpointError, ConfigError
from rorqual.models.layers.attention import LatentAttention
from rorqual.offload.experts.cache import CachedLayer
from rorqual.runner.memory import AvailableMemory
from tests.support.checkpoints import (
    DEEPSEEK,
    DSPARK_V41,
    MTP,
    QUANTIZED,
    V41,
    speculative_options,
    write_checkpoint,
    write_deepseek,
)
from tests.support.driving import (
    SHARED_DEVICE,
    EngineDriver,
    generate,
    random_prompt,
    start_engine,
    start_engine_with_graphs,
)
from tests.support.experts import expert_cache_options

# With this many experts, a decode leaves most of them idle.
MANY_EXPERTS = {"n_routed_experts": 16}
FIVE_LAYERS = {"num_hidden_layers": 5, "compress_ratios": [0, 4, 128, 0, 0, 0], "num_hash_layers": 2}


class CachedModel(NamedTuple):
    config: dict
    speculation: dict
    cache_sizes: tuple  # In units of one layer's experts. A size of 1 holds only a staging buffer.


MODELS = {
    "v4-fp4-mtp": CachedModel(DEEPSEEK | QUANTIZED | MANY_EXPERTS | MTP, speculative_options("mtp", 2), (1, 3.2)),
    "v4-fp8": CachedModel(
        DEEPSEEK | QUANTIZED | MANY_EXPERTS | {"expert_dtype": "fp8", "num_hidden_layers": 2}, {}, (1.5,)
    ),
    "v4-float": CachedModel(DEEPSEEK | MANY_EXPERTS | FIVE_LAYERS, {}, (1, 3)),
    "v4.1-dspark": CachedModel(V41 | MANY_EXPERTS | DSPARK_V41, speculative_options("dspark", 3), (1, 3.5)),
}


def run_workload(core):
    """Runs one long prompt, and then short prompts that give small mixed steps and decodes.

    The long prompt's chunks prefetch whole layers, and V4.1 skips its last layers for the early ones.
    """
    driver = EngineDriver(core)
    generations = [driver.add(random_prompt(330), max_tokens=4)]
    driver.finish()
    for length in (1, 9, 30):
        generations.append(driver.add(random_prompt(length, seed=length), max_tokens=7, temperature=1.0, seed=length))
    driver.finish()
    return generations


def assert_same_bits(generations, expected_generations):
    for generation, expected in zip(generations, expected_generations, strict=True):
        assert generation.tokens == expected.tokens
        assert torch.equal(generation.logprobs, expected.logprobs)


def list_cached_layers(core):
    return [layer.ffn.cached_layer for layer in core.runner.step.model.layers]


def run_in_every_mode(folder, options):
    """Runs eager, piecewise and full steps, and returns the generations and the expert cache's statistics."""
    core = start_engine_with_graphs(folder, **options)
    graphs = core.runner.graphs
    core.runner.graphs = None
    generations = generate(core, [random_prompt(330, seed=1)], max_tokens=2)
    core.runner.graphs = graphs
    generations += run_workload(core)
    assert set(core.runner.num_steps_by_mode) == {"eager", "piecewise", "full"}
    return generations, core.stats().experts


@pytest.mark.parametrize(
    "model_name", [pytest.param("v4-fp4-mtp", marks=pytest.mark.slow), "v4-fp8", "v4-float", "v4.1-dspark"]
)
def test_an_expert_cache_changes_no_bit(tmp_path, model_name):
    model = MODELS[model_name]
    folder = write_checkpoint(tmp_path, model.config)
    is_quantized = "quantization_config" in model.config
    dtype_bytes = 2 if is_quantized else 4
    options = model.speculation | {
        "dtype": "bfloat16" if is_quantized else "float32",
        "max_num_batched_tokens": 160,
        "max_num_seqs": 3,
        "max_cudagraph_capture_size": 2,
        "cudagraph_capture_sizes": (48,),
    }
    expected_generations, stats = run_in_every_mode(folder, options)
    assert stats is None

    for cache_size in model.cache_sizes:
        cache_options = expert_cache_options(folder, cache_size, dtype_bytes, **options)
        generations, stats = run_in_every_mode(folder, cache_options)
        assert_same_bits(generations, expected_generations)
        assert stats.misses
        assert stats.fetched_bytes
        assert stats.cached < stats.total
        has_resident_experts = cache_size > 1
        assert (stats.cached > 0) == has_resident_experts
        assert (stats.hits > 0) == has_resident_experts


@pytest.mark.slow
def test_each_rank_caches_its_own_experts(tmp_path):
    folder = write_deepseek(tmp_path, **MANY_EXPERTS)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "device": SHARED_DEVICE}
    core = start_engine(folder, **options)
    expected_generations = run_workload(core)
    core.close()

    core = start_engine(folder, **expert_cache_options(folder, 1.6, **options))
    generations = run_workload(core)
    stats = core.stats().experts
    core.close()

    assert_same_bits(generations, expected_generations)
    # Rank 0 has half of the 16 experts in each of the 3 layers.
    assert stats.total == 3 * 8
    assert stats.hits
    assert stats.misses


def test_experts_that_are_known_in_advance_are_fetched_a_layer_ahead(tmp_path, monkeypatch):
    folder = write_deepseek(tmp_path, **(MANY_EXPERTS | FIVE_LAYERS | {"num_hash_layers": 4}))
    core = start_engine(folder, enforce_eager=True, **expert_cache_options(folder, 3))
    cached_layers = list_cached_layers(core)
    events = []

    def record_calls(owner, method_name, describe_call):
        method = getattr(owner, method_name)

        def recorded_method(self, *args):
            events.append(describe_call(self))
            return method(self, *args)

        monkeypatch.setattr(owner, method_name, recorded_method)

    record_calls(CachedLayer, "_on_transfer_stream", lambda layer: f"fetch {cached_layers.index(layer)}")
    record_calls(CachedLayer, "_wait_for_transfer", lambda layer: f"wait {cached_layers.index(layer)}")
    record_calls(LatentAttention, "__call__", lambda _: "attention")

    # In a small step, only the last layer is not hash-routed, and so must wait for its router before it can fetch.
    generate(core, [random_prompt(5)])
    assert events == [
        "fetch 0",
        *("attention", "fetch 1", "wait 0"),
        *("attention", "fetch 2", "wait 1"),
        *("attention", "fetch 3", "wait 2"),
        *("attention", "wait 3"),
        *("attention", "fetch 4", "wait 4"),
    ]

    # A large step needs all experts, so every layer is fetched ahead.
    events.clear()
    fetched_bytes_before = core.stats().experts.fetched_bytes
    generate(core, [random_prompt(200, seed=1)])
    assert events == [
        "fetch 0",
        *("attention", "fetch 1", "wait 0"),
        *("attention", "fetch 2", "wait 1"),
        *("attention", "fetch 3", "wait 2"),
        *("attention", "fetch 4", "wait 3"),
        *("attention", "wait 4"),
    ]
    host_bytes = core.runner.expert_cache.allocation.host_bytes
    assert core.stats().experts.fetched_bytes - fetched_bytes_before == host_bytes
    assert sum(layer.host_buffer.nbytes for layer in cached_layers) == host_bytes


def test_a_large_decode_fetches_only_its_misses(deepseek, monkeypatch):
    # With this threshold, every step counts as large.
    monkeypatch.setattr("rorqual.offload.experts.cache._PREFETCH_ALL_THRESHOLD", 0)
    core = start_engine(deepseek, enforce_eager=True, **expert_cache_options(deepseek, 1))
    generate(core, [random_prompt(3)], max_tokens=4)

    cache = core.runner.expert_cache
    _, _, num_moved, num_bulk_copied = cache.counters.tolist()
    assert num_moved
    # Only the prefill copied every expert.
    assert num_bulk_copied == cache.allocation.num_experts


def test_a_step_that_skips_its_last_layers_leaves_no_transfer_in_flight(v41):
    core = start_engine(v41, enforce_eager=True, max_num_batched_tokens=100, **expert_cache_options(v41, 3))
    driver = EngineDriver(core)
    driver.add(random_prompt(900))
    driver.step()

    cached_layers = list_cached_layers(core)
    assert not cached_layers[-1].residency.usage.any()
    assert not any(layer._prefetch_kind for layer in cached_layers)


def test_a_host_that_is_too_small_is_refused_before_loading(deepseek, monkeypatch):
    # The host has exactly its reserve, so what is missing is all that the experts need.
    memory = AvailableMemory(free_bytes=1 << 36, total_bytes=1 << 36, free_host_bytes=4 << 30)
    monkeypatch.setattr(AvailableMemory, "measure", lambda *_: memory)
    with pytest.raises(ConfigError, match=r"too little host memory.* needs (\S+ KiB) .* so \1 is missing"):
        start_engine(deepseek, **expert_cache_options(deepseek, 1))


def test_a_cache_smaller_than_one_layer_is_refused(deepseek):
    min_bytes = expert_cache_options(deepseek, 1)["expert_cache_bytes"]
    with pytest.raises(ConfigError, match=f"too small: it must hold one layer's experts, which take {min_bytes} bytes"):
        start_engine(deepseek, expert_cache_bytes=min_bytes - 1)


def test_no_cache_is_made_if_all_experts_fit_in_it(deepseek):
    core = start_engine(deepseek, enforce_eager=True, **expert_cache_options(deepseek, 3))
    assert core.stats().experts is None


def test_a_model_without_experts_refuses_an_expert_cache(llama):
    with pytest.raises(ConfigError, match="for models with routed experts"):
        start_engine(llama, expert_cache_bytes="1G")


def test_the_scales_of_offloaded_experts_are_checked_too(tmp_path):
    weights_file = write_deepseek(tmp_path, **QUANTIZED, num_hidden_layers=2) / "model.safetensors"
    options = expert_cache_options(tmp_path, 1, 2, enforce_eager=True, max_num_batched_tokens=8)
    tensors = load_file(weights_file)
    scale_exponents = tensors["layers.0.ffn.experts.5.w2.scale"].view(torch.uint8)

    # A scale far below the others in its row must be noticed, in its own layer only.
    scale_exponents[7, 1] -= 20
    save_file(tensors, weights_file)
    layers = start_engine(tmp_path, **options).runner.step.model.layers
    assert [layer.ffn.w2.has_wide_scales for layer in layers] == [True, False]

    scale_exponents[7, 1] = 200
    save_file(tensors, weights_file)
    with pytest.raises(CheckpointError, match="scale above"):
        start_engine(tmp_path, **options)


@pytest.mark.gpu
def test_an_expert_cache_changes_no_bit_at_the_released_sizes(released, monkeypatch):
    """This covers Hopper's MoE kernel and slots beyond 4 GiB. No launch may wait for the GPU or compile a kernel."""
    import triton

    folder = released / "v4-flash"
    hf_overrides = {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 0, 0, 0],
        "num_hash_layers": 2,
        "dspark_block_size": 5,
        "dspark_markov_rank": 256,
        "dspark_target_layer_ids": [0, 1, 2],
    }
    options = speculative_options("dspark", 3) | {
        "load_format": "dummy",
        "hf_overrides": hf_overrides,
        "max_num_batched_tokens": 4096,
        "max_num_seqs": 4,
        "max_model_len": 8192,
        "kv_cache_memory_bytes": "1G",
    }

    def generate_outputs(options):
        core = start_engine(folder, **options)
        original_launch = core.runner.launch
        compiled_kernels = []

        def launch_without_synchronizing(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return original_launch(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        with monkeypatch.context() as patch:
            patch.setattr(
                triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled_kernels.append(event["repr"])
            )
            patch.setattr(core.runner, "launch", launch_without_synchronizing)
            generations = []
            for length in (4200, 1000, 600):
                generations += generate(core, [random_prompt(length, seed=length)], max_tokens=3)
            generations += run_workload(core)
        assert not compiled_kernels
        core.close()
        return [
            (generation.tokens, [entry.top_logprobs for entry in generation.logprob_entries])
            for generation in generations
        ]

    expected = generate_outputs(options)
    for cache_size in (1, 3.4):
        assert generate_outputs(expert_cache_options(folder, cache_size, 2, **options)) == expected
