"""The rules for the keys of config.json that DeepSeek V4 and V4.1 share, and their other spellings."""

from collections.abc import Collection, Mapping
from typing import Any

from rorqual.models.config_keys import FOREIGN_KEYS, KeyRules, SupportedValues, require_same
from rorqual.models.deepseek.config import DeepseekConfig, QuantizationConfig, YarnConfig
from rorqual.models.rope_keys import YARN_VARIANTS, merge_rope_objects, read_rope_object
from rorqual.models.validation import require

_RESTRICTED_KEYS: SupportedValues = {
    **FOREIGN_KEYS,
    "norm_topk_prob": (True,),
    "topk_method": ("noaux_tc",),
    "gate_temp": (1,),
    "n_group": (0, 1),
    "topk_group": (0, 1),
    "first_k_dense_replace": (0,),
    "moe_layer_freq": (1,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (True,),
    "dual_chunk_attention_config": ({},),
    "rope_interleave": (True,),
    "rope_interleaved": (True,),
    "mscale": (),
    "scale_fmt": ("ue8m0",),
    "moe_quant_algo": (),
    # With these keys, vLLM and SGLang reuse one layer's top-k indices in the layers after it.
    "use_index_cache": (False,),
    "index_topk_freq": (1,),
    "index_topk_pattern": (),
}

# DeepSeek's reference code and transformers have other names for some settings. A contradiction in one of these would
# not show in any tensor's shape, so `check_synonyms` looks for it. Each synonym maps to the released key.
_SYNONYMS = {
    "n_activated_experts": "num_experts_per_tok",
    "score_func": "scoring_func",
    "route_scale": "routed_scaling_factor",
    "window_size": "sliding_window",
    "norm_eps": "rms_norm_eps",
    "rope_head_dim": "qk_rope_head_dim",
    "num_local_experts": "n_routed_experts",
}
# These synonyms are top-level keys, and each maps to a key inside `rope_scaling`.
_YARN_SYNONYMS = {
    "rope_factor": "factor",
    "original_seq_len": "original_max_position_embeddings",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
}

_ROPE_RULES = KeyRules(
    read=(*YarnConfig.__struct_fields__, "rope_theta", "partial_rotary_factor"),
    restricted={**YARN_VARIANTS, "attention_factor": (1,)},
    ignored=(),
)
# transformers 5 saves `rope_parameters` either as one RoPE object, or as one for each kind of layer.
_ROPE_PARAMETERS_RULES = KeyRules(
    read=_ROPE_RULES.read,
    restricted=_ROPE_RULES.restricted,
    nested={"main": _ROPE_RULES, "compress": _ROPE_RULES},
)
_QUANTIZATION_RULES = KeyRules(
    read=QuantizationConfig.__struct_fields__,
    restricted={
        "quant_method": ("fp8",),
        "moe_quant_algo": (),
        "scale_fmt": ("ue8m0",),
        "dequantize": (False,),
    },
    # Each weight keeps the format in which it is stored, so lists of the quantized modules add nothing.
    ignored=("modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude_modules"),
)


def build_key_rules(read: Collection[str], restricted: SupportedValues) -> KeyRules:
    """Combines one generation's keys with the rules that both generations share."""
    return KeyRules(
        read=(*read, "partial_rotary_factor"),
        restricted={**_RESTRICTED_KEYS, **restricted},
        nested={
            "rope_scaling": _ROPE_RULES,
            "rope_parameters": _ROPE_PARAMETERS_RULES,
            "quantization_config": _QUANTIZATION_RULES,
        },
    )


def standardize(flat_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with RoPE spelled as in DeepSeek's releases, however transformers has saved it."""
    settings = {key: value for key, value in flat_config.items() if key != "rope_parameters"}
    rope_parameters = read_rope_object(flat_config, "rope_parameters")

    # `main` is for the window-only layers, and `compress` for the layers with compressed entries.
    if "main" in rope_parameters or "compress" in rope_parameters:
        main_rope = read_rope_object(rope_parameters, "main")
        compress_rope = read_rope_object(rope_parameters, "compress")
        _move_rotary_factor(main_rope, settings)
        _move_rotary_factor(compress_rope, settings)
        settings["rope_theta"] = main_rope.pop("rope_theta", settings.get("rope_theta"))
        settings["compress_rope_theta"] = compress_rope.pop("rope_theta", settings.get("compress_rope_theta"))
        is_plain = main_rope in ({}, {"rope_type": "default"})
        require(is_plain, f"rope_parameters.main must be plain RoPE, not {main_rope}")
        rope_parameters = compress_rope

    rope_scaling = merge_rope_objects(settings, rope_parameters)
    _move_rotary_factor(rope_scaling, settings)
    _move_rotary_factor(settings, settings)

    # A single RoPE object may hold a copy of either of the two thetas.
    theta = rope_scaling.pop("rope_theta", None)
    if theta is not None and theta != settings.get("compress_rope_theta"):
        settings.setdefault("rope_theta", theta)
        require_same("the RoPE object's rope_theta", theta, "rope_theta", settings["rope_theta"])
    is_unscaled = not rope_scaling or rope_scaling.get("rope_type") == "default"
    settings["rope_scaling"] = None if is_unscaled else rope_scaling

    # Routing among all of the expert groups is the same as having no groups.
    if settings.get("n_group") == settings.get("topk_group"):
        settings |= {"n_group": None, "topk_group": None}
    return settings


def _move_rotary_factor(source: dict[str, Any], settings: dict[str, Any]) -> None:
    """Removes `partial_rotary_factor` from `source`, and states it in `settings` as `qk_rope_head_dim`."""
    factor = source.pop("partial_rotary_factor", None)
    if factor is None:
        return
    head_dim = settings.get("head_dim")
    if not isinstance(head_dim, int | float) or not 0 < head_dim <= 2**30:
        return  # `parse_config` reports the invalid `head_dim` later.

    require(isinstance(factor, int | float) and 0 < factor <= 1, "partial_rotary_factor must be a fraction")
    rope_dim = round(head_dim * factor)
    if settings.get("qk_rope_head_dim") is None:
        settings["qk_rope_head_dim"] = rope_dim
    require_same("partial_rotary_factor times head_dim", rope_dim, "qk_rope_head_dim", settings["qk_rope_head_dim"])


def check_synonyms(settings: Mapping[str, Any], config: DeepseekConfig) -> None:
    """Refuses a synonym whose value differs from the one that the parsed config has."""
    for synonym, key in _SYNONYMS.items():
        if settings.get(synonym) is not None:
            require_same(synonym, settings[synonym], key, getattr(config, key))
    for synonym, key in _YARN_SYNONYMS.items():
        if settings.get(synonym) is not None:
            require_same(synonym, settings[synonym], f"rope_scaling.{key}", getattr(config.rope_scaling, key, None))
