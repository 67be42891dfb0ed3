"""Checks quantized models on two tensor-parallel ranks, at the golden data's tolerances for a single rank."""

import pytest
from safetensors.torch import load_file

from tests.support.driving import SHARED_DEVICE, generate, start_engine
from tests.support.sharded_v41 import run_on_two_ranks


def compute_logit_errors(folder, enable_expert_parallel):
    """Runs the golden prompt on an engine with two ranks, and returns its logits' errors and the golden logits."""
    golden = load_file(folder / "expected.safetensors")
    vocab_size = golden["logits"].shape[1]
    core = start_engine(
        folder,
        max_logprobs=vocab_size,
        tensor_parallel_size=2,
        enable_expert_parallel=enable_expert_parallel,
        device=SHARED_DEVICE,
    )
    [generation] = generate(core, [golden["input_ids"].tolist()], logprobs=vocab_size, prompt_logprobs=vocab_size)
    core.close()

    errors = generation.logprobs - golden["logits"]
    # Logprobs differ from logits by a constant in each row.
    errors -= errors.mean(1, keepdim=True)
    return errors, golden["logits"]


def test_v4_matches_the_golden_logits(golden_v4):
    """The tiny V4's shared expert is too narrow to slice, so it stays whole on one rank."""
    errors, golden_logits = compute_logit_errors(golden_v4 / "tiny-quant", enable_expert_parallel=True)
    assert (errors.norm(dim=1) / golden_logits.norm(dim=1)).median() <= 0.14


@pytest.mark.slow
def test_v41_free_running_smoke_test(golden_v41):
    """One flipped rounding spreads through the whole sequence, so this bound catches only gross faults."""
    errors, _ = compute_logit_errors(golden_v41 / "tiny-quant", enable_expert_parallel=False)
    assert errors.square().mean().sqrt() <= 0.75


def test_v41_matches_the_golden_logits_and_sublayers_given_the_golden_choices(golden_v41, tmp_path):
    """Given the golden top-k indices and experts, no near-tie can flip, so the bounds are tight."""
    folder = golden_v41 / "tiny-quant"
    golden = load_file(folder / "expected.safetensors")
    logits, activations = run_on_two_ranks(folder, tmp_path / "store")

    rms_error = (logits - golden["logits"]).square().mean().sqrt()
    print(f"logits: rms {rms_error:.3f}")
    assert rms_error <= 0.32

    for sublayer, max_error in {"attn": 0.03, "ffn": 0.04}.items():
        errors = []
        for layer_idx, expected in enumerate(golden[f"sub.{sublayer}_out"].float()):
            # The file has the outputs only for the last positions.
            actual = activations[f"layers.{layer_idx}.{sublayer}_out"][-len(expected) :].float()
            errors.append(float((actual - expected).norm() / expected.norm()))
        print(f"{sublayer}: relative error {max(errors):.4f}")
        assert all(error <= max_error for error in errors), f"{sublayer}: the errors by layer are {errors}"
