"""The keys that only V4's config.json has, and those that transformers writes in their place."""

from collections.abc import Mapping
from typing import Any

from rorqual.models.config_keys import require_same
from rorqual.models.deepseek import keys as shared
from rorqual.models.deepseek_v4.config import CSA_RATIO, DeepseekV4Config
from rorqual.models.interface import require

_COMPRESS_RATES = {"compressed_sparse_attention": CSA_RATIO, "heavily_compressed_attention": 128}
_RATIO_BY_LAYER_TYPE = {"sliding_attention": 0, **_COMPRESS_RATES}
_NUM_DSPARK_LAYERS = 3  # in every release; the check of the tensors' names refuses any other number

KEY_RULES = shared.build_key_rules(
    read=(*DeepseekV4Config.__struct_fields__, "layer_types", "mlp_layer_types"),
    restricted={
        "compress_rates": (_COMPRESS_RATES,),
        "compress_rate_csa": (CSA_RATIO,),
        "compress_rate_hca": (128,),
        "vision_n_layers": (0,),  # V4-Flash-Vision-Exp
        # V4.1's mechanisms.
        "kv_source_layer_ids": ([],),
        "index_source_layer_ids": ([],),
        "candidate_source_layer_id": (-1,),
        "engram_layer_ids": ([],),
    },
)


def standardize(raw: Mapping[str, Any]) -> dict[str, Any]:
    """In the spelling of DeepSeek's releases."""
    settings = shared.standardize(raw)
    if kinds := settings.pop("layer_types", None):
        known = isinstance(kinds, list) and all(str(kind) in _RATIO_BY_LAYER_TYPE for kind in kinds)
        require(known, f"layer_types must list only {', '.join(_RATIO_BY_LAYER_TYPE)}")
        ratios = [_RATIO_BY_LAYER_TYPE[kind] for kind in kinds]
        if isinstance(given := settings.get("compress_ratios"), list):
            require_same("layer_types", ratios, "compress_ratios", given[: len(ratios)])
        else:  # transformers drops the draft blocks' entries, by which DSpark's stages are counted
            settings["compress_ratios"] = ratios + [0] * (
                _NUM_DSPARK_LAYERS if settings.get("dspark_block_size") else 0
            )

    if kinds := settings.pop("mlp_layer_types", None):
        require(isinstance(kinds, list), "mlp_layer_types must be a list")
        hashed = kinds.count("hash_moe")
        in_order = kinds == ["hash_moe"] * hashed + ["moe"] * (len(kinds) - hashed)
        require(in_order, "mlp_layer_types must be some hash_moe layers, and then moe ones")
        if isinstance(given := settings.get("num_hash_layers"), int):
            require_same("the hash_moe in mlp_layer_types", hashed, "num_hash_layers", min(given, len(kinds)))
        else:
            settings["num_hash_layers"] = hashed
    return settings
