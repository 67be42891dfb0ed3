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


def test_dummy_weights_need_only_the_config(tmp_path):
    folder = write_config(tmp_path, DEEPSEEK | QUANTIZED)
    first, again, other = (
        compute_baseline_logprobs(folder, PROMPT, load_format="dummy", seed=seed) for seed in (0, 0, 1)
    )
    assert first.isfinite().all() and 0.5 < first.std() < 2
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_an_override_keeps_the_first_layers_and_needs_only_their_shards(tmp_path, deepseek):
    tensors, folder = load_file(deepseek / "model.safetensors"), write_config(tmp_path / "sharded", DEEPSEEK)
    files = {name: "absent.safetensors" if name.startswith("layers.2.") else "first.safetensors" for name in tensors}
    save_file({name: tensors[name] for name in tensors if "first" in files[name]}, folder / "first.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    expected = compute_baseline_logprobs(write_deepseek(tmp_path / "short", num_hidden_layers=2), PROMPT)
    assert torch.equal(compute_baseline_logprobs(folder, PROMPT, hf_overrides={"num_hidden_layers": 2}), expected)
    with pytest.raises(CheckpointError, match=r"absent\.safetensors is missing"):
        start_engine(folder)
    with pytest.raises(ConfigError, match="asks for 4 layers"):
        start_engine(folder, hf_overrides={"num_hidden_layers": 4, "compress_ratios": [0] * 4})


def test_a_stored_head_is_used_even_if_the_config_ties_it(llama):
    tied = compute_baseline_logprobs(llama, PROMPT, hf_overrides={"tie_word_embeddings": True})
    assert torch.equal(tied, compute_baseline_logprobs(llama, PROMPT))


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    folder = write_checkpoint(tmp_path, LLAMA | {"tie_word_embeddings": True})
    expected = compute_baseline_logprobs(folder, PROMPT)
    rewrite_tensors(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")})
    )
    assert torch.equal(compute_baseline_logprobs(folder, PROMPT), expected)


def test_an_override_may_drop_the_draft_blocks(golden_v4):
    overrides = {"num_hidden_layers": 2, "compress_ratios": [0, 4]}
    assert compute_baseline_logprobs(golden_v4 / "tiny-dspark", PROMPT, hf_overrides=overrides).isfinite().all()


def test_base_releases_go_by_their_tensors(tmp_path):
    """FP8 experts and float32 scales, under a config that does not say so."""
    folder = write_deepseek(tmp_path, **QUANTIZED, expert_dtype="fp8")
    expected = compute_baseline_logprobs(folder, PROMPT)
    rewrite_tensors(
        folder, lambda tensors: tensors.update({n: t.float() for n, t in tensors.items() if n.endswith(".scale")})
    )
    assert torch.equal(compute_baseline_logprobs(write_config(folder, DEEPSEEK | QUANTIZED), PROMPT), expected)


def test_float32_weights_keep_all_their_bits(tmp_path):
    """The CPU's float16 layout must not take weights that it cannot hold."""
    folder = write_checkpoint(tmp_path, LLAMA)
    before = compute_baseline_logprobs(folder, PROMPT)
    rewrite_tensors(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].float() * 1.0002})
    )
    expected = (before * 1.0002).log_softmax(1)
    torch.testing.assert_close(compute_baseline_logprobs(folder, PROMPT), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("layers.1.attn.wq_b.scale"), "lacks layers.1.attn.wq_b.scale"),
        (lambda t: t.update({"layers.0.attn.wq_a.bias": torch.zeros(128)}), "holds layers.0.attn.wq_a.bias"),
        (lambda t: t.update({"layers.3.attn_norm.weight": torch.zeros(256)}), "holds layers.3.attn_norm.weight"),
        (lambda t: t.update({"norm.weight": torch.zeros(256, dtype=torch.int32)}), "has type I32; expected BF16"),
        (lambda t: t.update({"norm.weight": torch.zeros(255)}), r"shape \[255\], but config.json calls for \[256\]"),
        (lambda t: t["layers.0.ffn.gate.tid2eid"].fill_(6), "tid2eid holds values outside 0 to 5"),
        (lambda t: t["layers.0.ffn.experts.3.w2.scale"].view(torch.uint8).fill_(200), r"has a scale above 2\^33"),
    ],
)
def test_bad_tensors_are_named(tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        start_engine(rewrite_tensors(write_deepseek(tmp_path, **QUANTIZED), change))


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
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, "unquantised"),
        (LLAMA | {"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_bad_configs_are_named(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        start_engine(write_config(tmp_path, config), load_format="dummy")


def test_pickled_weights_are_refused(tmp_path):
    (write_config(tmp_path, LLAMA) / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(CheckpointError, match="pickled weights are never loaded"):
        start_engine(tmp_path)
