import re

import pytest
import torch

from rorqual.errors import ConfigError
from rorqual.runner import memory
from rorqual.sizes import format_bytes
from tests.support.checkpoints import speculative_options
from tests.support.driving import DEVICE, EngineDriver, generate, random_prompt, start_engine


def test_a_small_cache_shortens_the_default_context_but_not_a_chosen_one(family):
    layout = start_engine(family).resolved_config.layout
    size = layout.num_pages_for(500) * layout.page_bytes
    with pytest.raises(ConfigError, match=r"too little memory.*max_model_len=\d+ would fit") as refusal:
        start_engine(family, kv_cache_memory_bytes=size, max_model_len=2048)
    fits = int(re.search(r"max_model_len=(\d+)", str(refusal.value))[1])
    core = start_engine(family, kv_cache_memory_bytes=size, max_model_len=None)
    assert core.limits.max_model_len == fits
    assert len(generate(core, [random_prompt(fits - 3)], 3)[0].tokens) == 3


def test_weights_that_cannot_fit_are_refused_before_loading(tmp_path, released):
    (tmp_path / "config.json").write_bytes((released / "v4-pro" / "config.json").read_bytes())
    with pytest.raises(ConfigError, match=r"too little memory on cpu: the engine needs 79\d\.\d\d GiB for weights"):
        start_engine(tmp_path, load_format="dummy", device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 96}, "multiple of 128"),
        (
            {"prefix_match_unit": 48},
            "does not fit block_size=256 and swa_block_size=64; these would: 2, 4, 8, 16, 32, 64",
        ),
        ({"max_model_len": 20_000}, "max_position_embeddings of 16384"),
        ({"dtype": "float16"}, "use bfloat16 or float32"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_options_that_do_not_suit_the_model(deepseek, options, message):
    with pytest.raises(ConfigError, match=message):
        start_engine(deepseek, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["llama", "deepseek", "quantized", "quantized_v41"])
def test_pages_beyond_4_gib(request, model):
    """Failure kind 10: the same bits as in a small pool, and no other page touched."""

    def serve(size):
        core = start_engine(request.getfixturevalue(model), kv_cache_memory_bytes=size)
        pages, prompt = core.runner.step.kv_cache.pages.fill_(255), random_prompt(300)
        runs = generate(core, [prompt], 6) + generate(core, [prompt + random_prompt(130, 1)], 6)
        used = len(pages) - core.scheduler.kv_cache_manager.pool._num_untouched_pages
        assert runs[1].num_cached_tokens and pages[:-used].min() == 255
        return torch.stack([run.logprobs for run in runs]), pages[-used:].clone(), pages[:-used].nbytes

    small, large = serve(64 << 20), serve(4300 << 20)
    assert large[2] > 2**32 and torch.equal(large[0], small[0]) and torch.equal(large[1], small[1])


@pytest.mark.parametrize("model", ["deepseek", "v41"])
def test_the_size_of_the_workspace_changes_no_bit(request, model):
    """Failure kind 11: slabs of scores may cut through tiles and chunks."""

    def serve(floats):
        core = start_engine(request.getfixturevalue(model), enforce_eager=True)
        core.runner.step.kv_cache.workspace = core.runner.step.kv_cache.workspace[:floats].fill_(torch.nan)
        runs = generate(core, [random_prompt(length, length) for length in (70, 230, 3)], 2, score_prompt=True)
        return torch.cat([run.logprobs for run in runs])

    whole = serve(None)
    for floats in 1_000, 17_000:
        # A CPU's matrix product rounds by its shape, but a changed pick moves logits by far more.
        torch.testing.assert_close(serve(floats), whole, atol=0 if DEVICE == "cuda" else 1e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [{}, speculative_options("dspark", 5)], ids=["plain", "dspark"])
def test_the_heaviest_steps_stay_within_the_plan_and_compile_nothing(tmp_path, released, monkeypatch, speculation):
    """Failure kind 11: default limits, and a prompt that fills the context while all other sequences decode."""
    import triton

    (tmp_path / "config.json").write_bytes((released / "v4-flash" / "config.json").read_bytes())
    overrides = {"num_hidden_layers": 2, "compress_ratios": [4, 128, 0], "num_hash_layers": 1}
    overrides |= {"dspark_block_size": 5, "dspark_markov_rank": 256, "dspark_target_layer_ids": [0, 1, 1]}
    options = {"max_model_len": None, "max_num_seqs": None, "max_num_batched_tokens": None, "max_logprobs": 20}
    budget = int(torch.cuda.mem_get_info()[1] * 0.45)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    options |= {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.45} | speculation
    driver, compiled = EngineDriver(start_engine(tmp_path, load_format="dummy", hf_overrides=overrides, **options)), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
    heavy = {"logprobs": 20, "temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1}
    runs = [driver.add(random_prompt(1 + seed % 37, seed), 170, **heavy) for seed in range(254)]
    runs += [driver.add(random_prompt(9000), 2, prompt_logprobs=20, **heavy)]
    idle, peaks = torch.cuda.memory_allocated(), {}
    for length in 4096, 65536, driver.core.limits.max_model_len - 2:
        runs.append(driver.add(random_prompt(length, length), 2, **heavy))
        while runs[-1].finish_reason is None:
            driver.step()
        peaks[length + 2] = format_bytes(torch.cuda.max_memory_allocated() - idle)
    driver.finish()
    assert max(peaks) == 1 << 20
    for length in (*range(1, 70), 100, 129, 255, 300, 513, 1000, 2049, 5000):
        runs += generate(driver.core, [random_prompt(length, length)], 2, **heavy)
    peak = torch.cuda.max_memory_reserved() - before
    print(f"peak {format_bytes(peak)} of {format_bytes(budget)}; scratch of a step, by context: {peaks}")
    assert all(run.finish_reason == "length" for run in runs) and not compiled
    assert peak <= budget - memory._DRIVER_BYTES
    driver.core.close()
    assert torch.cuda.memory_reserved() - before < 256 << 20  # cuBLAS keeps a workspace for each stream
