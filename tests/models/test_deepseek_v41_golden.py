"""DeepSeek V4.1 against outputs of DeepSeek's reference code, at the tolerances that come with them."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.torch import load_file

from rorqual.models.deepseek_v41 import model as v41
from rorqual.models.layers import moe as layers
from rorqual.ops.common import formats
from rorqual.ops.kv_records import decode_records, read_records
from tests.support import driving
from tests.support.driving import generate, poison_cache, start_engine
from tests.support.recording import TOKEN_BUDGETS, ActivationRecorder, run_teacher_forced

GEOMETRIES = [{"block_size": block, "swa_block_size": window} for block, window in driving.GEOMETRIES]
INDEX_SOURCES, KV_SOURCES = (2, 4, 6, 8, 10), {2: 2, 4: 2, 6: 1}

geometries = pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda g: "/".join(map(str, g.values())))


@pytest.fixture(scope="module")
def exact(golden_v41):
    return golden_v41 / "tiny-float", load_file(golden_v41 / "tiny-float" / "expected.safetensors")


@pytest.fixture(scope="module")
def packed(golden_v41):
    return golden_v41 / "tiny-quant", load_file(golden_v41 / "tiny-quant" / "expected.safetensors")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def record(data, mode, monkeypatch, replacements=None, **options):
    core = poison_cache(
        start_engine(data[0], max_num_batched_tokens=TOKEN_BUDGETS[mode], enforce_eager=True, **options)
    )
    recorder, model = ActivationRecorder(replacements), core.runner.step.model
    recorder.wrap_layers(model.layers)
    pick, write = v41.indexer_topk, v41.hc_post

    def pick_entries(*args):
        picks, pool = recorder.record("topk", pick(*args)), args[-1]
        if pool:
            recorder.record("pool", pool.block_indices)
        return picks

    def write_streams(streams, y, gates):  # the experts' call comes second, so its values stay
        recorder.record("pre_mix", gates[:, :4])
        return recorder.record("stream", write(streams, y, gates))

    for layer in model.layers:
        layer.engram = layer.engram and recorder.wrap_output(layer.engram, "next_engram_out")  # under the layer before
    monkeypatch.setattr(v41, "indexer_topk", pick_entries)
    monkeypatch.setattr(v41, "hc_post", write_streams)
    monkeypatch.setattr(layers, "route", recorder.wrap_router(layers.route))
    return core, recorder


@pytest.mark.parametrize(
    ("mode", "geometry"),
    [*((mode, {}) for mode in TOKEN_BUDGETS if mode != "mixed"), *(("mixed", g) for g in GEOMETRIES)],
    ids=str,
)
def test_float32_matches_every_key(exact, monkeypatch, mode, geometry):
    reference, probes = exact[1], exact[1]["probe.positions"]
    core, seen = record(exact, mode, monkeypatch, dtype="float32", **geometry)
    logits = run_teacher_forced(core, reference["input_ids"].tolist(), mode, seen)
    print(f"max abs {(logits - reference['logits']).abs().max():.1e}")
    assert_close(logits, reference["logits"])
    for layer in range(12):
        for key in "attn_in", "attn_out", "ffn_in", "ffn_out", "stream", "pre_mix":
            assert_close(seen[f"layers.{layer}.{key}"][probes], reference[f"probe.{key}"][layer])
        assert seen[f"layers.{layer}.expert_ids"].tolist() == reference["experts"][layer].tolist()
    for layer in 1, 4:
        assert_close(seen[f"layers.{layer - 1}.next_engram_out"][probes], reference[f"probe.engram_out.{layer}"])
    taps = torch.cat([seen[f"layers.{layer - 1}.stream"][probes].mean(1) for layer in (9, 10, 11)], 1)
    assert_close(taps, reference["probe.main_hidden"])
    for layer in INDEX_SOURCES:
        assert seen[f"layers.{layer}.topk"].tolist() == reference[f"topk.{layer}"].tolist()
    pools = [[block for block in blocks if block >= 0] for blocks in seen["layers.6.pool"].tolist()]
    assert pools == [row.nonzero()[:, 0].tolist() for row in reference["candidate_blocks"]]


def test_engram_constants(exact):
    folder, reference = exact
    hashing = start_engine(folder, enforce_eager=True).runner.step.model.host_embedding.hasher
    grams = sliding_window_view(np.array([-1] * 3 + reference["input_ids"].tolist()), 4)[:, ::-1]
    assert hashing.token_map[:-1].tolist() == reference["engram.token_map"].tolist()
    assert hashing.multipliers.tolist() == reference["engram.multipliers"].tolist()
    assert hashing.primes.tolist() == reference["engram.primes"].flatten(1).tolist()
    assert hashing(grams).tolist() == reference["engram.rows"].tolist()


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("chunk", [512, 100, 37])
def test_the_exact_skip_changes_nothing_and_skips_all_that_it_can(exact, chunk, caching):
    folder, reference = exact
    ids, prompt = reference["input_ids"].tolist(), 290
    options = {"max_num_batched_tokens": chunk, "enable_prefix_caching": caching, "enforce_eager": True}
    core = poison_cache(start_engine(folder, dtype="float32", max_logprobs=512, **options))
    seen = ActivationRecorder()
    seen.wrap_layers(core.runner.step.model.layers)
    assert_close(
        run_teacher_forced(core, ids, recorder=seen, prompt_len=prompt, allow_decoder_skip=True)[prompt - 1 :],
        reference["logits"][prompt - 1 :],
    )
    kept = core.resolved_config.layout.max_rewind if caching else 1  # a snapshot must be able to rewind
    firsts = [min(seen.activations[f"layers.{layer}.attn_in"]) for layer in range(12)]
    assert firsts == [0] * 6 + [prompt - kept - (12 - layer) * 31 for layer in range(6, 12)]
    if caching:
        for length, cached in (285, 256), (290, 288), (303, 288):
            [run] = generate(core, [ids[:length]], logprobs=512)
            assert run.num_cached_tokens == cached
            assert_close(run.logprobs[0], reference["logits"][length - 1].log_softmax(0))


@geometries
def test_bounded_replay(exact, geometry):
    folder, reference = exact
    ids, prompt = reference["input_ids"].tolist(), int(reference["replay.decoder.prompt_len"])
    options = {"dtype": "float32", "swa_bounded_replay": True, "max_num_batched_tokens": 83, **geometry}
    logits = run_teacher_forced(
        poison_cache(start_engine(folder, **options)), ids[: prompt + 15], prompt_len=prompt, allow_decoder_skip=True
    )
    assert_close(logits[prompt - 1 :], reference["replay.decoder.logits"])

    core, hit = poison_cache(start_engine(folder, **options)), int(reference["replay.encoder.hit_len"])
    generate(core, [ids[: hit + 5]], logprobs=None)
    pages, cached = core.runner.step.kv_cache.pages, list(core.scheduler.kv_cache_manager.pool.entry_by_page)
    before = pages[cached].clone()
    logits = run_teacher_forced(core, ids[: hit + 16], prompt_len=hit + 9, allow_decoder_skip=True)
    assert logits[: hit - 32].isnan().all() and torch.equal(pages[cached], before)
    assert_close(logits[hit:], reference["replay.encoder.logits"])


def test_codecs(packed):
    x = packed[1]["codec.input"]
    assert torch.equal(formats.dequantize_fp8(*formats.quantize_fp8(x, 32)), packed[1]["codec.q8"].float())
    assert torch.equal(formats.dequantize_nvfp4(*formats.quantize_nvfp4(x)), packed[1]["codec.q4c"].float())
    assert torch.equal(formats.dequantize_fp4(*formats.quantize_fp4(x)), packed[1]["codec.q4i"].float())


def reference_choices(reference):
    picks = {f"layers.{layer}.topk": reference[f"topk.{layer}"] for layer in INDEX_SOURCES}
    return picks | {f"layers.{layer}.expert_ids": reference["experts"][layer] for layer in range(12)}


@pytest.mark.parametrize(("mode", "geometry"), [("one pass", {}), *(("mixed", g) for g in GEOMETRIES)], ids=str)
def test_quantised_piece_by_piece(packed, monkeypatch, mode, geometry):
    reference, inputs = packed[1], reference_choices(packed[1])
    for layer in range(12):
        x = inputs[f"layers.{layer}.attn_in"] = reference["sub.attn_in"][layer]
        inputs[f"layers.{layer}.ffn_in"] = torch.cat((x[:-64], reference["sub.ffn_in"][layer]))
    core, seen = record(packed, mode, monkeypatch, inputs, **geometry)
    for index, layer in enumerate(core.runner.step.model.layers):
        if layer.kv_source:

            def source(x, turn, batch, replays, index=index, original=layer.kv_source):
                seen.layer_idx, seen.batch = index, batch
                original(seen.record("attn_in", x), turn, batch, replays)

            layer.kv_source = source
    run_teacher_forced(core, reference["input_ids"].tolist(), mode, seen)
    row = int(seen.batch.seq_indices[0])  # it finished last, and its page table is still there

    def share_equal(name, indices, expected):
        region = core.resolved_config.layout.regions[name]
        records = read_records(seen.batch, region, row, indices.to(seen.batch.pages.device))
        return (decode_records(records, 32, region, torch.bfloat16).cpu() == expected).float().mean()

    shares = [
        share_equal(f"{layer}.window", torch.arange(271, 303), reference["cache.window"][layer]) for layer in range(12)
    ]
    for (layer, ratio), (ours, theirs) in product(KV_SOURCES.items(), [("entries", "compressed"), ("keys", "index_k")]):
        shares.append(share_equal(f"{layer}.{ours}", torch.arange(303 // ratio), reference[f"cache.{theirs}.{layer}"]))
    common = []
    for layer in INDEX_SOURCES:
        theirs, ours = reference[f"topk.{layer}"], seen[f"layers.{layer}.topk"]
        common.append((theirs[:, :, None] == ours[:, None]).any(2)[theirs >= 0].float().mean())
    worst = {
        kind: max(
            (seen[f"layers.{layer}.{kind}_out"][-64:].float() - expected).norm() / expected.norm()
            for layer, expected in enumerate(reference[f"sub.{kind}_out"].float())
        )
        for kind in ("attn", "ffn")
    }
    print(
        f"equal {min(shares):.3f}, picks {min(common):.3f}, attention {worst['attn']:.4f}, experts {worst['ffn']:.4f}"
    )
    assert min(shares) >= 0.95 and min(common) >= 0.98 and worst["attn"] <= 0.03 and worst["ffn"] <= 0.04


@geometries
def test_quantised_logits(packed, monkeypatch, geometry):
    folder, reference = packed
    ids, expected = reference["input_ids"].tolist(), reference["logits"]
    mode = "mixed" if geometry["swa_block_size"] == 64 else "chunks of 129"
    free = run_teacher_forced(
        poison_cache(start_engine(folder, max_num_batched_tokens=TOKEN_BUDGETS[mode], **geometry)), ids, mode
    )
    core, seen = record(packed, "one pass", monkeypatch, reference_choices(reference), **geometry)
    rms = [
        (logits - expected).square().mean().sqrt() for logits in (run_teacher_forced(core, ids, recorder=seen), free)
    ]
    divergence = (expected.softmax(1) * (expected.log_softmax(1) - free.log_softmax(1))).sum(1).mean()
    print(f"rms given the choices {rms[0]:.3f}, free {rms[1]:.3f}, KL {divergence:.3f}")
    assert rms[0] <= 0.32 and rms[1] <= 0.75 and divergence <= 0.28
