"""From config.json and the user's overrides to an architecture."""

from collections.abc import Mapping
from typing import Any

from rorqual.errors import CheckpointError
from rorqual.models.config_keys import check_keys, check_overrides, require_same
from rorqual.models.deepseek_v4 import DeepseekV4
from rorqual.models.deepseek_v41 import DeepseekV41
from rorqual.models.interface import Architecture
from rorqual.models.llama import Llama

Family = type[DeepseekV4] | type[DeepseekV41] | type[Llama]

_FAMILIES: dict[str, tuple[str, Family]] = {
    "DeepseekV4ForCausalLM": ("deepseek_v4", DeepseekV4),
    "DeepseekV41ForCausalLM": ("deepseek_v41", DeepseekV41),
    "LlamaForCausalLM": ("llama", Llama),
    "MistralForCausalLM": ("mistral", Llama),
    "Qwen2ForCausalLM": ("qwen2", Llama),
}
# The loader reads these for every family. Beside `text_config` they may also describe the model that wraps it.
_COMMON_KEYS = ("architectures", "model_type", "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
_ROPE_TYPE_KEYS = {"type", "rope_type"}
_ORIGINAL_LEN_KEY = "original_max_position_embeddings"


def read_architecture(raw: Mapping[str, Any], max_model_len: int | None = None) -> Architecture:
    """With the user's `max_model_len`, a family may accept a variant that only a longer sequence would reveal."""
    model_type, family = _find_family(flatten_text_config(raw))
    settings = family.standardize(_check_and_flatten(raw, family))
    check_keys(settings, family.key_rules)
    return family.from_json(settings | {"model_type": model_type, "max_model_len": max_model_len})


def apply_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The file's settings, flat. An override replaces a setting under whichever of its names the file uses."""
    _, family = _find_family(flatten_text_config(stored) | flatten_text_config(overrides))
    stored, changes = _check_and_flatten(stored, family), _check_and_flatten(overrides, family)
    check_overrides(changes, dict.fromkeys(_COMMON_KEYS) | stored, family.key_rules)
    settings = family.standardize(stored)

    if "torch_dtype" in changes:
        settings.pop("dtype", None)

    quantization = settings.get("quantization_config")
    if "expert_dtype" in changes and isinstance(quantization, dict):
        quantization = settings["quantization_config"] = quantization | {"expert_dtype": changes["expert_dtype"]}
    if "quantization_config" in changes:
        changes["quantization_config"] = _merge_object(quantization, changes["quantization_config"], {"quant_method"})

    scaling = settings.get("rope_scaling")
    for key in changes.keys() & {"rope_scaling", "rope_parameters"}:
        if isinstance(changes[key], dict) and _ORIGINAL_LEN_KEY in changes[key]:
            settings.pop(_ORIGINAL_LEN_KEY, None)  # The file's twin at the top level would take precedence.
        changes[key] = _merge_rope(scaling, changes[key])
        settings.pop("rope_scaling", None)
    return settings | changes


def _merge_object(old: Any, new: Any, kind_keys: set[str]) -> Any:
    """An object that names its kind replaces the old one. Any other changes only the keys that it has."""
    is_partial = isinstance(new, dict) and new and not kind_keys & new.keys()
    return old | new if is_partial and isinstance(old, dict) else new


def _merge_rope(scaling: Any, new: Any) -> Any:
    """transformers splits V4's RoPE into `main` and `compress`, and the file's `scaling` belongs to the second."""
    if isinstance(new, dict) and new.keys() & {"main", "compress"}:
        return new | {"compress": _merge_object(scaling, new.get("compress", scaling), _ROPE_TYPE_KEYS)}
    return _merge_object(scaling, new, _ROPE_TYPE_KEYS)


def flatten_text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A model with vision keeps its text keys in `text_config`. An override may name them with or without it."""
    outer = {key: value for key, value in raw.items() if key != "text_config"}
    return outer | {key: value for key, value in _get_text_config(raw).items() if value is not None or key not in outer}


def _get_text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    text = raw.get("text_config")
    if text is not None and not isinstance(text, dict):
        raise CheckpointError("config.json is invalid: text_config must be an object")
    return {key: value for key, value in (text or {}).items() if key != "model_type"}


def _check_and_flatten(raw: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Refuses a setting that has one value inside `text_config` and another beside it."""
    known = {path[0] for path in family.key_rules.iter_paths()} - {*_COMMON_KEYS}
    for key, value in _get_text_config(raw).items():
        if key in known and value is not None and raw.get(key) is not None:
            require_same(key, raw[key], f"text_config.{key}", value)
    return flatten_text_config(raw)


def _find_family(raw: Mapping[str, Any]) -> tuple[str, Family]:
    names = raw.get("architectures") or [name for name, (kind, _) in _FAMILIES.items() if kind == raw.get("model_type")]
    name = str(names[0] if isinstance(names, list) and names else names or raw.get("model_type"))
    if name not in _FAMILIES:
        raise CheckpointError(f"unknown architecture {name!r} in config.json; supported: {', '.join(_FAMILIES)}")
    return _FAMILIES[name]
