"""RoPE in config.json: transformers 4 wrote `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""

from collections.abc import Mapping
from typing import Any

from rorqual.models.config_keys import SupportedValues, require_same
from rorqual.models.interface import require

# YaRN's variants in transformers, vLLM and DeepSeek V3.
YARN_VARIANTS: SupportedValues = {
    "mscale": (),
    "mscale_all_dim": (0,),
    "truncate": (True,),
    "attn_factor": (1,),
    "extrapolation_factor": (1,),
    "apply_yarn_scaling": (True,),
}


def read_rope_object(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A copy that is free of nulls, and that gives its kind as `rope_type` if it gives one."""
    given = raw.get(key) or {}
    require(isinstance(given, dict), f"{key} must be an object")
    rope = {name: value for name, value in given.items() if value is not None}
    if "type" in rope:
        kind = rope.pop("type")
        rope.setdefault("rope_type", kind)
        if kind != "mrope":  # Qwen2-VL's text models keep this name beside the kind that they use.
            require_same(f"{key}.type", kind, f"{key}.rope_type", rope["rope_type"])
    return rope


def merge_rope_objects(raw: Mapping[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """`rope_scaling` or else the flat `parameters`. If both are given, the second may add nothing to the first."""
    scaling = read_rope_object(raw, "rope_scaling")
    if not scaling:
        return parameters
    for key, value in parameters.items():
        if (key, value) != ("rope_type", "default"):
            require_same(f"rope_parameters.{key}", value, f"rope_scaling.{key}", scaling.get(key, raw.get(key)))
    return scaling
