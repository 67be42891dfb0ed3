"""What a Llama stores: its tensors and its cache."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from rorqual.checkpoint.manifest import Manifest, TensorHeader, TensorSpec, linear_specs, norm_spec
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import EngineConfig, SpeculativeConfig
from rorqual.errors import CheckpointError, ConfigError
from rorqual.kv_cache.layout import CacheSpecs, FullCacheSpec, KVCacheLayout, RecordSpec
from rorqual.models.config_keys import KeyRules
from rorqual.models.interface import Drafter, Model, parse_config, require, require_divisible
from rorqual.models.llama.config import LlamaConfig
from rorqual.models.llama.keys import KEY_RULES, standardize
from rorqual.models.llama.model import LlamaModel
from rorqual.parallel.rank import ParallelRank, Shard

# What transformers assumes for an absent key, where that differs from Llama's default.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": {"max_position_embeddings": 32768},
}


class Llama(LlamaConfig):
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
    def from_json(cls, raw: Mapping[str, Any]) -> "Llama":
        raw = {**_DEFAULTS[raw["model_type"]], **raw}
        scaling = raw["rope_scaling"] or {}
        require("rope_type" in scaling or scaling.get("factor", 1) == 1, "rope_scaling has a factor but no rope_type")
        scales = scaling.get("rope_type") in ("linear", "llama3", "yarn")
        require("factor" in scaling or not scales, "rope_scaling needs a factor")
        rope = {
            "rope_type": "default",
            "rope_theta": 10000.0 if raw.get("rope_theta") is None else raw["rope_theta"],
            "original_max_position_embeddings": raw.get("max_position_embeddings") or 2048,
        }
        architecture = parse_config({**raw, "rope": rope | scaling}, cls)
        longest = raw["max_model_len"] or architecture.max_position_embeddings
        architecture._check_windows(raw, longest)
        if raw.get("dual_chunk_attention_config"):
            _check_dual_chunk_attention(raw["dual_chunk_attention_config"], longest)
        return architecture

    def _check_windows(self, raw: Mapping[str, Any], longest: int) -> None:
        """All of Mistral's layers slide if it has a window, and no layer of the other families does."""
        limits = self.sliding_window is not None and self.sliding_window < longest
        if self.model_type == "llama" and raw.get("use_sliding_window") is None:
            # transformers applies such a window in its cache but not in its mask, so there is no one right answer.
            advice = (
                f"set max_model_len to at most {self.sliding_window}, override the window with null, "
                "or override architectures with MistralForCausalLM to apply it"
            )
            require(not limits, f"a Llama has no sliding_window: {advice}")
        kinds = raw.get("layer_types") or []
        allowed = ["sliding_attention" if self.model_type == "mistral" and limits else "full_attention"]
        if self.model_type == "mistral" and not limits:
            allowed.append("sliding_attention")
        fits = isinstance(kinds, list) and all(kind in allowed for kind in kinds[: self.num_hidden_layers])
        require(fits, f"layer_types must all be {allowed[0]}")

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        input_bias = self.attention_bias or self.model_type == "qwen2"
        projections = {
            "self_attn.q_proj": (queries, hidden, input_bias),
            "self_attn.k_proj": (keys, hidden, input_bias),
            "self_attn.v_proj": (keys, hidden, input_bias),
            "self_attn.o_proj": (hidden, queries, self.attention_bias),
            "mlp.gate_proj": (inner, hidden, self.mlp_bias),
            "mlp.up_proj": (inner, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, inner, self.mlp_bias),
        }
        table = TensorSpec("BF16", (self.vocab_size, hidden), std=hidden**-0.5, must_be_nonzero=True)
        tables = ["model.embed_tokens.weight", "lm_head.weight"]
        if self.tie_word_embeddings:  # either may stand for both, and a fine-tune may have untied them
            tables = [name for name in tables if name in headers] or tables[:1]
        specs = dict.fromkeys(tables, table) | {"model.norm.weight": norm_spec(hidden)}
        for layer in range(self.num_hidden_layers):
            prefix = f"model.layers.{layer}"
            for name in "input_layernorm", "post_attention_layernorm":
                specs[f"{prefix}.{name}.weight"] = norm_spec(hidden)
            for name, (rows, columns, biased) in projections.items():
                specs |= linear_specs(f"{prefix}.{name}", rows, columns)
                if biased:
                    specs[f"{prefix}.{name}.bias"] = TensorSpec("BF16", (rows,), std=0.1)
        return specs

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        return {}

    def cache_specs(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> CacheSpecs:
        record = RecordSpec(2 * self.num_key_value_heads * self.head_dim * float_bytes)
        return {f"{layer}.kv": FullCacheSpec(record, 1) for layer in range(self.num_hidden_layers)}

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        attention = (2 * self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim
        return float_bytes * (4 * self.hidden_size + attention + 3 * self.intermediate_size) + 8 * self.head_dim + 64

    def build_parallel_rank(self, config: EngineConfig, rank: int) -> ParallelRank:
        return ParallelRank.from_config(config, rank)

    def shard_config(self, place: ParallelRank) -> Self:
        """If there are more ranks than KV heads, several hold the same one."""
        ranks, kv_heads = place.tp.num_ranks, self.num_key_value_heads
        if place.enable_expert_parallel and place.world.num_ranks > 1:
            raise ConfigError("enable_expert_parallel needs a model with experts")
        sizes = {"num_attention_heads": self.num_attention_heads, "intermediate_size": self.intermediate_size}
        shared = {"num_key_value_heads": kv_heads} if ranks % kv_heads else {}
        require_divisible("tensor_parallel_size", ranks, **sizes, **shared, vocab_size=self.vocab_size)
        divided = {key: size // ranks for key, size in sizes.items()}
        return replace(self, **divided, num_key_value_heads=max(kv_heads // ranks, 1))

    def shard_tensor(self, name: str, spec: TensorSpec, place: ParallelRank) -> TensorSpec:
        (*_, module, kind), part = name.split("."), place.tp
        if module in ("o_proj", "down_proj"):  # the ranks' outputs are summed, so only one adds the bias
            return spec._replace(shard=(1, part)) if kind == "weight" else spec._replace(is_loaded=part.rank == 0)
        if module in ("k_proj", "v_proj") and part.num_ranks > self.num_key_value_heads:
            part = Shard(part.rank * self.num_key_value_heads // part.num_ranks, self.num_key_value_heads)
        return spec if module.endswith("norm") else spec._replace(shard=(0, part))

    def check_kernel_support(self) -> None:
        if self.head_dim > 256:
            raise ConfigError(f"the GPU kernels take a head_dim of at most 256, not {self.head_dim}; use the CPU")

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        return LlamaModel(self, weights, layout)

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        raise ConfigError("a Llama-family checkpoint has no drafter; use ngram")


def _check_dual_chunk_attention(chunks: Any, longest: int) -> None:
    """Qwen2.5-1M's dual chunk attention equals plain attention on a sequence that fits in its first chunk."""
    key = "dual_chunk_attention_config"
    sizes = chunks if isinstance(chunks, dict) else {}
    chunk, local = sizes.get("chunk_size"), sizes.get("local_size")
    original = sizes.get("original_max_position_embeddings") or chunk  # Beyond it, the scores are scaled too.
    unsupported = f"this engine does not implement {key}"
    if not (isinstance(chunk, int) and isinstance(local, int) and isinstance(original, int)):
        raise CheckpointError(f"config.json is not supported: {unsupported}")
    require(not sizes.get("sparse_attention_enabled"), f"{unsupported}.sparse_attention_enabled")
    plain = min(chunk - local, original)
    require(longest <= plain, f"{unsupported}: set max_model_len to at most {plain}, up to which it changes nothing")
