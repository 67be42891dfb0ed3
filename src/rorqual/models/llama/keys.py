"""The rules for the keys of a Llama-family config.json, and their other spellings."""

from collections.abc import Mapping
from typing import Any

from rorqual.models.config_keys import FOREIGN_KEYS, KeyRules
from rorqual.models.llama.config import LlamaConfig, RopeConfig
from rorqual.models.rope_keys import YARN_VARIANTS, merge_rope_objects, read_rope_object

_ROPE_RULES = KeyRules(
    read=(*RopeConfig.__struct_fields__, "type", "partial_rotary_factor"),
    restricted=YARN_VARIANTS,
    # For text, multimodal RoPE gives every section the same position, so it equals plain RoPE.
    ignored=("finetuned", "mrope_section", "mrope_interleaved"),
)
# The field `rope` is built from other keys, and is not a key of config.json itself.
_FIELDS = [name for name in LlamaConfig.__struct_fields__ if name != "rope"]

KEY_RULES = KeyRules(
    read=(*_FIELDS, "rope_theta", "original_max_position_embeddings", "layer_types", "dual_chunk_attention_config"),
    restricted={
        **FOREIGN_KEYS,
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "rope_interleave": (False,),
        "rope_traditional": (False,),
        "swiglu_limit": (0,),
    },
    nested={"rope_scaling": _ROPE_RULES, "rope_parameters": _ROPE_RULES},
)


def standardize(flat_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with RoPE spelled as in transformers 4.

    In that spelling, an override can change `rope_theta` and `rope_scaling` separately.
    """
    settings = {key: value for key, value in flat_config.items() if key != "rope_parameters"}
    rope_scaling = merge_rope_objects(flat_config, read_rope_object(flat_config, "rope_parameters"))
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope_scaling:
            settings[key] = rope_scaling.pop(key)

    # For this one key, transformers prefers the top-level value to the one in the RoPE object.
    if rope_scaling:
        original_len = settings.pop("original_max_position_embeddings", None)
        if original_len:
            rope_scaling["original_max_position_embeddings"] = original_len
    return settings | {"rope_scaling": rope_scaling or None}
