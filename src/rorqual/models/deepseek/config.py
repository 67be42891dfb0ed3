"""The keys of config.json that both generations have."""

import re
from typing import Annotated, ClassVar, Literal, Self

import msgspec

from rorqual.checkpoint.manifest import TensorSpec
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.kv_cache.layout import RecordSpec, build_record_spec
from rorqual.kv_cache.region import RecordFormat
from rorqual.models.interface import DrafterShape, NumLayers, PositiveFloat, Size, require, require_divisible
from rorqual.ops.common.formats import FP4_GROUP_SIZE
from rorqual.ops.linear import FP4_TILE_SIZE
from rorqual.parallel.rank import ParallelRank

_SHARDED_BY_ROWS = re.compile(r"^(embed|head)\.|\.attn\.(wq_b\.|wo_a\.|attn_sink)")
_SHARDED_BY_COLUMNS = re.compile(r"\.attn\.wo_b\.")
_EXPERT_NAME = re.compile(
    r"(?P<kind>\w+)\.(?P<block>\d+)\.ffn\.(?:shared_experts|experts\.(?P<number>\d+))\.(?P<matrix>w\d)"
)


class YarnConfig(msgspec.Struct, kw_only=True):
    factor: PositiveFloat
    original_max_position_embeddings: Size
    type: Literal["yarn"] = "yarn"
    rope_type: Literal["yarn"] = "yarn"
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0


class QuantizationConfig(msgspec.Struct, kw_only=True):
    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None


class DeepseekConfig(msgspec.Struct, kw_only=True):
    fp8_block_size: ClassVar[int]  # the side of a block of FP8 weights, and the length of a group of FP8 activations
    allowed_compress_ratios: ClassVar[tuple[int, ...]]
    has_query_head_norm: ClassVar[bool]  # each query head is normalised
    has_fp8_attention_output: ClassVar[bool]  # attention's output is rounded to FP8
    markov_weight_names: ClassVar[tuple[str, str]]
    has_window_rings: ClassVar[bool] = True

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: NumLayers
    max_position_embeddings: Size
    rms_norm_eps: PositiveFloat = 1e-6
    quantization_config: QuantizationConfig | None = (
        None  # None: activations, cache and indexer are not quantised either
    )
    tie_word_embeddings: bool = False

    num_attention_heads: Size
    num_key_value_heads: Literal[1] = 1
    head_dim: Size
    qk_rope_head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: list[int]  # the trunk's layers, then the draft blocks
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    rope_theta: PositiveFloat = 10000.0
    compress_rope_theta: PositiveFloat = 160000.0
    rope_scaling: YarnConfig | None = None

    n_routed_experts: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: PositiveFloat
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    hidden_act: Literal["silu"] = "silu"
    expert_dtype: Literal["fp4", "fp8"] = "fp4"

    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: PositiveFloat = 1e-6

    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=16)] = 0
    dspark_block_size: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0  # not 0: the draft blocks are DSpark's stages
    dspark_target_layer_ids: list[int] = []
    dspark_markov_rank: int = 0
    dspark_noise_token_id: Annotated[int, msgspec.Meta(ge=0)] = 128799

    def __post_init__(self) -> None:
        layers, rotary, keys = self.num_hidden_layers, self.qk_rope_head_dim, self.index_head_dim
        require(len(self.compress_ratios) >= layers, f"compress_ratios is shorter than the {layers} layers")
        require(
            {*self.compress_ratios} <= {*self.allowed_compress_ratios},
            f"compress_ratios must be in {self.allowed_compress_ratios}",
        )
        require(not self.tie_word_embeddings, "DeepSeek's head is never tied")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(self.head_dim % 8 == keys % 8 == 0, "head_dim and index_head_dim must be multiples of 8")
        require(rotary % 2 == 0 and rotary <= min(self.head_dim, keys), "qk_rope_head_dim must be even and fit a head")
        if self.quantization_config is not None:
            block = self.fp8_block_size
            self.expert_dtype = self.quantization_config.expert_dtype or self.expert_dtype
            given = self.quantization_config.weight_block_size
            require(given in (None, (block, block)), f"weight_block_size must be [{block}, {block}]")
            require(keys % FP4_GROUP_SIZE == 0 and keys.bit_count() == 1, "index_head_dim must be 32, 64, 128, ...")
            for key in "hidden_size", "o_lora_rank":
                require(getattr(self, key) % block == 0, f"a quantised {key} must be a multiple of {block}")

    @property
    def is_quantized(self) -> bool:
        return self.quantization_config is not None

    @property
    def layer_compress_ratios(self) -> list[int]:
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def num_draft_layers(self) -> int:
        return self.num_nextn_predict_layers

    @property
    def num_hc_gates(self) -> int:
        return (2 + self.hc_mult) * self.hc_mult

    @property
    def block_size_multiple(self) -> int:
        return max(*self.layer_compress_ratios, 1)

    def get_layer_prefix(self, block: int) -> str:
        """The drafter's blocks are numbered on from the trunk's layers."""
        return f"layers.{block}" if block < self.num_hidden_layers else f"mtp.{block - self.num_hidden_layers}"

    def get_compress_ratio(self, block: int) -> int:
        return self.compress_ratios[block] if block < self.num_hidden_layers else 0

    def get_expert_counts(self, block: int) -> tuple[int, int]:
        """How many it has, and how many a token takes."""
        return self.n_routed_experts, self.num_experts_per_tok

    def build_dspark_shape(self, stages: int) -> DrafterShape | None:
        size, taps = self.dspark_block_size, len(self.dspark_target_layer_ids)
        return DrafterShape("dspark", stages, size, size, taps * self.hidden_size) if stages and size else None

    def check_drafter(self) -> None:
        """Its keys matter only if it is used."""
        if not self.dspark_block_size:
            return
        require(self.dspark_noise_token_id < self.vocab_size, "dspark_noise_token_id is not in the vocabulary")
        require(min(self.dspark_target_layer_ids, default=-1) >= 0, "dspark_target_layer_ids must name layers")
        count, choices = self.get_expert_counts(self.num_hidden_layers)
        require(choices <= count, "dspark_num_experts_per_tok exceeds dspark_n_routed_experts")

    def build_parallel_rank(self, config: EngineConfig, rank: int) -> ParallelRank:
        return ParallelRank.from_config(config, rank, expert_parallel_by_default=self._prefers_expert_parallel(config))

    def _prefers_expert_parallel(self, config: EngineConfig) -> bool:
        """Slices balance the ranks' load, but a padded FP4 slice wastes memory and misses Hopper's kernel."""
        ranks = config.world_size
        counts = [self.n_routed_experts]
        if config.speculation and config.speculation.uses_weights:
            counts.append(self.get_expert_counts(self.num_hidden_layers)[0])
        if ranks == 1 or any(count % ranks for count in counts):
            return False
        if not self.can_slice_experts(ranks):
            return True
        is_fp4 = self.is_quantized and self.expert_dtype == "fp4"
        return is_fp4 and self.moe_intermediate_size % (ranks * FP4_TILE_SIZE) != 0

    def shard_config(self, place: ParallelRank) -> Self:
        tensor, world = place.tp.num_ranks, place.world.num_ranks
        require_divisible("tensor_parallel_size", tensor, o_groups=self.o_groups, vocab_size=self.vocab_size)
        if place.enable_expert_parallel:
            require_divisible("the number of ranks", world, n_routed_experts=self.n_routed_experts)
        elif not self.can_slice_experts(world):
            into = f" into multiples of {self.fp8_block_size}" if self.is_quantized else ""
            size = f"the model's moe_intermediate_size of {self.moe_intermediate_size}"
            if self.n_routed_experts % world:
                raise ConfigError(f"{world} ranks divide neither {size}{into} nor its {self.n_routed_experts} experts")
            raise ConfigError(f"{world} ranks do not divide {size}{into}; try enable_expert_parallel")
        heads, groups = self.num_attention_heads // tensor, self.o_groups // tensor
        return msgspec.structs.replace(self, num_attention_heads=heads, o_groups=groups)

    def can_slice_experts(self, ranks: int) -> bool:
        return self.moe_intermediate_size % (ranks * (self.fp8_block_size if self.is_quantized else 1)) == 0

    def get_local_experts(self, block: int, place: ParallelRank) -> range:
        count, (number, ranks) = (
            self.get_expert_counts(block)[0],
            place.world if place.enable_expert_parallel else (0, 1),
        )
        if count % ranks:
            raise ConfigError(f"{ranks} ranks do not divide the drafter's {count} experts")
        return range(number * count // ranks, (number + 1) * count // ranks)

    def shard_tensor(self, name: str, spec: TensorSpec, place: ParallelRank) -> TensorSpec:
        """Experts are spread over all ranks. A shared one that cannot be sliced lies on the first."""
        if not spec.is_loaded:
            return spec
        if _SHARDED_BY_ROWS.search(name) or _SHARDED_BY_COLUMNS.search(name):
            return spec._replace(shard=(int(bool(_SHARDED_BY_COLUMNS.search(name))), place.tp))
        if not (expert := _EXPERT_NAME.match(name)):
            return spec
        if expert["number"] and place.enable_expert_parallel:
            block = int(expert["block"]) + self.num_hidden_layers * (expert["kind"] == "mtp")
            return spec._replace(is_loaded=int(expert["number"]) in self.get_local_experts(block, place))
        if not self.can_slice_experts(place.world.num_ranks):
            return spec._replace(is_loaded=place.world.rank == 0)
        return spec._replace(shard=(int(expert["matrix"] == "w2"), place.world))

    def build_record(self, format: RecordFormat, width: int, float_bytes: int) -> RecordSpec:
        return build_record_spec(
            format if self.is_quantized else RecordFormat.PLAIN, width, self.qk_rope_head_dim, float_bytes
        )

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        hidden, choices, inner = self.hidden_size, self.num_experts_per_tok, self.moe_intermediate_size
        heads, index = self.num_attention_heads * self.head_dim, self.index_n_heads * self.index_head_dim
        streams = (3 * self.hc_mult + 3) * hidden
        attention = 2 * (heads + index + self.q_lora_rank + self.head_dim + self.o_groups * self.o_lora_rank) + hidden
        moe = (choices + 1) * (3 * inner + 2 * hidden)
        floats = 6 * (self.head_dim + self.index_head_dim) + 9 * self.index_topk + self.n_routed_experts + 1024
        return float_bytes * (streams + max(attention, moe)) + 4 * floats

    def check_kernel_support(self) -> None:
        for key, lowest, highest in (
            ("hc_mult", 2, 8),
            ("head_dim", 16, 512),
            ("qk_rope_head_dim", 32 if self.is_quantized else 16, 128),
            ("index_head_dim", 32, 128),
        ):
            size = getattr(self, key)
            if size.bit_count() != 1 or not lowest <= size <= highest:
                allowed = f"a power of two from {lowest} to {highest}"
                raise ConfigError(f"the GPU kernels need {key} to be {allowed}, not {size}; use the CPU")
