"""Every kernel against its twin, on the tensors that real steps give it."""

from uuid import uuid4

import pytest
import torch

from rorqual.device.target import Target, current_target, use_target
from tests.support.checkpoints import (
    DEEPSEEK,
    DSPARK,
    LLAMA,
    MTP,
    QUANTIZED,
    QUANTIZED_V41,
    THREE_LAYERS,
    V41,
    speculative_options,
    write_config,
)
from tests.support.driving import DEVICE, EngineDriver, generate, random_prompt, start_engine, start_engine_with_graphs
from tests.support.experts import expert_cache_options
from tests.support.kernels import HOPPER_KERNELS, PORTABLE_KERNELS
from tests.support.shadow import KernelChecker

LLAMA_OPERATIONS = {"rms_norm", "rope_and_cache", "paged_attention", "swiglu", "sample", "accept_tokens"}
DEEPSEEK_OPERATIONS = {
    *("rms_norm", "encode_window_records", "compress", "write_ring", "prepare_indexer_queries", "score_paged", "topk"),
    *("sparse_attention", "grouped_linear", "hc_collapse", "hc_gates", "hc_post", "route", "group_by_expert"),
    *("moe_matmul", "swiglu", "moe_combine", "sample", "copy_pages", "gather_keys", "score_gathered"),
}
QUANTIZED_OPERATIONS = DEEPSEEK_OPERATIONS | {"fp8_linear", "quantize_activations", "linear_fp32_out"}
V41_OPERATIONS = {"engram_gate", "score_blocks"}
TWO_LAYERS = {"num_hidden_layers": 2, "compress_ratios": [4, 128]}
CASES = {
    "llama-float32": (LLAMA, "float32", LLAMA_OPERATIONS),
    "llama-bfloat16-odd-heads": (
        LLAMA | {"num_attention_heads": 6, "head_dim": 24},
        "bfloat16",
        LLAMA_OPERATIONS,
    ),
    "mistral-float16": (
        LLAMA | {"architectures": ["MistralForCausalLM"], "sliding_window": 20},
        "float16",
        LLAMA_OPERATIONS,
    ),
    "deepseek-float32": (DEEPSEEK, "float32", DEEPSEEK_OPERATIONS),
    "deepseek-fp4": (DEEPSEEK | QUANTIZED | TWO_LAYERS, "bfloat16", QUANTIZED_OPERATIONS),
    "v4.1-float32": (V41 | THREE_LAYERS, "float32", DEEPSEEK_OPERATIONS | V41_OPERATIONS),
    "v4.1-fp4": (QUANTIZED_V41 | THREE_LAYERS, "bfloat16", QUANTIZED_OPERATIONS | V41_OPERATIONS | {"round_to_fp8"}),
    "deepseek-fp8-experts": (
        DEEPSEEK | QUANTIZED | {"expert_dtype": "fp8", "num_hidden_layers": 1},
        "bfloat16",
        {"moe_matmul", "sparse_attention"},
    ),
}
CACHED = {"deepseek-fp4"}


def mixed_traffic(core, monkeypatch, long, short):
    """Most of a long prompt runs unchecked. Then its end, a short prompt, a hit inside a page, and decodes."""
    driver = EngineDriver(core)
    core.runner.step.kv_cache.pages.fill_(255)  # NaN in every float format
    core.runner.step.kv_cache.workspace.fill_(torch.nan)
    prompt = random_prompt(long)
    driver.add(prompt, logprobs=None)
    driver.finish()
    shadow = KernelChecker(monkeypatch)
    driver.add(prompt + random_prompt(short, 1), 3, logprobs=None)
    driver.add(random_prompt(short, 2), 4, logprobs=None, temperature=0.8, top_p=0.9, frequency_penalty=0.5)
    driver.finish()
    return shadow


@pytest.mark.parametrize("case", CASES)
def test_small_models(kernels, monkeypatch, tmp_path, case):
    config, dtype, operations = CASES[case]
    options = {"load_format": "dummy", "enforce_eager": True, "prefix_match_unit": 4, "max_num_seqs": 2}
    if case in CACHED:
        options = expert_cache_options(write_config(tmp_path, config), 1.5, 2, **options)
        operations = operations | {"plan_expert_moves", "move_experts"}
    core = start_engine(write_config(tmp_path, config), dtype=dtype, indexer_prefill="gathered", **options)
    shadow = mixed_traffic(core, monkeypatch, 254, 150 if DEVICE == "cuda" else 5)
    assert set(shadow.calls) >= operations


ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [4, 0], "dspark_target_layer_ids": [0]}
DRAFTING = {
    "ngram": (LLAMA, "ngram_propose"),
    "mtp": (DEEPSEEK | MTP | ONE_LAYER, "sample_drafts"),
    "dspark": (DEEPSEEK | DSPARK | ONE_LAYER, "sample_drafts"),
}


@pytest.mark.parametrize("method", DRAFTING)
def test_drafters_in_padded_steps(kernels, monkeypatch, tmp_path, method):
    """The last steps reach the requests' limits, so some drafts are padding."""
    config, operation = DRAFTING[method]
    options = {"load_format": "dummy", "prefix_match_unit": 4, "max_num_seqs": 2, "enforce_eager": DEVICE == "cuda"}
    core = start_engine_with_graphs(
        write_config(tmp_path, config), dtype="float32", **speculative_options(method, 2), **options
    )
    assert operation in mixed_traffic(core, monkeypatch, 62, 4).calls


def assert_real_widths(core, monkeypatch, short, operations):
    """Every kernel matches its twin, and the same traffic gives the same bits again."""
    from rorqual.ops.common import launch

    def serve():
        runs = generate(core, [random_prompt(length, 5) for length in (3, 2500)], 4, cache_salt=uuid4().hex)
        return [(run.tokens, [entry.top_logprobs for entry in run.logprob_entries]) for run in runs]

    assert serve() == serve()
    launched, run = set(), launch.triton.JITFunction.run
    monkeypatch.setattr(
        launch.triton.JITFunction, "run", lambda kernel, *a, **k: launched.add(kernel.__name__) or run(kernel, *a, **k)
    )
    assert set(mixed_traffic(core, monkeypatch, 20_000 - 43, short).calls) >= operations
    expected = (
        HOPPER_KERNELS
        if short > 1024
        else HOPPER_KERNELS - {"_fill_key_table_sm90_kernel", "_moe_matmul_sm90_kernel", "_list_tiles_kernel"}
    )
    assert (
        launched >= expected
        if current_target().is_hopper
        else launched >= PORTABLE_KERNELS and not launched & HOPPER_KERNELS
    )
    core.close()


@pytest.fixture
def portable(request):
    """Runs the kernels and tiles of other GPUs on this one."""
    with use_target(Target((8, 9)) if request.param else current_target()):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "short", "portable"),
    [
        ("v4-flash", 1100, False),
        ("v4-flash", 20, False),
        ("v4-pro", 1100, False),
        ("v4-flash", 1100, True),
    ],
    indirect=["portable"],
)
def test_real_widths(kernels, monkeypatch, tmp_path, released, config, short, portable):
    """Also failure kind 10: the pool passes 4 GiB and hands out its last pages first, and Pro's experts pass 8 GiB."""
    (tmp_path / "config.json").write_bytes((released / config / "config.json").read_bytes())
    overrides = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1}
    if "pro" in config:
        overrides |= {"num_hidden_layers": 1, "num_hash_layers": 0}
    options = {"max_model_len": 32768, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 4400 << 20}
    options |= {"indexer_prefill": "gathered"}
    core = start_engine(
        tmp_path, load_format="dummy", hf_overrides=overrides, enforce_eager=True, max_num_seqs=2, **options
    )
    assert_real_widths(core, monkeypatch, short, QUANTIZED_OPERATIONS)


@pytest.mark.gpu
@pytest.mark.parametrize(("short", "portable"), [(1100, False), (20, False), (300, True)], indirect=["portable"])
def test_real_widths_of_v41(kernels, monkeypatch, released, short, portable):
    """Past the 16,384 tokens at which the candidate pool starts to leave entries out."""
    options = {"max_model_len": 32768, "max_num_batched_tokens": 2048, "max_num_seqs": 2, "enforce_eager": True}
    overrides = THREE_LAYERS | {"n_routed_experts": 48}
    overrides |= {"num_nextn_predict_layers": 1, "dspark_n_routed_experts": 16, "dspark_target_layer_ids": [0, 1, 2]}
    options |= {"kv_cache_memory_bytes": "4400M", "indexer_prefill": "gathered"} | (
        speculative_options("dspark", 3) if short == 20 else {}
    )
    core = start_engine(released / "v4.1-flash", load_format="dummy", hf_overrides=overrides, **options)
    assert_real_widths(core, monkeypatch, short, QUANTIZED_OPERATIONS | V41_OPERATIONS | {"round_to_fp8"})


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "strategy"), [("v4-flash", "interleave"), ("v4.1-flash", "zigzag")])
def test_real_widths_on_a_context_rank(kernels, monkeypatch, released, model, strategy):
    """A rank has over 512 tokens, so attention goes through its table of keys. The other rank runs unchecked."""
    layers = THREE_LAYERS if "4.1" in model else {"num_hidden_layers": 2, "compress_ratios": [4, 128]}
    options = {"max_model_len": 32768, "max_num_batched_tokens": 2048, "max_num_seqs": 2, "device": "cuda:0"}
    options |= {"prefill_context_parallel_size": 2, "cp_strategy": strategy, "kv_cache_memory_bytes": "200M"}
    options |= {"hf_overrides": layers | {"n_routed_experts": 24}, "enable_expert_parallel": True}
    core = start_engine(released / model, load_format="dummy", **options)
    assert_real_widths(core, monkeypatch, 1100, {"sparse_attention", "topk"})
