"""The part of config.json that DeepSeek V4 and V4.1 share, and the sizes and sharding that follow from it."""

import re
from typing import Annotated, ClassVar, Literal, Self

import msgspec

from rorqual.checkpoint.manifest import TensorSpec
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.kv_cache.layout import RecordSpec, build_record_spec
from rorqual.kv_cache.region import RecordFormat
from rorqual.models.interface import DrafterShape
from rorqual.models.validation import NumLayers, PositiveFloat, Size, require, require_divisible
from rorqual.ops.common.formats import FP4_GROUP_SIZE
from rorqual.ops.linear import FP4_TILE_SIZE
from rorqual.parallel.rank import ParallelRank

# Weights are stored as [out_features, in_features], so these are vLLM's column-parallel and row-parallel layers.
_SHARDED_BY_OUTPUT = re.compile(r"^(embed|head)\.|\.attn\.(wq_b\.|wo_a\.|attn_sink)")
_SHARDED_BY_INPUT = re.compile(r"\.attn\.wo_b\.")
_EXPERT_NAME = re.compile(
    r"(?P<root>\w+)\.(?P<layer_idx>\d+)\.ffn\.(?:shared_experts|experts\.(?P<expert_idx>\d+))\.(?P<projection>w\d)"
)


class YarnConfig(msgspec.Struct, kw_only=True):
    """The `rope_scaling` object of config.json."""

    factor: PositiveFloat
    original_max_position_embeddings: Size
    type: Literal["yarn"] = "yarn"
    rope_type: Literal["yarn"] = "yarn"
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0


class QuantizationConfig(msgspec.Struct, kw_only=True):
    """The `quantization_config` object of config.json."""

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None


class DeepseekConfig(msgspec.Struct, kw_only=True):
    """The keys that V4 and V4.1 both have, and the methods of `Architecture` that depend only on those keys.

    The class variables are facts about a generation that its config.json does not state. In a `layer_idx`, the
    drafter's layers are numbered from `num_hidden_layers` on.
    """

    fp8_block_size: ClassVar[int]  # The side of an FP8 weight's quantization block, and the activations' group size.
    allowed_compress_ratios: ClassVar[tuple[int, ...]]
    has_query_head_norm: ClassVar[bool]  # Whether each query head passes through an RMS norm that has no weight.
    has_fp8_attention_output: ClassVar[bool]  # Whether a quantized model rounds the heads' output to FP8 for `wo_a`.
    markov_weight_names: ClassVar[tuple[str, str]]  # The names of the embedding and projection in DSpark's Markov head.
    has_window_rings: ClassVar[bool] = True

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: NumLayers
    max_position_embeddings: Size
    rms_norm_eps: PositiveFloat = 1e-6
    # If this is None, the activations, the KV cache and the indexer are not quantized either.
    quantization_config: QuantizationConfig | None = None
    tie_word_embeddings: bool = False

    # Attention and the indexer.
    num_attention_heads: Size
    num_key_value_heads: Literal[1] = 1
    head_dim: Size
    qk_rope_head_dim: Size  # The rotated channels at the end of a head. They count toward `head_dim`.
    q_lora_rank: Size
    o_groups: Size  # The groups of heads, each of which has its own low-rank output projection.
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: list[int]  # Tokens per compressed entry, or 0, for each of the model's and the drafter's layers.
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    rope_theta: PositiveFloat = 10000.0
    compress_rope_theta: PositiveFloat = 160000.0
    rope_scaling: YarnConfig | None = None

    # The mixture of experts.
    n_routed_experts: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: PositiveFloat
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    hidden_act: Literal["silu"] = "silu"
    expert_dtype: Literal["fp4", "fp8"] = "fp4"

    # The hyper-connections (mHC).
    hc_mult: Size = 4  # The copies of the hidden state in the residual.
    hc_sinkhorn_iters: Size = 20
    hc_eps: PositiveFloat = 1e-6

    # The drafter. It is DSpark if `dspark_block_size`, the number of tokens that it drafts at once, is not 0.
    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=16)] = 0
    dspark_block_size: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    dspark_target_layer_ids: list[int] = []
    dspark_markov_rank: int = 0
    dspark_noise_token_id: Annotated[int, msgspec.Meta(ge=0)] = 128799

    def __post_init__(self) -> None:
        num_layers = self.num_hidden_layers
        allowed_ratios = self.allowed_compress_ratios
        require(len(self.compress_ratios) >= num_layers, f"compress_ratios is shorter than the {num_layers} layers")
        require(set(self.compress_ratios) <= set(allowed_ratios), f"compress_ratios must be in {allowed_ratios}")
        require(not self.tie_word_embeddings, "tie_word_embeddings must be false for DeepSeek models")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(
            self.head_dim % 8 == 0 and self.index_head_dim % 8 == 0,
            "head_dim and index_head_dim must be multiples of 8",
        )
        require(
            self.qk_rope_head_dim % 2 == 0 and self.qk_rope_head_dim <= min(self.head_dim, self.index_head_dim),
            "qk_rope_head_dim must be even, and at most head_dim and index_head_dim",
        )
        if self.quantization_config is None:
            return

        self.expert_dtype = self.quantization_config.expert_dtype or self.expert_dtype
        block_size = self.fp8_block_size
        require(
            self.quantization_config.weight_block_size in (None, (block_size, block_size)),
            f"weight_block_size must be [{block_size}, {block_size}]",
        )
        require(
            self.index_head_dim % FP4_GROUP_SIZE == 0 and self.index_head_dim.bit_count() == 1,
            "index_head_dim must be 32, 64, 128, ...",
        )
        require(self.hidden_size % block_size == 0, f"a quantized hidden_size must be a multiple of {block_size}")
        require(self.o_lora_rank % block_size == 0, f"a quantized o_lora_rank must be a multiple of {block_size}")

    @property
    def is_quantized(self) -> bool:
        return self.quantization_config is not None

    @property
    def layer_compress_ratios(self) -> list[int]:
        """The compress ratios of the model's layers. Draft layers are left out."""
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def num_draft_layers(self) -> int:
        return self.num_nextn_predict_layers

    @property
    def num_hc_gates(self) -> int:
        """The gates of a sublayer's hyper-connection: `hc_mult` to read, as many to write, and a matrix to mix."""
        return (2 + self.hc_mult) * self.hc_mult

    @property
    def block_size_multiple(self) -> int:
        """The largest compress ratio, since a page must hold a whole number of every layer's compressed entries."""
        return max(*self.layer_compress_ratios, 1)

    def get_layer_prefix(self, layer_idx: int) -> str:
        """Returns the start of a layer's tensor names in the checkpoint."""
        if layer_idx < self.num_hidden_layers:
            return f"layers.{layer_idx}"
        return f"mtp.{layer_idx - self.num_hidden_layers}"

    def get_compress_ratio(self, layer_idx: int) -> int:
        """Returns a layer's compress ratio. A draft layer has only a window, whatever `compress_ratios` says."""
        return self.compress_ratios[layer_idx] if layer_idx < self.num_hidden_layers else 0

    def get_expert_counts(self, layer_idx: int) -> tuple[int, int]:
        """Returns the number of routed experts in a layer, and how many of them each token uses."""
        return self.n_routed_experts, self.num_experts_per_tok

    def build_dspark_shape(self) -> DrafterShape | None:
        """Returns the sizes of the checkpoint's DSpark drafter, or None if it has none."""
        if not self.dspark_block_size or not self.num_draft_layers:
            return None
        return DrafterShape(
            method="dspark",
            num_layers=self.num_draft_layers,
            max_drafts=self.dspark_block_size,
            tokens_per_pass=self.dspark_block_size,
            aux_hidden_size=len(self.dspark_target_layer_ids) * self.hidden_size,
        )

    def check_drafter(self) -> None:
        """Validates DSpark's keys. `__post_init__` does not, because they matter only if the drafter is used."""
        if not self.dspark_block_size:
            return
        require(self.dspark_noise_token_id < self.vocab_size, "dspark_noise_token_id is not in the vocabulary")
        require(min(self.dspark_target_layer_ids, default=-1) >= 0, "dspark_target_layer_ids must name layers")
        num_experts, top_k = self.get_expert_counts(self.num_hidden_layers)
        require(top_k <= num_experts, "dspark_num_experts_per_tok exceeds dspark_n_routed_experts")

    def build_parallel_rank(self, config: EngineConfig, rank: int) -> ParallelRank:
        return ParallelRank.from_config(config, rank, expert_parallel_by_default=self._prefers_expert_parallel(config))

    def _prefers_expert_parallel(self, config: EngineConfig) -> bool:
        """Returns whether each rank should hold whole experts, rather than a slice of every expert.

        Slices balance the ranks' load, so they are the default. Whole experts are chosen if slicing is impossible, or
        if FP4 slices would need padding, which wastes memory and rules out the Hopper kernel.
        """
        world_size = config.world_size
        if world_size == 1 or self.n_routed_experts % world_size:
            return False
        if config.speculation and config.speculation.uses_weights:
            num_draft_experts, _ = self.get_expert_counts(self.num_hidden_layers)
            if num_draft_experts % world_size:
                return False

        if not self.can_slice_experts(world_size):
            return True
        is_fp4 = self.is_quantized and self.expert_dtype == "fp4"
        return is_fp4 and self.moe_intermediate_size % (world_size * FP4_TILE_SIZE) != 0

    def can_slice_experts(self, world_size: int) -> bool:
        """Returns whether an expert's intermediate channels divide among the ranks, in whole quantization blocks."""
        block_size = self.fp8_block_size if self.is_quantized else 1
        return self.moe_intermediate_size % (world_size * block_size) == 0

    def shard_config(self, parallel_rank: ParallelRank) -> Self:
        tp_size = parallel_rank.tp.num_ranks
        world_size = parallel_rank.world.num_ranks
        require_divisible("tensor_parallel_size", tp_size, o_groups=self.o_groups, vocab_size=self.vocab_size)

        if parallel_rank.enable_expert_parallel:
            require_divisible("the number of ranks", world_size, n_routed_experts=self.n_routed_experts)
        elif not self.can_slice_experts(world_size):
            undivided = f"the model's moe_intermediate_size of {self.moe_intermediate_size}"
            if self.is_quantized:
                undivided += f" into multiples of {self.fp8_block_size}"
            if self.n_routed_experts % world_size:
                raise ConfigError(
                    f"{world_size} ranks divide neither {undivided} nor its {self.n_routed_experts} experts"
                )
            raise ConfigError(f"{world_size} ranks do not divide {undivided}; try enable_expert_parallel")

        return msgspec.structs.replace(
            self, num_attention_heads=self.num_attention_heads // tp_size, o_groups=self.o_groups // tp_size
        )

    def get_local_experts(self, layer_idx: int, parallel_rank: ParallelRank) -> range:
        """Returns the routed experts that a rank holds. Without expert parallelism, it holds a slice of them all."""
        num_experts, _ = self.get_expert_counts(layer_idx)
        if not parallel_rank.enable_expert_parallel:
            return range(num_experts)

        # `shard_config` has checked the model's own experts, so this check can fail only for a draft layer.
        ep_rank, ep_size = parallel_rank.world
        if num_experts % ep_size:
            raise ConfigError(f"{ep_size} ranks do not divide the drafter's {num_experts} experts")
        num_local_experts = num_experts // ep_size
        return range(ep_rank * num_local_experts, (ep_rank + 1) * num_local_experts)

    def shard_tensor(self, name: str, spec: TensorSpec, parallel_rank: ParallelRank) -> TensorSpec:
        """Shards the vocabulary and the attention heads over the tensor-parallel group, and the experts over all ranks.

        Every other tensor is replicated.
        """
        if not spec.is_loaded:
            return spec
        if _SHARDED_BY_INPUT.search(name):
            return spec._replace(shard_dim=1, shard=parallel_rank.tp)
        if _SHARDED_BY_OUTPUT.search(name):
            return spec._replace(shard_dim=0, shard=parallel_rank.tp)
        match = _EXPERT_NAME.match(name)
        if match is None:
            return spec

        is_routed = match["expert_idx"] is not None
        if is_routed and parallel_rank.enable_expert_parallel:
            layer_idx = int(match["layer_idx"])
            if match["root"] == "mtp":
                layer_idx += self.num_hidden_layers
            return spec._replace(is_loaded=int(match["expert_idx"]) in self.get_local_experts(layer_idx, parallel_rank))

        # A shared expert that cannot be sliced is loaded by rank 0 alone.
        if not self.can_slice_experts(parallel_rank.world.num_ranks):
            return spec._replace(is_loaded=parallel_rank.world.rank == 0)
        intermediate_dim = 1 if match["projection"] == "w2" else 0
        return spec._replace(shard_dim=intermediate_dim, shard=parallel_rank.world)

    def build_record(self, quantized_format: RecordFormat, head_dim: int, float_bytes: int) -> RecordSpec:
        """Returns the spec of one cached vector, which is stored in plain floats if the model is not quantized."""
        record_format = quantized_format if self.is_quantized else RecordFormat.PLAIN
        return build_record_spec(record_format, head_dim, self.qk_rope_head_dim, float_bytes)

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        """Returns an upper bound on the bytes of one token's activations.

        The constant factors are allowances for each tensor's temporary copies, and not exact counts.
        """
        # These terms count values in the model's dtype. Attention frees its activations before the MoE runs.
        residual_values = (3 * self.hc_mult + 3) * self.hidden_size
        projection_values = (
            self.num_attention_heads * self.head_dim
            + self.index_n_heads * self.index_head_dim
            + self.q_lora_rank
            + self.head_dim
            + self.o_groups * self.o_lora_rank
        )
        attention_values = 2 * projection_values + self.hidden_size
        num_active_experts = self.num_experts_per_tok + self.n_shared_experts
        moe_values = num_active_experts * (3 * self.moe_intermediate_size + 2 * self.hidden_size)

        # These terms count 4-byte words, which hold float32 or int32 values.
        compressor_words = 6 * (self.head_dim + self.index_head_dim)
        topk_words = 9 * self.index_topk
        router_words = self.n_routed_experts
        small_tensor_words = 1024

        num_values = residual_values + max(attention_values, moe_values)
        num_words = compressor_words + topk_words + router_words + small_tensor_words
        return float_bytes * num_values + 4 * num_words

    def check_kernel_support(self) -> None:
        min_rope_dim = 32 if self.is_quantized else 16
        _require_power_of_two("hc_mult", self.hc_mult, min_size=2, max_size=8)
        _require_power_of_two("head_dim", self.head_dim, min_size=16, max_size=512)
        _require_power_of_two("qk_rope_head_dim", self.qk_rope_head_dim, min_size=min_rope_dim, max_size=128)
        _require_power_of_two("index_head_dim", self.index_head_dim, min_size=32, max_size=128)


def _require_power_of_two(key: str, size: int, min_size: int, max_size: int) -> None:
    if size.bit_count() != 1 or not min_size <= size <= max_size:
        allowed = f"a power of two from {min_size} to {max_size}"
        raise ConfigError(f"the GPU kernels need {key} to be {allowed}, not {size}; use the CPU")
