"""Finds the model family of a config.json, applies the user's `hf_overrides`, and parses it into an architecture."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rorqual.errors import CheckpointError
from rorqual.models.config_keys import check_keys, check_overrides, require_same
from rorqual.models.deepseek_v4 import DeepseekV4
from rorqual.models.deepseek_v41 import DeepseekV41
from rorqual.models.interface import Architecture
from rorqual.models.llama import Llama

# Besides implementing `Architecture`, a family has `key_rules`, `standardize` and `from_json`.
Family = type[DeepseekV4] | type[DeepseekV41] | type[Llama]


class _RegistryEntry(NamedTuple):
    model_type: str
    family: Family


# The keys are the names that `architectures` has in config.json.
_REGISTRY = {
    "DeepseekV4ForCausalLM": _RegistryEntry("deepseek_v4", DeepseekV4),
    "DeepseekV41ForCausalLM": _RegistryEntry("deepseek_v41", DeepseekV41),
    "LlamaForCausalLM": _RegistryEntry("llama", Llama),
    "MistralForCausalLM": _RegistryEntry("mistral", Llama),
    "Qwen2ForCausalLM": _RegistryEntry("qwen2", Llama),
}

# The loader reads these keys for every family. Outside `text_config` they may describe the multimodal model around it.
_COMMON_KEYS = ("architectures", "model_type", "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
_ROPE_TYPE_KEYS = {"type", "rope_type"}
_ORIGINAL_LEN_KEY = "original_max_position_embeddings"


def read_architecture(raw_config: Mapping[str, Any], max_model_len: int | None = None) -> Architecture:
    """Validates the contents of a config.json, and returns its architecture.

    Given the user's `max_model_len`, a family may accept an unsupported variant that affects only longer sequences.
    """
    model_type, family = _find_family(flatten_text_config(raw_config))
    settings = family.standardize(_check_and_flatten(raw_config, family))
    check_keys(settings, family.key_rules)
    return family.from_json(settings | {"model_type": model_type, "max_model_len": max_model_len})


def apply_overrides(raw_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the file's settings with `hf_overrides` applied, and with `text_config` flattened.

    An override replaces a setting under whichever of its names the file uses.
    """
    family = _find_family(flatten_text_config(raw_config) | flatten_text_config(overrides)).family
    flat_config = _check_and_flatten(raw_config, family)
    changes = _check_and_flatten(overrides, family)
    check_overrides(changes, dict.fromkeys(_COMMON_KEYS) | flat_config, family.key_rules)
    settings = family.standardize(flat_config)

    # Each block below removes or updates a key of the file that would take precedence over the override.
    if "torch_dtype" in changes:
        settings.pop("dtype", None)

    quantization = settings.get("quantization_config")
    if "expert_dtype" in changes and isinstance(quantization, dict):
        quantization = quantization | {"expert_dtype": changes["expert_dtype"]}
        settings["quantization_config"] = quantization
    if "quantization_config" in changes:
        changes["quantization_config"] = _merge_object(quantization, changes["quantization_config"], {"quant_method"})

    rope_scaling = settings.get("rope_scaling")
    for key in changes.keys() & {"rope_scaling", "rope_parameters"}:
        if isinstance(changes[key], dict) and _ORIGINAL_LEN_KEY in changes[key]:
            settings.pop(_ORIGINAL_LEN_KEY, None)
        changes[key] = _merge_rope(rope_scaling, changes[key])
        settings.pop("rope_scaling", None)
    return settings | changes


def _merge_object(stored: Any, override: Any, type_keys: set[str]) -> Any:
    """Applies an override to a JSON object of the file.

    An override that is empty, or that names its type by one of `type_keys`, replaces the object. Any other changes only
    the keys that it has.
    """
    if not isinstance(stored, dict) or not isinstance(override, dict):
        return override
    if not override or type_keys & override.keys():
        return override
    return stored | override


def _merge_rope(rope_scaling: Any, override: Any) -> Any:
    """Applies an override to the file's `rope_scaling`.

    transformers splits V4's RoPE into the objects `main` and `compress`, and `rope_scaling` belongs to the second.
    """
    if isinstance(override, dict) and override.keys() & {"main", "compress"}:
        compress_override = override.get("compress", rope_scaling)
        return override | {"compress": _merge_object(rope_scaling, compress_override, _ROPE_TYPE_KEYS)}
    return _merge_object(rope_scaling, override, _ROPE_TYPE_KEYS)


def flatten_text_config(raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the keys of `text_config`, where a multimodal model keeps its text settings, to the top level.

    They replace the top-level keys of the same name, unless they are null.
    """
    flat_config = {key: value for key, value in raw_config.items() if key != "text_config"}
    for key, value in _get_text_config(raw_config).items():
        if value is not None or key not in flat_config:
            flat_config[key] = value
    return flat_config


def _get_text_config(raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `text_config` without its `model_type`, since the outer one identifies the family."""
    text_config = raw_config.get("text_config")
    if text_config is None:
        return {}
    if not isinstance(text_config, dict):
        raise CheckpointError("config.json is invalid: text_config must be an object")
    return {key: value for key, value in text_config.items() if key != "model_type"}


def _check_and_flatten(raw_config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Flattens `text_config`, and refuses a setting that has one value inside it and another at the top level."""
    family_keys = {path[0] for path in family.key_rules.iter_paths()} - set(_COMMON_KEYS)
    for key, value in _get_text_config(raw_config).items():
        if key in family_keys and value is not None and raw_config.get(key) is not None:
            require_same(key, raw_config[key], f"text_config.{key}", value)
    return flatten_text_config(raw_config)


def _find_family(flat_config: Mapping[str, Any]) -> _RegistryEntry:
    """Looks up the first name in `architectures` or, if there is none, the `model_type`."""
    architectures = flat_config.get("architectures")
    if architectures:
        name = str(architectures[0] if isinstance(architectures, list) else architectures)
    else:
        model_type = flat_config.get("model_type")
        matching_names = [name for name, entry in _REGISTRY.items() if entry.model_type == model_type]
        name = matching_names[0] if matching_names else str(model_type)

    if name not in _REGISTRY:
        raise CheckpointError(f"unknown architecture {name!r} in config.json; supported: {', '.join(_REGISTRY)}")
    return _REGISTRY[name]
