"""The rules for the keys of DeepSeek V4's config.json, and the translation of transformers' keys into DeepSeek's."""

from collections.abc import Mapping
from typing import Any

from rorqual.models.config_keys import require_same
from rorqual.models.deepseek import keys
from rorqual.models.deepseek_v4.config import CSA_RATIO, HCA_RATIO, DeepseekV4Config
from rorqual.models.validation import require

_COMPRESS_RATES = {"compressed_sparse_attention": CSA_RATIO, "heavily_compressed_attention": HCA_RATIO}
_RATIO_BY_LAYER_TYPE = {"sliding_attention": 0, **_COMPRESS_RATES}
_NUM_DSPARK_LAYERS = 3  # Every release has this many. With any other number, the check of the tensor names fails.

KEY_RULES = keys.build_key_rules(
    read=(*DeepseekV4Config.__struct_fields__, "layer_types", "mlp_layer_types"),
    restricted={
        "compress_rates": (_COMPRESS_RATES,),
        "compress_rate_csa": (CSA_RATIO,),
        "compress_rate_hca": (HCA_RATIO,),
        "vision_n_layers": (0,),  # This refuses V4-Flash-Vision-Exp.
        # These mechanisms belong to V4.1.
        "kv_source_layer_ids": ([],),
        "index_source_layer_ids": ([],),
        "candidate_source_layer_id": (-1,),
        "engram_layer_ids": ([],),
    },
)


def standardize(flat_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings spelled as in DeepSeek's releases, however transformers has saved them."""
    settings = keys.standardize(flat_config)
    _translate_layer_types(settings)
    _translate_mlp_layer_types(settings)
    return settings


def _translate_layer_types(settings: dict[str, Any]) -> None:
    """Replaces transformers' `layer_types` with `compress_ratios`. If both are there, they must agree."""
    layer_types = settings.pop("layer_types", None)
    if not layer_types:
        return
    require(
        isinstance(layer_types, list) and all(str(layer_type) in _RATIO_BY_LAYER_TYPE for layer_type in layer_types),
        f"layer_types must list only {', '.join(_RATIO_BY_LAYER_TYPE)}",
    )

    ratios = [_RATIO_BY_LAYER_TYPE[layer_type] for layer_type in layer_types]
    stored_ratios = settings.get("compress_ratios")
    if isinstance(stored_ratios, list):
        require_same("layer_types", ratios, "compress_ratios", stored_ratios[: len(ratios)])
        return

    # transformers drops the draft layers' ratios, from which `num_draft_layers` is counted.
    if settings.get("dspark_block_size"):
        ratios += [0] * _NUM_DSPARK_LAYERS
    settings["compress_ratios"] = ratios


def _translate_mlp_layer_types(settings: dict[str, Any]) -> None:
    """Replaces transformers' `mlp_layer_types` with `num_hash_layers`. If both are there, they must agree."""
    mlp_types = settings.pop("mlp_layer_types", None)
    if not mlp_types:
        return
    require(isinstance(mlp_types, list), "mlp_layer_types must be a list")
    num_hash_layers = mlp_types.count("hash_moe")
    expected_types = ["hash_moe"] * num_hash_layers + ["moe"] * (len(mlp_types) - num_hash_layers)
    require(mlp_types == expected_types, "mlp_layer_types must list hash_moe layers first, and then only moe layers")

    stored_count = settings.get("num_hash_layers")
    if isinstance(stored_count, int):
        stored_count = min(stored_count, len(mlp_types))
        require_same("the count of hash_moe in mlp_layer_types", num_hash_layers, "num_hash_layers", stored_count)
    else:
        settings["num_hash_layers"] = num_hash_layers
