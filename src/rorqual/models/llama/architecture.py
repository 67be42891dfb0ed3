"""The Llama family's implementation of `Architecture`: its manifest, its cache and its sharding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from rorqual.checkpoint.manifest import Manifest, TensorHeader, TensorSpec, linear_specs, norm_spec
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import EngineConfig, SpeculativeConfig
from rorqual.errors import CheckpointError, ConfigError
from rorqual.kv_cache.layout import CacheSpecs, FullCacheSpec, KVCacheLayout, RecordSpec
from rorqual.models.config_keys import KeyRules
from rorqual.models.interface import Drafter, Model
from rorqual.models.llama.config import DEFAULT_MAX_POSITION_EMBEDDINGS, LlamaConfig
from rorqual.models.llama.keys import KEY_RULES, standardize
from rorqual.models.llama.model import LlamaModel
from rorqual.models.validation import parse_config, require, require_divisible
from rorqual.parallel.rank import ParallelRank, Shard

# For each `model_type`, these are the defaults of transformers that differ from those of `LlamaConfig`.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": {"max_position_embeddings": 32768},
}
_DEFAULT_ROPE_THETA = 10000.0
_MAX_KERNEL_HEAD_DIM = 256


class Llama(LlamaConfig):
    """The architecture of `LlamaForCausalLM`, `MistralForCausalLM` and `Qwen2ForCausalLM`."""

    default_block_size: ClassVar[int] = 16
    has_window_rings: ClassVar[bool] = False
    is_quantized: ClassVar[bool] = False
    block_size_multiple: ClassVar[int] = 1
    decoder_reach: ClassVar[int] = 0
    bounded_replay_len: ClassVar[int] = 0
    indexer_shape: ClassVar[None] = None
    drafter_shape: ClassVar[None] = None
    key_rules: ClassVar[KeyRules] = KEY_RULES
    standardize = staticmethod(standardize)

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "Llama":
        """Parses and validates the settings that `standardize` returned, with `model_type` and `max_model_len` set."""
        settings = {**_DEFAULTS[settings["model_type"]], **settings}
        architecture = parse_config({**settings, "rope": _collect_rope_settings(settings)}, cls)

        max_model_len = settings["max_model_len"] or architecture.max_position_embeddings
        architecture._check_windows(settings, max_model_len)
        if settings.get("dual_chunk_attention_config"):
            _check_dual_chunk_attention(settings["dual_chunk_attention_config"], max_model_len)
        return architecture

    def _check_windows(self, settings: Mapping[str, Any], max_model_len: int) -> None:
        """Refuses any use of a sliding window except Mistral's, which applies it in every layer."""
        window_has_effect = self.sliding_window is not None and self.sliding_window < max_model_len
        if self.model_type == "llama" and settings.get("use_sliding_window") is None:
            # transformers applies a Llama's window in its cache but not in its mask, so there is no one right answer.
            require(
                not window_has_effect,
                f"a Llama has no sliding_window: set max_model_len to at most {self.sliding_window}, override the "
                "window with null, or override architectures with MistralForCausalLM to apply it",
            )

        if self.model_type != "mistral":
            allowed_types = ["full_attention"]
        elif window_has_effect:
            allowed_types = ["sliding_attention"]
        else:
            allowed_types = ["full_attention", "sliding_attention"]
        layer_types = settings.get("layer_types") or []
        reason = f"layer_types must all be {allowed_types[0]}"
        require(isinstance(layer_types, list), reason)
        require(all(layer_type in allowed_types for layer_type in layer_types[: self.num_hidden_layers]), reason)

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        table_names = ["model.embed_tokens.weight", "lm_head.weight"]
        if self.tie_word_embeddings:
            # Either name may stand for both tables, and a fine-tuned model may have untied them.
            stored_names = [name for name in table_names if name in headers]
            table_names = stored_names or ["model.embed_tokens.weight"]
        table_shape = (self.vocab_size, self.hidden_size)
        table_spec = TensorSpec("BF16", table_shape, std=self.hidden_size**-0.5, must_be_nonzero=True)

        manifest = dict.fromkeys(table_names, table_spec)
        manifest["model.norm.weight"] = norm_spec(self.hidden_size)
        for layer_idx in range(self.num_hidden_layers):
            manifest |= self._layer_specs(f"model.layers.{layer_idx}")
        return manifest

    def _layer_specs(self, prefix: str) -> Manifest:
        q_size = self.num_attention_heads * self.head_dim
        kv_size = self.num_key_value_heads * self.head_dim
        has_qkv_bias = self.attention_bias or self.model_type == "qwen2"
        return {
            f"{prefix}.input_layernorm.weight": norm_spec(self.hidden_size),
            f"{prefix}.post_attention_layernorm.weight": norm_spec(self.hidden_size),
            **_projection_specs(f"{prefix}.self_attn.q_proj", q_size, self.hidden_size, has_qkv_bias),
            **_projection_specs(f"{prefix}.self_attn.k_proj", kv_size, self.hidden_size, has_qkv_bias),
            **_projection_specs(f"{prefix}.self_attn.v_proj", kv_size, self.hidden_size, has_qkv_bias),
            **_projection_specs(f"{prefix}.self_attn.o_proj", self.hidden_size, q_size, self.attention_bias),
            **_projection_specs(f"{prefix}.mlp.gate_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            **_projection_specs(f"{prefix}.mlp.up_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            **_projection_specs(f"{prefix}.mlp.down_proj", self.hidden_size, self.intermediate_size, self.mlp_bias),
        }

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        return {}

    def cache_specs(self, float_bytes: int, window_multiple: int, num_draft_layers: int = 0) -> CacheSpecs:
        """Caches the keys and values of every token, even if a sliding window will never read some of them again."""
        kv_record = RecordSpec(2 * self.num_key_value_heads * self.head_dim * float_bytes)
        spec = FullCacheSpec(kv_record, tokens_per_record=1)
        return {f"{layer_idx}.kv": spec for layer_idx in range(self.num_hidden_layers)}

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        # The `_values` terms count values in the model's dtype. The constant factors allow for temporary copies.
        residual_values = 4 * self.hidden_size
        attention_values = (2 * self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim
        mlp_values = 3 * self.intermediate_size
        rope_bytes = 8 * self.head_dim
        small_tensor_bytes = 64
        return float_bytes * (residual_values + attention_values + mlp_values) + rope_bytes + small_tensor_bytes

    def build_parallel_rank(self, config: EngineConfig, rank: int) -> ParallelRank:
        return ParallelRank.from_config(config, rank)

    def shard_config(self, parallel_rank: ParallelRank) -> Self:
        """Divides the heads and the MLP. If there are more ranks than KV heads, several ranks hold the same one."""
        if parallel_rank.enable_expert_parallel and parallel_rank.world.num_ranks > 1:
            raise ConfigError("enable_expert_parallel needs a model with experts")

        tp_size = parallel_rank.tp.num_ranks
        divided_sizes = {"num_attention_heads": self.num_attention_heads, "intermediate_size": self.intermediate_size}
        can_replicate_kv_heads = tp_size % self.num_key_value_heads == 0
        if not can_replicate_kv_heads:
            divided_sizes["num_key_value_heads"] = self.num_key_value_heads
        require_divisible("tensor_parallel_size", tp_size, **divided_sizes, vocab_size=self.vocab_size)

        return msgspec.structs.replace(
            self,
            num_attention_heads=self.num_attention_heads // tp_size,
            intermediate_size=self.intermediate_size // tp_size,
            num_key_value_heads=max(self.num_key_value_heads // tp_size, 1),
        )

    def shard_tensor(self, name: str, spec: TensorSpec, parallel_rank: ParallelRank) -> TensorSpec:
        module, parameter = name.split(".")[-2:]
        shard = parallel_rank.tp
        if module.endswith("norm"):
            return spec

        if module in ("o_proj", "down_proj"):
            if parameter == "weight":
                return spec._replace(shard_dim=1, shard=shard)
            # An all-reduce adds up the ranks' outputs, so only one rank adds the bias.
            return spec._replace(is_loaded=shard.rank == 0)

        num_kv_heads = self.num_key_value_heads
        if module in ("k_proj", "v_proj") and shard.num_ranks > num_kv_heads:
            kv_head_idx = shard.rank * num_kv_heads // shard.num_ranks
            shard = Shard(kv_head_idx, num_kv_heads)
        return spec._replace(shard_dim=0, shard=shard)

    def check_kernel_support(self) -> None:
        if self.head_dim > _MAX_KERNEL_HEAD_DIM:
            raise ConfigError(
                f"the GPU kernels take a head_dim of at most {_MAX_KERNEL_HEAD_DIM}, not {self.head_dim}; use the CPU"
            )

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        return LlamaModel(self, weights, layout)

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        raise ConfigError("a Llama-family checkpoint has no drafter; use ngram")


def _projection_specs(name: str, out_features: int, in_features: int, has_bias: bool) -> Manifest:
    specs = linear_specs(name, out_features, in_features)
    if has_bias:
        specs[f"{name}.bias"] = TensorSpec("BF16", (out_features,), std=0.1)
    return specs


def _collect_rope_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `RopeConfig`, from `rope_scaling` and the top level of config.json."""
    rope_scaling = settings["rope_scaling"] or {}
    if "rope_type" not in rope_scaling:
        require(rope_scaling.get("factor", 1) == 1, "rope_scaling has a factor but no rope_type")
    elif rope_scaling["rope_type"] in ("linear", "llama3", "yarn"):
        require("factor" in rope_scaling, "rope_scaling needs a factor")

    rope_theta = settings.get("rope_theta")
    return {
        "rope_type": "default",
        "rope_theta": _DEFAULT_ROPE_THETA if rope_theta is None else rope_theta,
        "original_max_position_embeddings": settings.get("max_position_embeddings") or DEFAULT_MAX_POSITION_EMBEDDINGS,
        **rope_scaling,
    }


def _check_dual_chunk_attention(dual_chunk_config: Any, max_model_len: int) -> None:
    """Accepts Qwen2.5-1M's dual chunk attention only if no sequence leaves its first chunk, where it has no effect."""
    unsupported = "this engine does not implement dual_chunk_attention_config"
    options = dual_chunk_config if isinstance(dual_chunk_config, dict) else {}
    chunk_size = options.get("chunk_size")
    local_size = options.get("local_size")
    # Beyond this length, the attention scores are scaled too.
    original_len = options.get("original_max_position_embeddings") or chunk_size
    if not (isinstance(chunk_size, int) and isinstance(local_size, int) and isinstance(original_len, int)):
        raise CheckpointError(f"config.json is not supported: {unsupported}")
    require(not options.get("sparse_attention_enabled"), f"{unsupported}.sparse_attention_enabled")

    max_unaffected_len = min(chunk_size - local_size, original_len)
    require(
        max_model_len <= max_unaffected_len,
        f"{unsupported}: set max_model_len to at most {max_unaffected_len}, up to which it changes nothing",
    )
