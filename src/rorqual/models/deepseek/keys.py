"""Which keys of either generation's config.json are obeyed, and which are refused."""

from collections.abc import Collection, Mapping
from typing import Any

from rorqual.models.config_keys import FOREIGN_KEYS, KeyRules, SupportedValues, require_same
from rorqual.models.deepseek.config import DeepseekConfig, QuantizationConfig, YarnConfig
from rorqual.models.interface import require
from rorqual.models.rope_keys import YARN_VARIANTS, merge_rope_objects, read_rope_object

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
    # vLLM's and SGLang's reuse of one layer's picks in the next ones.
    "use_index_cache": (False,),
    "index_topk_freq": (1,),
    "index_topk_pattern": (),
}
# Names that DeepSeek's reference code or transformers gives to settings which no tensor's shape would reveal.
_SYNONYMS = {
    "n_activated_experts": "num_experts_per_tok",
    "score_func": "scoring_func",
    "route_scale": "routed_scaling_factor",
    "window_size": "sliding_window",
    "norm_eps": "rms_norm_eps",
    "rope_head_dim": "qk_rope_head_dim",
    "num_local_experts": "n_routed_experts",
}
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
_QUANTIZATION_RULES = KeyRules(
    read=QuantizationConfig.__struct_fields__,
    restricted={
        "quant_method": ("fp8",),
        "moe_quant_algo": (),
        "scale_fmt": ("ue8m0",),
        "dequantize": (False,),
    },
    # Each weight is taken in the format in which it is stored, so lists of what is quantised add nothing.
    ignored=("modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude_modules"),
)


def build_key_rules(read: Collection[str], restricted: SupportedValues) -> KeyRules:
    """The keys of both generations, with those of one."""
    by_layer_kind = KeyRules(
        read=_ROPE_RULES.read, restricted=_ROPE_RULES.restricted, nested={"main": _ROPE_RULES, "compress": _ROPE_RULES}
    )
    return KeyRules(
        read=(*read, "partial_rotary_factor"),
        restricted={**_RESTRICTED_KEYS, **restricted},
        nested={
            "rope_scaling": _ROPE_RULES,
            "rope_parameters": by_layer_kind,
            "quantization_config": _QUANTIZATION_RULES,
        },
    )


def standardize(raw: Mapping[str, Any]) -> dict[str, Any]:
    """With RoPE spelled as in DeepSeek's releases, whichever way transformers has saved it."""
    settings = {key: value for key, value in raw.items() if key != "rope_parameters"}
    parameters = read_rope_object(raw, "rope_parameters")
    if "main" in parameters or "compress" in parameters:
        main, parameters = read_rope_object(parameters, "main"), read_rope_object(parameters, "compress")
        _move_rotary_factor(settings, main)
        _move_rotary_factor(settings, parameters)
        for key, rope in ("rope_theta", main), ("compress_rope_theta", parameters):
            settings[key] = rope.pop("rope_theta", settings.get(key))
        require(main in ({}, {"rope_type": "default"}), f"rope_parameters.main must be plain RoPE, not {main}")

    scaling = merge_rope_objects(settings, parameters)
    _move_rotary_factor(settings, scaling)
    _move_rotary_factor(settings, settings)
    # A flat object holds a copy of one of the two bases.
    base = scaling.pop("rope_theta", None)
    if base is not None and base != settings.get("compress_rope_theta"):
        require_same("the RoPE object's rope_theta", base, "rope_theta", settings.setdefault("rope_theta", base))
    settings["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling or None

    if settings.get("n_group") == settings.get("topk_group"):  # choosing every group is the same as having none
        settings |= {"n_group": None, "topk_group": None}
    return settings


def _move_rotary_factor(settings: dict[str, Any], holder: dict[str, Any]) -> None:
    """Moves `partial_rotary_factor` out of the holder, and into the settings as `qk_rope_head_dim`."""
    share, head = holder.pop("partial_rotary_factor", None), settings.get("head_dim")
    if share is None or not isinstance(head, int | float) or not 0 < head <= 2**30:
        return  # a bad head_dim is named when it is parsed
    require(isinstance(share, int | float) and 0 < share <= 1, "partial_rotary_factor must be a fraction")
    if settings.get("qk_rope_head_dim") is None:
        settings["qk_rope_head_dim"] = round(head * share)
    width = settings["qk_rope_head_dim"]
    require_same("partial_rotary_factor times head_dim", round(head * share), "qk_rope_head_dim", width)


def check_synonyms(raw: Mapping[str, Any], config: DeepseekConfig) -> None:
    for synonym, key in _SYNONYMS.items():
        if raw.get(synonym) is not None:
            require_same(synonym, raw[synonym], key, getattr(config, key))
    for synonym, key in _YARN_SYNONYMS.items():
        if raw.get(synonym) is not None:
            require_same(synonym, raw[synonym], f"rope_scaling.{key}", getattr(config.rope_scaling, key, None))
