"""DeepSeek V4's trunk against outputs of DeepSeek's reference code, at the tolerances that come with them.

On a GPU these run the kernels, with graphs for decode wherever nothing is recorded.
"""

import pytest
import torch
from safetensors.torch import load_file

from rorqual.models.deepseek_v4 import model as v4
from rorqual.models.layers import moe as layers
from tests.support.driving import start_engine
from tests.support.recording import TOKEN_BUDGETS, ActivationRecorder, relative_errors, run_teacher_forced


def expected(golden_v4, name):
    return load_file(golden_v4 / name / "expected.safetensors")


def record(golden_v4, name, mode, monkeypatch, replacements=None, **options):
    core = start_engine(golden_v4 / name, max_num_batched_tokens=TOKEN_BUDGETS[mode], enforce_eager=True, **options)
    recorder, model = ActivationRecorder(replacements), core.runner.step.model
    recorder.wrap_layers(model.layers)
    model.layers = [recorder.wrap_output(layer, "hidden") for layer in model.layers]
    monkeypatch.setattr(v4, "indexer_topk", recorder.wrap_output(v4.indexer_topk, "index_topk"))
    monkeypatch.setattr(layers, "route", recorder.wrap_router(layers.route))
    return recorder, run_teacher_forced(core, expected(golden_v4, name)["input_ids"].tolist(), mode, recorder)


def logits_of(golden_v4, name, mode, **options):
    core = start_engine(golden_v4 / name, max_num_batched_tokens=TOKEN_BUDGETS[mode], **options)
    reference = expected(golden_v4, name)
    return run_teacher_forced(core, reference["input_ids"].tolist(), mode), reference["logits"]


@pytest.mark.parametrize("mode", TOKEN_BUDGETS)
def test_float32_matches_every_key(golden_v4, monkeypatch, mode):
    reference = expected(golden_v4, "tiny-float")
    recorder, logits = record(golden_v4, "tiny-float", mode, monkeypatch, dtype="float32")
    print(f"max abs {(logits - reference['logits']).abs().max():.1e}")
    torch.testing.assert_close(logits, reference["logits"], atol=1e-3, rtol=0)
    keys = [key for key in reference if key.startswith("layers.")]
    assert len(keys) == 26
    for key in keys:
        if reference[key].is_floating_point():
            torch.testing.assert_close(recorder[key][reference["positions"]], reference[key], atol=1e-3, rtol=0)
        else:
            assert recorder[key].tolist() == reference[key].tolist(), key


@pytest.mark.parametrize("mode", ["one pass", "mixed"])
def test_float32_trunk_of_the_dspark_release(golden_v4, mode):
    torch.testing.assert_close(*logits_of(golden_v4, "tiny-dspark", mode, dtype="float32"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", TOKEN_BUDGETS)
@pytest.mark.parametrize(
    ("name", "median", "ninetieth", "agreement"), [("tiny-float", 0.04, 0.15, 0.9), ("tiny-quant", 0.14, 0.32, 0.77)]
)
def test_bfloat16_logits(golden_v4, mode, name, median, ninetieth, agreement):
    logits, reference = logits_of(golden_v4, name, mode, dtype="bfloat16")
    error, same = relative_errors(logits, reference), (logits.argmax(1) == reference.argmax(1)).float().mean()
    print(f"median {error.median():.3f}, 90th percentile {error.quantile(0.9):.3f}, top-1 {same:.3f}")
    assert error.median() <= median and error.quantile(0.9) <= ninetieth and same >= agreement


@pytest.mark.parametrize("mode", TOKEN_BUDGETS)
def test_quantised_sublayers(golden_v4, monkeypatch, mode):
    """Each sublayer gets the reference's input, since one flipped rounding spreads through a whole run."""
    reference = expected(golden_v4, "tiny-quant")
    positions, inputs = reference["positions"], {}
    for layer in range(3):
        attention = inputs[f"layers.{layer}.attn_in"] = reference[f"layers.{layer}.attn_in"]
        inputs[f"layers.{layer}.ffn_in"] = attention.index_copy(
            0, positions.long(), reference[f"layers.{layer}.ffn_in"]
        )
    recorder, _ = record(golden_v4, "tiny-quant", mode, monkeypatch, inputs)
    for layer in range(3):
        attention, moe = (
            relative_errors(recorder[key][positions], reference[key])
            for key in (f"layers.{layer}.{k}_out" for k in ("attn", "ffn"))
        )
        print(f"layer {layer}: attention mean {attention.mean():.4f}, MoE median {moe.median():.4f}")
        assert attention.mean() <= 0.025 and moe.median() <= 0.01
