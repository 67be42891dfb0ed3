"""Whole engines with an expert cache, against the same with every expert resident."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.errors import CheckpointError, ConfigError
from rorqual.runner.memory import AvailableMemory
from tests.support import checkpoints as c
from tests.support.driving import DEVICE, EngineDriver, generate, random_prompt, start_engine, start_engine_with_graphs
from tests.support.experts import expert_cache_options

MANY = {"n_routed_experts": 16}  # so that a decode leaves most of them idle
FIVE_LAYERS = {"num_hidden_layers": 5, "compress_ratios": [0, 4, 128, 0, 0, 0], "num_hash_layers": 2}
MODELS = {
    "v4-fp4-mtp": (c.DEEPSEEK | c.QUANTIZED | MANY | c.MTP, c.speculative_options("mtp", 2), (1, 3.2)),
    "v4-fp8": (c.DEEPSEEK | c.QUANTIZED | MANY | {"expert_dtype": "fp8", "num_hidden_layers": 2}, {}, (1.5,)),
    "v4-float": (c.DEEPSEEK | MANY | FIVE_LAYERS, {}, (1, 3)),
    "v4.1-dspark": (c.V41 | MANY | c.DSPARK_V41, c.speculative_options("dspark", 3), (1, 3.5)),
}


def traffic(core):
    """A prompt whose chunks fetch whole layers, and V4.1 ends early; small mixed steps; decodes, or verifies."""
    driver = EngineDriver(core)
    runs = [driver.add(random_prompt(330), 4)]
    driver.finish()
    runs += [driver.add(random_prompt(size, size), 7, temperature=1.0, seed=size) for size in (1, 9, 30)]
    driver.finish()
    return runs


def assert_same_bits(runs, expected):
    for run, plain in zip(runs, expected, strict=True):
        assert run.tokens == plain.tokens and torch.equal(run.logprobs, plain.logprobs)


@pytest.mark.parametrize("model", MODELS)
def test_outputs_keep_their_bits(tmp_path, model):
    config, options, sizes = MODELS[model]
    folder, float_bytes = c.write_checkpoint(tmp_path, config), 2 if "quantization_config" in config else 4
    options = options | {"max_num_batched_tokens": 160, "max_num_seqs": 3, "max_cudagraph_capture_size": 2}
    options |= {"cudagraph_capture_sizes": (48,), "dtype": "bfloat16" if float_bytes == 2 else "float32"}

    def serve(**options):
        core = start_engine_with_graphs(folder, **options)
        graphs, core.runner.graphs = core.runner.graphs, None
        runs = generate(core, [random_prompt(330, 1)], 2)
        core.runner.graphs = graphs
        runs += traffic(core)
        assert set(core.runner.num_steps_by_mode) == {"eager", "piecewise", "full"}
        return runs, core.stats().experts

    expected, none = serve(**options)
    assert none is None
    for layers in sizes:
        runs, experts = serve(**expert_cache_options(folder, layers, float_bytes, **options))
        assert_same_bits(runs, expected)
        assert experts.misses and experts.fetched_bytes and experts.cached < experts.total
        assert (experts.hits > 0) == (experts.cached > 0) == (layers > 1)


@pytest.mark.slow
def test_each_rank_caches_its_own_experts(tmp_path):
    folder = c.write_deepseek(tmp_path, **MANY)
    options = {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "device": f"{DEVICE}:0".replace("cpu:0", "cpu"),
    }
    results = []
    for chosen in options, expert_cache_options(folder, 1.6, **options):
        core = start_engine(folder, **chosen)
        results.append((traffic(core), core.stats().experts))
        core.close()
    assert_same_bits(results[1][0], results[0][0])
    assert results[1][1].total == 3 * 8 and results[1][1].hits and results[1][1].misses


def test_what_is_known_is_fetched_a_layer_ahead(tmp_path, monkeypatch):
    from rorqual.models.layers.attention import LatentAttention
    from rorqual.offload.experts.cache import CachedLayer

    folder = c.write_deepseek(tmp_path, **MANY | FIVE_LAYERS | {"num_hash_layers": 4})
    core, events = start_engine(folder, enforce_eager=True, **expert_cache_options(folder, 3)), []
    model, transfer, attend = core.runner.step.model, CachedLayer._on_transfer_stream, LatentAttention.__call__
    wait = CachedLayer._wait_for_transfer
    cached = [layer.ffn.cached_layer for layer in model.layers]
    monkeypatch.setattr(
        CachedLayer, "_on_transfer_stream", lambda self: events.append(str(cached.index(self))) or transfer(self)
    )
    monkeypatch.setattr(LatentAttention, "__call__", lambda *arguments: events.append("a") or attend(*arguments))
    monkeypatch.setattr(CachedLayer, "_wait_for_transfer", lambda self: events.append("w") or wait(self))
    generate(core, [random_prompt(5)])
    assert "".join(events) == "0a1wa2wa3wawa4w"  # only the last layer's fetch must follow its router
    events.clear()
    before = core.stats().experts
    generate(core, [random_prompt(200, 1)])
    assert "".join(events) == "0a1wa2wa3wa4waw"
    shares = cached[0].cache.allocation
    assert core.stats().experts.fetched_bytes - before.fetched_bytes == shares.host_bytes
    assert sum(layer.host_buffer.nbytes for layer in cached) == shares.host_bytes


def test_a_wide_decode_fetches_only_its_misses(deepseek, monkeypatch):
    monkeypatch.setattr("rorqual.offload.experts.cache._PREFETCH_ALL_THRESHOLD", 0)
    core = start_engine(deepseek, enforce_eager=True, **expert_cache_options(deepseek, 1))
    driver, cache = EngineDriver(core), core.runner.step.model.cached_layers[0].cache
    driver.add(random_prompt(3), 4)
    driver.finish()
    _, _, singly, in_blocks = cache.counters.tolist()
    assert singly and in_blocks == cache.allocation.num_experts  # the prompt's alone


def test_a_step_that_ends_early_leaves_no_transfer_behind(v41):
    core = start_engine(v41, enforce_eager=True, max_num_batched_tokens=100, **expert_cache_options(v41, 3))
    driver, cached = EngineDriver(core), [layer.ffn.cached_layer for layer in core.runner.step.model.layers]
    driver.add(random_prompt(900))
    driver.step()
    assert not cached[-1].residency.usage.any() and not any(layer._prefetch_kind for layer in cached)


def test_a_host_that_is_too_small_is_refused_before_loading(deepseek, monkeypatch):
    monkeypatch.setattr(AvailableMemory, "measure", lambda *_: AvailableMemory(1 << 36, 1 << 36, 4 << 30))
    with pytest.raises(ConfigError, match=r"too little host memory.* needs (\S+ KiB) .* so \1 is missing"):
        start_engine(deepseek, **expert_cache_options(deepseek, 1))


def test_sizes_at_the_ends(deepseek, llama):
    least = expert_cache_options(deepseek, 1)["expert_cache_bytes"]
    with pytest.raises(ConfigError, match=f"too small: it must hold one layer's experts, which take {least} bytes"):
        start_engine(deepseek, expert_cache_bytes=least - 1)
    assert start_engine(deepseek, enforce_eager=True, **expert_cache_options(deepseek, 3)).stats().experts is None
    with pytest.raises(ConfigError, match="for models with routed experts"):
        start_engine(llama, expert_cache_bytes="1G")


def test_experts_on_the_host_are_checked_like_the_others(tmp_path):
    file = c.write_deepseek(tmp_path, **c.QUANTIZED, num_hidden_layers=2) / "model.safetensors"
    tensors, options = (
        load_file(file),
        expert_cache_options(tmp_path, 1, 2, enforce_eager=True, max_num_batched_tokens=8),
    )
    scales = tensors["layers.0.ffn.experts.5.w2.scale"].view(torch.uint8)
    scales[7, 1] -= 20
    save_file(tensors, file)
    assert [layer.ffn.w2.has_wide_scales for layer in start_engine(tmp_path, **options).runner.step.model.layers] == [
        True,
        False,
    ]
    scales[7, 1] = 200
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match="scale above"):
        start_engine(tmp_path, **options)


@pytest.mark.gpu
def test_real_widths_keep_their_bits(tmp_path, released, monkeypatch):
    """Hopper's own expert kernel too, slots beyond 4 GiB, and no wait for the GPU while a step is launched."""
    import triton

    (tmp_path / "config.json").write_bytes((released / "v4-flash" / "config.json").read_bytes())
    overrides = {"num_hidden_layers": 3, "compress_ratios": [0, 0, 0, 0], "num_hash_layers": 2, "dspark_block_size": 5}
    overrides |= {"dspark_markov_rank": 256, "dspark_target_layer_ids": [0, 1, 2]}
    options = {"load_format": "dummy", "hf_overrides": overrides, "max_num_batched_tokens": 4096, "max_num_seqs": 4}
    options |= {"max_model_len": 8192, "kv_cache_memory_bytes": "1G"} | c.speculative_options("dspark", 3)

    def serve(**options):
        core, compiled = start_engine(tmp_path, **options), []
        launch = core.runner.launch

        def launch_without_waiting(plan):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(plan)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
            patch.setattr(core.runner, "launch", launch_without_waiting)
            runs = [run for size in (4200, 1000, 600) for run in generate(core, [random_prompt(size, size)], 3)]
            runs += traffic(core)
        assert not compiled
        core.close()
        return [(run.tokens, [entry.top_logprobs for entry in run.logprob_entries]) for run in runs]

    expected = serve(**options)
    for layers in 1, 3.4:
        assert serve(**expert_cache_options(tmp_path, layers, 2, **options)) == expected
