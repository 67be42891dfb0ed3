"""Which keys of a Llama-family config.json are obeyed, and which are refused."""

from collections.abc import Mapping
from typing import Any

from rorqual.models.config_keys import FOREIGN_KEYS, KeyRules
from rorqual.models.llama.config import LlamaConfig, RopeConfig
from rorqual.models.rope_keys import YARN_VARIANTS, merge_rope_objects, read_rope_object

_ROPE_RULES = KeyRules(
    read=(*RopeConfig.__struct_fields__, "type", "partial_rotary_factor"),
    restricted=YARN_VARIANTS,
    # Multimodal RoPE gives every section the same position in text, so it equals the plain kind.
    ignored=("finetuned", "mrope_section", "mrope_interleaved"),
)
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


def standardize(raw: Mapping[str, Any]) -> dict[str, Any]:
    """With RoPE in transformers 4's spelling, in which an override can change the base and the scaling separately."""
    settings = {key: value for key, value in raw.items() if key != "rope_parameters"}
    rope = merge_rope_objects(raw, read_rope_object(raw, "rope_parameters"))
    for key in "rope_theta", "partial_rotary_factor":
        if key in rope:
            settings[key] = rope.pop(key)
    # In transformers this one key at the top level takes precedence over its twin in the object.
    if rope and (original := settings.pop("original_max_position_embeddings", None)):
        rope["original_max_position_embeddings"] = original
    return settings | {"rope_scaling": rope or None}
