"""Checks DeepSeek V4.1 against outputs of DeepSeek's reference code. `tests/data/README.md` describes the data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.torch import load_file

from rorqual.models.deepseek_v41 import attention
from rorqual.models.deepseek_v41.engram import EngramPass
from rorqual.models.layers import moe
from rorqual.ops.common import formats
from rorqual.ops.kv_records import decode_records, read_records
from tests.support.driving import GEOMETRIES, SLOW_GEOMETRIES, generate, poison_cache, start_engine
from tests.support.recording import (
    TOKEN_BUDGETS,
    ActivationRecorder,
    collect_v41_selections,
    collect_v41_sublayer_inputs,
    run_teacher_forced,
)

# These describe the golden model and its one sequence.
SEQ_LEN = 303
VOCAB_SIZE = 512
NUM_LAYERS = 12
FIRST_DECODER_LAYER = 6
SLIDING_WINDOW = 32
ROPE_DIM = 32
MAX_NGRAM_SIZE = 4
RATIO_BY_KV_SOURCE = {2: 2, 4: 2, 6: 1}
INDEX_SOURCES = (2, 4, 6, 8, 10)
CANDIDATE_SOURCE = 6
ENGRAM_LAYERS = (1, 4)
DSPARK_TARGET_LAYERS = (9, 10, 11)
NUM_SUBLAYER_ROWS = 64  # The file has the quantized sublayers' outputs for this many positions at the end.

# A geometry is a pair of `block_size` and `swa_block_size`.
ALL_GEOMETRIES = [*GEOMETRIES, *SLOW_GEOMETRIES]


class Golden(NamedTuple):
    folder: Path
    expected: dict

    @property
    def token_ids(self):
        return self.expected["input_ids"].tolist()


@pytest.fixture(scope="module")
def tiny_float(golden_v41):
    return Golden(golden_v41 / "tiny-float", load_file(golden_v41 / "tiny-float" / "expected.safetensors"))


@pytest.fixture(scope="module")
def tiny_quant(golden_v41):
    return Golden(golden_v41 / "tiny-quant", load_file(golden_v41 / "tiny-quant" / "expected.safetensors"))


def build_cache_options(geometry):
    block_size, swa_block_size = geometry
    return {"block_size": block_size, "swa_block_size": swa_block_size}


def case(*args, is_slow=False):
    return pytest.param(*args, marks=pytest.mark.slow if is_slow else ())


def geometry_cases(*args, default):
    """Returns a test case of `args` and the cache options for each geometry. All but the `default` one are slow."""
    return [case(*args, build_cache_options(geometry), is_slow=geometry != default) for geometry in ALL_GEOMETRIES]


def format_id(value):
    """Shows cache options in a test's id as `BLOCK_SIZE/SWA_BLOCK_SIZE`, and leaves other values to pytest."""
    if not isinstance(value, dict):
        return None
    return "/".join(map(str, value.values())) or "default"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def compute_rms_error(actual, expected):
    return (actual - expected).square().mean().sqrt()


def start_recorded_engine(folder, mode, monkeypatch, replacements=None, **options):
    """Returns an eager engine, and a recorder that names its activations as the golden file does."""
    core = start_engine(folder, max_num_batched_tokens=TOKEN_BUDGETS[mode], enforce_eager=True, **options)
    poison_cache(core)
    layers = core.runner.step.model.layers
    recorder = ActivationRecorder(replacements)
    recorder.wrap_layers(layers)
    original_indexer_topk = attention.indexer_topk

    def recorded_indexer_topk(*args):
        topk_indices = recorder.record("topk", original_indexer_topk(*args))
        candidates_out = args[-1]
        if candidates_out is not None:
            recorder.record("candidate_blocks", candidates_out.block_indices)
        return topk_indices

    # Engram runs before its layer's attention, so its output is recorded under the layer before.
    monkeypatch.setattr(EngramPass, "add_to", recorder.wrap_output(EngramPass.add_to, "next_engram_out"))
    monkeypatch.setattr(attention, "indexer_topk", recorded_indexer_topk)
    recorder.patch_residual(monkeypatch, "stream", "pre_mix")
    monkeypatch.setattr(moe, "route", recorder.wrap_router(moe.route))
    return core, recorder


@pytest.mark.parametrize(
    ("mode", "cache_options"),
    [
        case("one pass", {}),
        case("chunks of 37", {}),
        case("chunks of 129", {}, is_slow=True),
        case("decode", {}, is_slow=True),
        *geometry_cases("mixed", default=(64, 32)),
    ],
    ids=format_id,
)
def test_float32_matches_every_recorded_activation(tiny_float, monkeypatch, mode, cache_options):
    folder, expected = tiny_float
    core, recorder = start_recorded_engine(folder, mode, monkeypatch, dtype="float32", **cache_options)
    logits = run_teacher_forced(core, tiny_float.token_ids, mode, recorder)
    print(f"max abs error {(logits - expected['logits']).abs().max():.1e}")
    assert_close(logits, expected["logits"])

    def probe(layer_idx, name):
        return recorder[f"layers.{layer_idx}.{name}"][expected["probe.positions"]]

    for layer_idx in range(NUM_LAYERS):
        for name in ("attn_in", "attn_out", "ffn_in", "ffn_out", "stream", "pre_mix"):
            assert_close(probe(layer_idx, name), expected[f"probe.{name}"][layer_idx])
        assert recorder[f"layers.{layer_idx}.expert_ids"].tolist() == expected["experts"][layer_idx].tolist()
    for layer_idx in ENGRAM_LAYERS:
        assert_close(probe(layer_idx - 1, "next_engram_out"), expected[f"probe.engram_out.{layer_idx}"])
    aux_hidden_states = [probe(layer_idx - 1, "stream").mean(dim=1) for layer_idx in DSPARK_TARGET_LAYERS]
    assert_close(torch.cat(aux_hidden_states, dim=1), expected["probe.main_hidden"])

    for layer_idx in INDEX_SOURCES:
        assert recorder[f"layers.{layer_idx}.topk"].tolist() == expected[f"topk.{layer_idx}"].tolist()
    # The model lists the candidate blocks and pads with -1, and the file has a mask over all blocks.
    candidate_blocks = [row[row >= 0].tolist() for row in recorder[f"layers.{CANDIDATE_SOURCE}.candidate_blocks"]]
    assert candidate_blocks == [mask.nonzero()[:, 0].tolist() for mask in expected["candidate_blocks"]]


def test_engram_hashes_to_the_expected_rows(tiny_float):
    folder, expected = tiny_float
    hasher = start_engine(folder, enforce_eager=True).runner.step.model.host_embedding.hasher
    padded_ids = np.array([-1] * (MAX_NGRAM_SIZE - 1) + tiny_float.token_ids)
    ngrams = sliding_window_view(padded_ids, MAX_NGRAM_SIZE)[:, ::-1]

    assert hasher.token_map[:-1].tolist() == expected["engram.token_map"].tolist()
    assert hasher.multipliers.tolist() == expected["engram.multipliers"].tolist()
    assert hasher.primes.tolist() == expected["engram.primes"].flatten(1).tolist()
    assert hasher(ngrams).tolist() == expected["engram.rows"].tolist()


@pytest.mark.parametrize(
    ("token_budget", "enable_prefix_caching"),
    [
        case(512, False),
        case(37, True),
        case(512, True, is_slow=True),
        case(100, False, is_slow=True),
        case(100, True, is_slow=True),
        case(37, False, is_slow=True),
    ],
)
def test_the_decoder_skips_every_unneeded_token_and_stays_exact(tiny_float, token_budget, enable_prefix_caching):
    folder, expected = tiny_float
    token_ids = tiny_float.token_ids
    prompt_len = 290
    core = start_engine(
        folder,
        dtype="float32",
        max_logprobs=VOCAB_SIZE,
        max_num_batched_tokens=token_budget,
        enable_prefix_caching=enable_prefix_caching,
        enforce_eager=True,
    )
    poison_cache(core)
    recorder = ActivationRecorder()
    recorder.wrap_layers(core.runner.step.model.layers)

    logits = run_teacher_forced(core, token_ids, recorder=recorder, prompt_len=prompt_len, allow_decoder_skip=True)
    assert_close(logits[prompt_len - 1 :], expected["logits"][prompt_len - 1 :])

    # A prefix hit may resume from before the prompt's end, so with prefix caching more than the last token is needed.
    num_needed = core.resolved_config.layout.max_rewind if enable_prefix_caching else 1
    expected_first_positions = [0] * FIRST_DECODER_LAYER
    for layer_idx in range(FIRST_DECODER_LAYER, NUM_LAYERS):
        lookback = (NUM_LAYERS - layer_idx) * (SLIDING_WINDOW - 1)
        expected_first_positions.append(prompt_len - num_needed - lookback)
    first_positions = [min(recorder.activations[f"layers.{layer_idx}.attn_in"]) for layer_idx in range(NUM_LAYERS)]
    assert first_positions == expected_first_positions

    if enable_prefix_caching:
        hit_len_by_prompt_len = {285: 256, 290: 288, 303: 288}
        for later_prompt_len, hit_len in hit_len_by_prompt_len.items():
            [generation] = generate(core, [token_ids[:later_prompt_len]], logprobs=VOCAB_SIZE)
            assert generation.num_cached_tokens == hit_len
            assert_close(generation.logprobs[0], expected["logits"][later_prompt_len - 1].log_softmax(dim=0))


def start_bounded_replay_engine(folder, cache_options):
    core = start_engine(folder, dtype="float32", swa_bounded_replay=True, max_num_batched_tokens=83, **cache_options)
    return poison_cache(core)


@pytest.mark.parametrize("cache_options", geometry_cases(default=(256, 128)), ids=format_id)
def test_bounded_replay_of_a_prompt_in_the_decoder(tiny_float, cache_options):
    folder, expected = tiny_float
    prompt_len = int(expected["replay.decoder.prompt_len"])
    core = start_bounded_replay_engine(folder, cache_options)
    token_ids = tiny_float.token_ids[: prompt_len + 15]
    logits = run_teacher_forced(core, token_ids, prompt_len=prompt_len, allow_decoder_skip=True)
    assert_close(logits[prompt_len - 1 :], expected["replay.decoder.logits"])


@pytest.mark.parametrize("cache_options", geometry_cases(default=(256, 128)), ids=format_id)
def test_bounded_replay_of_a_prefix_hit(tiny_float, cache_options):
    folder, expected = tiny_float
    token_ids = tiny_float.token_ids
    hit_len = int(expected["replay.encoder.hit_len"])
    core = start_bounded_replay_engine(folder, cache_options)
    generate(core, [token_ids[: hit_len + 5]], logprobs=None)
    pages = core.runner.step.kv_cache.pages
    cached_page_ids = list(core.scheduler.kv_cache_manager.pool.entry_by_page)
    cached_pages_before = pages[cached_page_ids].clone()

    logits = run_teacher_forced(core, token_ids[: hit_len + 16], prompt_len=hit_len + 9, allow_decoder_skip=True)

    # Only the last window of the hit runs again, and it leaves the cached pages as they were.
    assert logits[: hit_len - SLIDING_WINDOW].isnan().all()
    assert torch.equal(pages[cached_page_ids], cached_pages_before)
    assert_close(logits[hit_len:], expected["replay.encoder.logits"])


def test_the_cache_formats_round_as_the_reference_does(tiny_quant):
    expected = tiny_quant.expected
    x = expected["codec.input"]
    assert torch.equal(formats.dequantize_fp8(*formats.quantize_fp8(x, 32)), expected["codec.q8"].float())
    assert torch.equal(formats.dequantize_nvfp4(*formats.quantize_nvfp4(x)), expected["codec.q4c"].float())
    assert torch.equal(formats.dequantize_fp4(*formats.quantize_fp4(x)), expected["codec.q4i"].float())


def assert_cache_matches(core, last_batch, expected):
    """Requires 95% of the values in each layer's window, entries and keys to equal the expected values."""
    # The golden sequence finished last, so its pages are still in the page table.
    seq_idx = int(last_batch.seq_indices[0])

    def assert_region_matches(region_name, record_indices, expected_values):
        region = core.resolved_config.layout.regions[region_name]
        records = read_records(last_batch, region, seq_idx, record_indices.to(last_batch.pages.device))
        values = decode_records(records, ROPE_DIM, region, torch.bfloat16).cpu()
        assert (values == expected_values).float().mean() >= 0.95, region_name

    window_positions = torch.arange(SEQ_LEN - SLIDING_WINDOW, SEQ_LEN)
    for layer_idx in range(NUM_LAYERS):
        assert_region_matches(f"{layer_idx}.window", window_positions, expected["cache.window"][layer_idx])
    for layer_idx, compress_ratio in RATIO_BY_KV_SOURCE.items():
        entry_indices = torch.arange(SEQ_LEN // compress_ratio)
        assert_region_matches(f"{layer_idx}.entries", entry_indices, expected[f"cache.compressed.{layer_idx}"])
        assert_region_matches(f"{layer_idx}.keys", entry_indices, expected[f"cache.index_k.{layer_idx}"])


@pytest.mark.parametrize(
    ("mode", "cache_options"), [case("one pass", {}), *geometry_cases("mixed", default=(128, 64))], ids=format_id
)
def test_quantized_sublayers_given_the_expected_inputs(tiny_quant, monkeypatch, mode, cache_options):
    """Each sublayer gets the reference's input, because one flipped rounding would spread through a whole run."""
    folder, expected = tiny_quant
    replacements = collect_v41_selections(expected) | collect_v41_sublayer_inputs(expected)
    core, recorder = start_recorded_engine(folder, mode, monkeypatch, replacements, **cache_options)
    recorder.wrap_kv_sources(core.runner.step.model.layers)

    run_teacher_forced(core, tiny_quant.token_ids, mode, recorder)

    assert_cache_matches(core, recorder.batch, expected)

    for layer_idx in INDEX_SOURCES:
        expected_topk = expected[f"topk.{layer_idx}"]
        actual_topk = recorder[f"layers.{layer_idx}.topk"]
        is_selected = (expected_topk[:, :, None] == actual_topk[:, None, :]).any(dim=2)
        assert is_selected[expected_topk >= 0].float().mean() >= 0.98, f"top-k of layer {layer_idx}"

    def compute_relative_error(layer_idx, name):
        actual_output = recorder[f"layers.{layer_idx}.{name}"][-NUM_SUBLAYER_ROWS:].float()
        expected_output = expected[f"sub.{name}"][layer_idx].float()
        return (actual_output - expected_output).norm() / expected_output.norm()

    attn_errors = torch.stack([compute_relative_error(layer_idx, "attn_out") for layer_idx in range(NUM_LAYERS)])
    ffn_errors = torch.stack([compute_relative_error(layer_idx, "ffn_out") for layer_idx in range(NUM_LAYERS)])
    print(f"worst layer: attention {attn_errors.max():.4f}, MoE {ffn_errors.max():.4f}")
    assert attn_errors.max() <= 0.03
    assert ffn_errors.max() <= 0.04


@pytest.mark.parametrize(("mode", "cache_options"), geometry_cases("one pass", default=(64, 32)), ids=format_id)
def test_quantized_logits_given_the_expected_topk_and_experts(tiny_quant, monkeypatch, mode, cache_options):
    folder, expected = tiny_quant
    selections = collect_v41_selections(expected)
    core, recorder = start_recorded_engine(folder, mode, monkeypatch, selections, **cache_options)
    logits = run_teacher_forced(core, tiny_quant.token_ids, mode, recorder)

    rms_error = compute_rms_error(logits, expected["logits"])
    print(f"rms error {rms_error:.3f}")
    assert rms_error <= 0.32


@pytest.mark.parametrize(
    ("mode", "cache_options"),
    [
        *geometry_cases("chunks of 129", default=(256, 128)),
        case("mixed", build_cache_options((64, 64)), is_slow=True),
        case("mixed", build_cache_options((128, 64)), is_slow=True),
        case("mixed", build_cache_options((256, 64)), is_slow=True),
    ],
    ids=format_id,
)
def test_free_running_quantized_logits_smoke(tiny_quant, mode, cache_options):
    """This is only a smoke test. Flipped roundings change the top-k choices, so small faults pass its wide bounds."""
    folder, expected = tiny_quant
    core = poison_cache(start_engine(folder, max_num_batched_tokens=TOKEN_BUDGETS[mode], **cache_options))
    logits = run_teacher_forced(core, tiny_quant.token_ids, mode)

    rms_error = compute_rms_error(logits, expected["logits"])
    logprob_differences = expected["logits"].log_softmax(dim=1) - logits.log_softmax(dim=1)
    kl_divergence = (expected["logits"].softmax(dim=1) * logprob_differences).sum(dim=1).mean()
    print(f"rms error {rms_error:.3f}, KL divergence {kl_divergence:.3f}")
    assert rms_error <= 0.75
    assert kl_divergence <= 0.28
