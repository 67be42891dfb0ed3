"""Checks DeepSeek V4 against outputs of DeepSeek's reference code. `tests/data/README.md` describes the data.

On a GPU these tests run the kernels, and those that record no activations decode in CUDA graphs.
"""

import pytest
import torch
from safetensors.torch import load_file

from rorqual.models.deepseek_v4 import attention
from rorqual.models.layers import moe
from tests.support.driving import start_engine
from tests.support.recording import (
    TOKEN_BUDGETS,
    ActivationRecorder,
    parametrize_modes,
    relative_errors,
    run_teacher_forced,
)

FLOAT32_TOLERANCE = 1e-3


def load_expected(folder):
    return load_file(folder / "expected.safetensors")


def run_and_record(folder, mode, monkeypatch, replacements=None, **options):
    """Runs the golden tokens eagerly, and returns the logits and a recorder with every layer's activations."""
    core = start_engine(folder, max_num_batched_tokens=TOKEN_BUDGETS[mode], enforce_eager=True, **options)
    deepseek = core.runner.step.model
    recorder = ActivationRecorder(replacements)
    recorder.wrap_layers(deepseek.layers)
    recorder.patch_residual(monkeypatch, "hidden")
    monkeypatch.setattr(attention, "indexer_topk", recorder.wrap_output(attention.indexer_topk, "index_topk"))
    monkeypatch.setattr(moe, "route", recorder.wrap_router(moe.route))

    logits = run_teacher_forced(core, load_expected(folder)["input_ids"].tolist(), mode, recorder)
    return logits, recorder


def compute_logits(folder, mode, dtype):
    core = start_engine(folder, max_num_batched_tokens=TOKEN_BUDGETS[mode], dtype=dtype)
    return run_teacher_forced(core, load_expected(folder)["input_ids"].tolist(), mode)


# The "decode" mode takes several times as long as any other, and "mixed" decodes too.
@parametrize_modes(default=("one pass", "chunks of 37", "chunks of 129", "mixed"))
def test_float32_matches_every_recorded_activation(golden_v4, monkeypatch, mode):
    expected = load_expected(golden_v4 / "tiny-float")
    logits, recorder = run_and_record(golden_v4 / "tiny-float", mode, monkeypatch, dtype="float32")
    print(f"max abs error {(logits - expected['logits']).abs().max():.1e}")
    torch.testing.assert_close(logits, expected["logits"], atol=FLOAT32_TOLERANCE, rtol=0)

    layer_keys = [key for key in expected if key.startswith("layers.")]
    assert len(layer_keys) == 26
    for key in layer_keys:
        if expected[key].is_floating_point():
            actual = recorder[key][expected["positions"]]
            torch.testing.assert_close(actual, expected[key], atol=FLOAT32_TOLERANCE, rtol=0)
        else:
            assert recorder[key].tolist() == expected[key].tolist(), key


@pytest.mark.parametrize("mode", ["one pass", "mixed"])
def test_float32_logits_of_the_dspark_release(golden_v4, mode):
    folder = golden_v4 / "tiny-dspark"
    logits = compute_logits(folder, mode, "float32")
    torch.testing.assert_close(logits, load_expected(folder)["logits"], atol=FLOAT32_TOLERANCE, rtol=0)


@parametrize_modes(default=("one pass", "mixed"))
@pytest.mark.parametrize(
    ("checkpoint", "max_median_error", "max_p90_error", "min_top1_agreement"),
    [("tiny-float", 0.04, 0.15, 0.9), ("tiny-quant", 0.14, 0.32, 0.77)],
    ids=["tiny-float", "tiny-quant"],
)
def test_bfloat16_logits(golden_v4, mode, checkpoint, max_median_error, max_p90_error, min_top1_agreement):
    expected_logits = load_expected(golden_v4 / checkpoint)["logits"]
    logits = compute_logits(golden_v4 / checkpoint, mode, "bfloat16")

    errors = relative_errors(logits, expected_logits)
    top1_agreement = (logits.argmax(dim=1) == expected_logits.argmax(dim=1)).float().mean()
    print(f"median {errors.median():.3f}, 90th percentile {errors.quantile(0.9):.3f}, top-1 {top1_agreement:.3f}")
    assert errors.median() <= max_median_error
    assert errors.quantile(0.9) <= max_p90_error
    assert top1_agreement >= min_top1_agreement


@parametrize_modes(default=("one pass", "chunks of 37"))
def test_quantized_sublayers_given_the_expected_inputs(golden_v4, monkeypatch, mode):
    """Each sublayer gets the reference's input, because one flipped rounding would spread through a whole run."""
    expected = load_expected(golden_v4 / "tiny-quant")
    positions = expected["positions"]
    num_layers = 3

    inputs = {}
    for layer_idx in range(num_layers):
        attn_in = expected[f"layers.{layer_idx}.attn_in"]
        inputs[f"layers.{layer_idx}.attn_in"] = attn_in
        # The file has the MoE's input only at `positions`. The other rows are not compared, so any values will do.
        ffn_in = attn_in.index_copy(0, positions.long(), expected[f"layers.{layer_idx}.ffn_in"])
        inputs[f"layers.{layer_idx}.ffn_in"] = ffn_in
    _, recorder = run_and_record(golden_v4 / "tiny-quant", mode, monkeypatch, inputs)

    for layer_idx in range(num_layers):
        attn_key = f"layers.{layer_idx}.attn_out"
        ffn_key = f"layers.{layer_idx}.ffn_out"
        attn_errors = relative_errors(recorder[attn_key][positions], expected[attn_key])
        ffn_errors = relative_errors(recorder[ffn_key][positions], expected[ffn_key])
        print(f"layer {layer_idx}: attention mean {attn_errors.mean():.4f}, MoE median {ffn_errors.median():.4f}")
        assert attn_errors.mean() <= 0.025
        assert ffn_errors.median() <= 0.01
