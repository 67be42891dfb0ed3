"""Checks how models load from checkpoints that differ from the released ones, and that bad ones are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.errors import CheckpointError, ConfigError
from tests.support.checkpoints import (
    DEEPSEEK,
    LLAMA,
    QUANTIZED,
    rewrite_tensors,
    write_checkpoint,
    write_config,
    write_deepseek,
)
from tests.support.driving import compute_baseline_logprobs, random_prompt, start_engine

PROMPT = random_prompt(40)


def compute_logprobs(folder, **options):
    return compute_baseline_logprobs(folder, PROMPT, **options)


def test_dummy_weights_need_only_the_config_and_depend_on_the_seed(tmp_path):
    folder = write_config(tmp_path, DEEPSEEK | QUANTIZED)
    logprobs = compute_logprobs(folder, load_format="dummy", seed=0)

    assert logprobs.isfinite().all()
    assert 0.5 < logprobs.std() < 2
    assert torch.equal(compute_logprobs(folder, load_format="dummy", seed=0), logprobs)
    assert not torch.equal(compute_logprobs(folder, load_format="dummy", seed=1), logprobs)


def test_an_override_keeps_the_first_layers_and_needs_only_their_files(tmp_path, deepseek):
    # The index puts the last layer in a file that does not exist.
    tensors = load_file(deepseek / "model.safetensors")
    present_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("layers.2.")}
    weight_map = {name: "present.safetensors" if name in present_tensors else "absent.safetensors" for name in tensors}
    folder = write_config(tmp_path / "partial", DEEPSEEK)
    save_file(present_tensors, folder / "present.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    expected = compute_logprobs(write_deepseek(tmp_path / "short", num_hidden_layers=2))
    assert torch.equal(compute_logprobs(folder, hf_overrides={"num_hidden_layers": 2}), expected)
    with pytest.raises(CheckpointError, match=r"absent\.safetensors is missing"):
        start_engine(folder)
    with pytest.raises(ConfigError, match="asks for 4 layers"):
        start_engine(folder, hf_overrides={"num_hidden_layers": 4, "compress_ratios": [0] * 4})


def test_a_stored_head_is_used_even_if_the_config_ties_it(llama):
    logprobs = compute_logprobs(llama, hf_overrides={"tie_word_embeddings": True})
    assert torch.equal(logprobs, compute_logprobs(llama))


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    def rename_table(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    folder = write_checkpoint(tmp_path, LLAMA | {"tie_word_embeddings": True})
    expected = compute_logprobs(folder)
    rewrite_tensors(folder, rename_table)
    assert torch.equal(compute_logprobs(folder), expected)


def test_an_override_may_drop_the_draft_layers(golden_v4):
    overrides = {"num_hidden_layers": 2, "compress_ratios": [0, 4]}
    assert compute_logprobs(golden_v4 / "tiny-dspark", hf_overrides=overrides).isfinite().all()


def test_the_stored_formats_take_precedence_over_the_config(tmp_path):
    """The -Base releases have FP8 experts and float32 scales, and a config need not say so."""

    def widen_scales(tensors):
        for name in tensors:
            if name.endswith(".scale"):
                tensors[name] = tensors[name].float()

    folder = write_deepseek(tmp_path, **QUANTIZED, expert_dtype="fp8")
    expected = compute_logprobs(folder)
    rewrite_tensors(folder, widen_scales)
    write_config(folder, DEEPSEEK | QUANTIZED)
    assert torch.equal(compute_logprobs(folder), expected)


def test_float32_weights_keep_all_their_bits(tmp_path):
    """The CPU's prepacked float16 layout must not be used for weights that it cannot hold."""
    factor = 1.0002  # Rounding to float16 would undo this change.

    def scale_head(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].float() * factor

    folder = write_checkpoint(tmp_path, LLAMA)
    expected = (compute_logprobs(folder) * factor).log_softmax(dim=1)
    rewrite_tensors(folder, scale_head)
    torch.testing.assert_close(compute_logprobs(folder), expected, atol=2e-5, rtol=0)


def set_tensor(name, tensor):
    """Returns an edit for `rewrite_tensors` that adds or replaces one tensor."""
    return lambda tensors: tensors.update({name: tensor})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("layers.1.attn.wq_b.scale"), "lacks layers.1.attn.wq_b.scale"),
        (set_tensor("layers.0.attn.wq_a.bias", torch.zeros(128)), "holds layers.0.attn.wq_a.bias"),
        (set_tensor("layers.3.attn_norm.weight", torch.zeros(256)), "holds layers.3.attn_norm.weight"),
        (set_tensor("norm.weight", torch.zeros(256, dtype=torch.int32)), "has type I32; expected BF16"),
        (set_tensor("norm.weight", torch.zeros(255)), r"shape \[255\], but config.json calls for \[256\]"),
        (lambda tensors: tensors["layers.0.ffn.gate.tid2eid"].fill_(6), "tid2eid holds values outside 0 to 5"),
        (
            lambda tensors: tensors["layers.0.ffn.experts.3.w2.scale"].view(torch.uint8).fill_(200),
            r"has a scale above 2\^33",
        ),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, edit, message):
    folder = rewrite_tensors(write_deepseek(tmp_path, **QUANTIZED), edit)
    with pytest.raises(CheckpointError, match=message):
        start_engine(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DEEPSEEK | {"compress_ratios": [0, 8, 4]}, "compress_ratios"),
        (DEEPSEEK | {"compress_ratios": [0]}, "shorter than the 3 layers"),
        ({"model_type": "deepseek_v4", "rope_parameters": {}}, "released layout"),
        (DEEPSEEK | {"hidden_size": None}, "hidden_size"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func"),
        (DEEPSEEK | QUANTIZED | {"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        (DEEPSEEK | QUANTIZED | {"q_lora_rank": 96}, "multiples of 128"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        (LLAMA | {"num_key_value_heads": 3}, "KV heads"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, "unquantized"),
        (LLAMA | {"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        start_engine(write_config(tmp_path, config), load_format="dummy")


def test_pickled_weights_are_refused(tmp_path):
    folder = write_config(tmp_path, LLAMA)
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match="pickled weights are never loaded"):
        start_engine(folder)
