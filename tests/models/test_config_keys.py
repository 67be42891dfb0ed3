"""Checks that every key of config.json or of an override that changes the math is obeyed, or is refused by name."""

import json

import pytest
from transformers import AutoConfig

from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, ConfigError
from rorqual.models.config_file import apply_overrides, read_architecture
from rorqual.models.loader import ModelLoader
from tests.support.checkpoints import DEEPSEEK, DSPARK_V4, LLAMA, QUANTIZED, QUANTIZED_V41, write_config

V4 = DEEPSEEK | QUANTIZED

# `V41` nests the settings of `FLAT_V41` as the released config does.
FLAT_V41 = QUANTIZED_V41
TOP_LEVEL_KEYS = ("architectures", "model_type", "quantization_config", "torch_dtype", "eos_token_id")
V41 = {
    **{key: FLAT_V41[key] for key in TOP_LEVEL_KEYS},
    "text_config": {key: value for key, value in FLAT_V41.items() if key not in TOP_LEVEL_KEYS},
    "vision_config": {"num_hidden_layers": 1, "patch_size": 14},
}

MISTRAL = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 50}
QWEN2 = LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "sliding_window": 50}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA_YARN = LLAMA | {"rope_scaling": YARN}
TRANSFORMERS_5_LLAMA = {
    **{key: value for key, value in LLAMA.items() if key != "rope_theta"},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}


def with_key(config, path, value):
    """Returns a copy of the config in which the key at a dotted path has the given value."""
    key, _, nested_path = path.partition(".")
    if nested_path:
        value = with_key(config.get(key, {}), nested_path, value)
    return config | {key: value}


def get_last_key(path):
    return path.split(".")[-1]


def parse(config, overrides=None):
    return read_architecture(apply_overrides(config, overrides or {}))


def show_only_strings(value):
    """Formats one parameter for a test's id."""
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("config", "path", "value"),
    [
        (V4, "norm_topk_prob", False),
        (V4, "topk_method", "greedy"),
        (V4, "n_group", 2),
        (V4, "attention_bias", True),
        (V4, "first_k_dense_replace", 1),
        (V4, "index_topk_freq", 4),
        (V4, "vision_n_layers", 32),
        (V4, "window_size", 16),
        (V4, "partial_rotary_factor", 0.5),
        (V4, "layer_types", ["sliding_attention"] * 3),
        (V4, "mlp_layer_types", ["moe"] * 3),
        (V4, "compress_rates", {"compressed_sparse_attention": 8}),
        (V4, "kv_source_layer_ids", [1]),
        (V4, "rope_scaling.mscale", 1.0),
        (V4, "rope_scaling.mscale_all_dim", 1.0),
        (V4, "rope_scaling.attention_factor", 1.3),
        (V4, "rope_scaling.truncate", False),
        (V4, "rope_scaling.rope_theta", 5.0),
        (V4, "rope_scaling.some_new_knob", 2),
        (V4, "rope_parameters.factor", 4),
        (V4, "quantization_config.moe_quant_algo", "NVFP4"),
        (V4, "quantization_config.kv_cache_scheme", {"num_bits": 8}),
        (V4, "quantization_config.scale_fmt", "float"),
        (V4, "quantization_config.quant_algo", "MIXED_PRECISION"),
        (V41, "text_config.norm_topk_prob", False),
        (V41, "text_config.gate_temp", 2.0),
        (V41, "text_config.rope_scaling.mscale", 0.7),
        (V41, "quantization_config.moe_quant_algo", "NVFP4"),
        (V41, "norm_topk_prob", False),
        (V41, "sliding_window", 64),
        (LLAMA, "rope_interleaved", True),
        (LLAMA, "attn_logit_softcapping", 50.0),
        (LLAMA, "is_causal", False),
        (LLAMA, "partial_rotary_factor", 0.5),
        (LLAMA, "sliding_window", 50),
        (LLAMA, "rope_scaling.factor", 4.0),
        (LLAMA, "rope_theta", 0),
        (LLAMA_YARN, "rope_scaling.type", "linear"),
        (LLAMA_YARN, "rope_scaling.mscale_all_dim", 1.0),
        (LLAMA_YARN, "rope_scaling.attn_factor", 0.9),
        (LLAMA_YARN, "rope_scaling.truncate", False),
        (LLAMA_YARN, "rope_parameters.rope_theta", 500.0),
        (TRANSFORMERS_5_LLAMA, "rope_parameters.partial_rotary_factor", 0.5),
        (TRANSFORMERS_5_LLAMA, "rope_parameters.full_attention", YARN),
        (MISTRAL, "layer_types", ["full_attention", "sliding_attention"]),
        (QWEN2, "layer_types", ["full_attention", "sliding_attention"]),
        (QWEN2, "dual_chunk_attention_config", {"chunk_size": 64}),
    ],
    ids=show_only_strings,
)
def test_an_unimplemented_variant_is_refused_by_name(config, path, value):
    with pytest.raises(CheckpointError, match=get_last_key(path)):
        parse(with_key(config, path, value))


@pytest.mark.parametrize("config", [V4, V41, LLAMA, MISTRAL, QWEN2], ids=lambda config: config["model_type"])
def test_metadata_keys_change_nothing(config):
    with_metadata = config | {
        "_name_or_path": "somewhere",
        "auto_map": {"AutoConfig": "configuration.Config"},
        "attention_dropout": 0.1,
        "pretraining_tp": 2,
        "unsloth_version": "2026.1",
        "a_note_of_my_own": [1, 2],
        "attn_logit_softcapping": None,
    }
    if "quantization_config" in config:
        with_metadata = with_key(with_metadata, "quantization_config.producer", {"name": "a tool"})
        with_metadata = with_key(with_metadata, "quantization_config.remarks", "checked")
        with_metadata = with_key(with_metadata, "quantization_config.modules_to_not_convert", ["head"])
    assert parse(with_metadata) == parse(config)


@pytest.mark.parametrize(
    "config",
    [DEEPSEEK, V4, V4 | DSPARK_V4 | {"compress_ratios": [0, 4, 128, 0, 0, 0]}, LLAMA_YARN, MISTRAL],
    ids=["v4", "quantized", "dspark", "llama", "mistral"],
)
def test_a_config_means_the_same_after_transformers_has_saved_it(tmp_path, config):
    config = config | {"num_nextn_predict_layers": 0}
    hf_config = AutoConfig.from_pretrained(write_config(tmp_path, config))
    saved = json.loads(hf_config.to_json_string(use_diff=False))
    assert "rope_parameters" in saved
    assert parse(saved) == parse(config)


def test_whole_numbers_may_be_saved_as_floats():
    with_floats = json.loads(json.dumps(V4), parse_int=float)
    assert parse(with_floats) == parse(V4)


def test_v41_obeys_rope_parameters():
    text_config = V41["text_config"].copy()
    text_config["rope_parameters"] = text_config.pop("rope_scaling") | {"rope_theta": text_config.pop("rope_theta")}
    assert parse(V41 | {"text_config": text_config}) == parse(V41)


def test_a_null_in_text_config_does_not_hide_the_top_level_key():
    assert parse(with_key(V41, "text_config.quantization_config", None)).is_quantized


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (TRANSFORMERS_5_LLAMA, {"rope_theta": 77.0}, LLAMA | {"rope_theta": 77.0}),
        (TRANSFORMERS_5_LLAMA, {"rope_scaling": YARN}, LLAMA_YARN | {"rope_theta": 500000.0}),
        (LLAMA_YARN, {"rope_parameters": YARN | {"factor": 2.0}}, with_key(LLAMA_YARN, "rope_scaling.factor", 2.0)),
        (LLAMA_YARN, {"rope_parameters": {"rope_theta": 77.0}}, LLAMA_YARN | {"rope_theta": 77.0}),
        (LLAMA | {"rope_parameters": YARN}, {"rope_scaling": None}, LLAMA),
        (V4, {"rope_scaling": {"factor": 4}}, with_key(V4, "rope_scaling.factor", 4)),
        (V4, {"rope_parameters": YARN}, V4 | {"rope_scaling": YARN}),
        (V4, {"rope_parameters": {"main": {"rope_theta": 77.0}}}, V4 | {"rope_theta": 77.0}),
        (V4, {"rope_parameters": {"compress": {"factor": 4}}}, with_key(V4, "rope_scaling.factor", 4)),
        (V4, {"rope_parameters": {"compress": {"rope_type": "default"}}}, V4 | {"rope_scaling": None}),
        (LLAMA | {"original_max_position_embeddings": 2048}, {"rope_scaling": YARN}, LLAMA_YARN),
        (V4 | {"norm_topk_prob": False}, {"norm_topk_prob": True}, V4),
        (V41, {"text_config": {"index_topk": 8}}, FLAT_V41 | {"index_topk": 8}),
        (V41, {"index_topk": 8, "vision_config": {"patch_size": 16}}, FLAT_V41 | {"index_topk": 8}),
    ],
)
def test_an_override_takes_effect_under_any_name_of_its_setting(config, overrides, expected):
    assert parse(config, overrides) == parse(expected)


def test_overrides_of_the_dtypes_take_effect(tmp_path):
    write_config(tmp_path, with_key(V41, "quantization_config.expert_dtype", "fp4") | {"dtype": "bfloat16"})
    overrides = {"torch_dtype": "float32", "expert_dtype": "fp8"}
    loader = ModelLoader(EngineConfig(model=tmp_path, load_format="dummy", hf_overrides=overrides), tmp_path)
    assert loader.checkpoint_dtype == "float32"
    assert loader.manifest["layers.0.ffn.experts.0.w1.weight"].dtype == "F8_E4M3"


@pytest.mark.parametrize(
    ("config", "path", "suggestion"),
    [
        (V4, "num_hiden_layers", "'num_hidden_layers'"),
        (V4, "rope_scaling.facter", "'factor' inside 'rope_scaling'"),
        (V4, "quantization_config.expert_type", "'expert_dtype' inside 'quantization_config'"),
        (V4, "dspark_blocksize", "'dspark_block_size'"),
        (V41, "text_config.num_hiden_layers", "'num_hidden_layers'"),
        (V41, "vision_config.patchsize", "'patch_size' inside 'vision_config'"),
        (LLAMA, "rope_parameters.theta", "'rope_theta' inside 'rope_parameters'"),
        (LLAMA, "max_position_embedding", "'max_position_embeddings'"),
    ],
    ids=show_only_strings,
)
def test_an_unknown_override_suggests_the_nearest_key(config, path, suggestion):
    with pytest.raises(ConfigError, match=rf"'{get_last_key(path)}'.* is neither .*did you mean {suggestion}\?"):
        parse(config, with_key({}, path, 2))


@pytest.mark.parametrize(
    ("config", "key", "max_unaffected_len"),
    [
        (QWEN2 | {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}}, "dual_chunk_attention", 56),
        (LLAMA | {"sliding_window": 50}, "sliding_window", 50),
    ],
)
def test_a_variant_is_accepted_if_max_model_len_is_too_short_for_it_to_matter(
    tmp_path, config, key, max_unaffected_len
):
    def build_loader(max_model_len):
        return ModelLoader(EngineConfig(model=tmp_path, load_format="dummy", max_model_len=max_model_len), tmp_path)

    write_config(tmp_path, config)
    assert build_loader(max_unaffected_len).architecture.attention_window > max_unaffected_len
    for max_model_len in (max_unaffected_len + 1, None):
        with pytest.raises(CheckpointError, match=f"{key}.*max_model_len to at most {max_unaffected_len}"):
            build_loader(max_model_len)


def test_mistral_has_the_window_that_transformers_assumes():
    without_window = {key: value for key, value in MISTRAL.items() if key != "sliding_window"}
    assert parse(without_window).attention_window == AutoConfig.for_model("mistral").sliding_window
    assert parse(MISTRAL | {"sliding_window": None}).attention_window > 1 << 20
