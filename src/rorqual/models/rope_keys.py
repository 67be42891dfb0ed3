"""Reads the RoPE settings of a config.json in either of their spellings.

transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 writes one object, `rope_parameters`.
"""

from collections.abc import Mapping
from typing import Any

from rorqual.models.config_keys import SupportedValues, require_same
from rorqual.models.validation import require

# These keys select variants of YaRN in transformers, vLLM and DeepSeek V3. Only their neutral values are implemented.
YARN_VARIANTS: SupportedValues = {
    "mscale": (),
    "mscale_all_dim": (0,),
    "truncate": (True,),
    "attn_factor": (1,),
    "extrapolation_factor": (1,),
    "apply_yarn_scaling": (True,),
}


def read_rope_object(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Returns a copy of the object at `key`, without its nulls and with the older key `type` renamed to `rope_type`."""
    stored = settings.get(key) or {}
    require(isinstance(stored, dict), f"{key} must be an object")
    rope = {name: value for name, value in stored.items() if value is not None}

    if "type" in rope:
        legacy_type = rope.pop("type")
        rope.setdefault("rope_type", legacy_type)
        # Qwen2-VL's text models keep `type: mrope` beside the `rope_type` that they use.
        if legacy_type != "mrope":
            require_same(f"{key}.type", legacy_type, f"{key}.rope_type", rope["rope_type"])
    return rope


def merge_rope_objects(settings: Mapping[str, Any], rope_parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns the `rope_scaling` of the settings or, if they have none, `rope_parameters`.

    If there are both, `rope_parameters` may only repeat values from `rope_scaling` or from the top level.
    """
    rope_scaling = read_rope_object(settings, "rope_scaling")
    if not rope_scaling:
        return rope_parameters

    for key, value in rope_parameters.items():
        if key == "rope_type" and value == "default":
            continue
        value_elsewhere = rope_scaling.get(key, settings.get(key))
        require_same(f"rope_parameters.{key}", value, f"rope_scaling.{key}", value_elsewhere)
    return rope_scaling
