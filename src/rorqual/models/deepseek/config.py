"""The keys of config.json that both generations have."""

import re
from typing import Annotated, ClassVar, Literal, Self

import msgspec

from rorqual.checkpoint.manifest import Spec
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.kv_cache.layout import Record, vector_record
from rorqual.kv_cache.region import Format
from rorqual.models.interface import DrafterShape, Layers, Positive, Size, require, require_division
from rorqual.ops.common.formats import FP4_GROUP
from rorqual.ops.linear import FP4_TILE
from rorqual.parallel.rank import Place

_BY_ROWS = re.compile(r"^(embed|head)\.|\.attn\.(wq_b\.|wo_a\.|attn_sink)")
_BY_COLUMNS = re.compile(r"\.attn\.wo_b\.")
_EXPERT = re.compile(
    r"(?P<kind>\w+)\.(?P<block>\d+)\.ffn\.(?:shared_experts|experts\.(?P<number>\d+))\.(?P<matrix>w\d)"
)


class Yarn(msgspec.Struct, kw_only=True):
    factor: Positive
    original_max_position_embeddings: Size
    type: Literal["yarn"] = "yarn"
    rope_type: Literal["yarn"] = "yarn"
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0


class Quantization(msgspec.Struct, kw_only=True):
    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None


class DeepseekConfig(msgspec.Struct, kw_only=True):
    fp8_block: ClassVar[int]  # the side of a block of FP8 weights, and the length of a group of FP8 activations
    allowed_ratios: ClassVar[tuple[int, ...]]
    norms_heads: ClassVar[bool]  # each query head is normalised
    rounds_output: ClassVar[bool]  # attention's output is rounded to FP8
    has_window_rings: ClassVar[bool] = True

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Layers
    max_position_embeddings: Size
    rms_norm_eps: Positive = 1e-6
    quantization_config: Quantization | None = None  # None: activations, cache and indexer are not quantised either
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
    rope_theta: Positive = 10000.0
    compress_rope_theta: Positive = 160000.0
    rope_scaling: Yarn | None = None

    n_routed_experts: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: Positive
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    hidden_act: Literal["silu"] = "silu"
    expert_dtype: Literal["fp4", "fp8"] = "fp4"

    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6

    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=16)] = 0
    dspark_block_size: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0  # not 0: the draft blocks are DSpark's stages
    dspark_target_layer_ids: list[int] = []
    dspark_markov_rank: int = 0
    dspark_noise_token_id: Annotated[int, msgspec.Meta(ge=0)] = 128799

    def __post_init__(self) -> None:
        layers, rotary, keys = self.num_hidden_layers, self.qk_rope_head_dim, self.index_head_dim
        require(len(self.compress_ratios) >= layers, f"compress_ratios is shorter than the {layers} layers")
        require({*self.compress_ratios} <= {*self.allowed_ratios}, f"compress_ratios must be in {self.allowed_ratios}")
        require(not self.tie_word_embeddings, "DeepSeek's head is never tied")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(self.head_dim % 8 == keys % 8 == 0, "head_dim and index_head_dim must be multiples of 8")
        require(rotary % 2 == 0 and rotary <= min(self.head_dim, keys), "qk_rope_head_dim must be even and fit a head")
        if self.quantization_config is not None:
            block = self.fp8_block
            self.expert_dtype = self.quantization_config.expert_dtype or self.expert_dtype
            given = self.quantization_config.weight_block_size
            require(given in (None, (block, block)), f"weight_block_size must be [{block}, {block}]")
            require(keys % FP4_GROUP == 0 and keys.bit_count() == 1, "index_head_dim must be 32, 64, 128, ...")
            for key in "hidden_size", "o_lora_rank":
                require(getattr(self, key) % block == 0, f"a quantised {key} must be a multiple of {block}")

    @property
    def quantized(self) -> bool:
        return self.quantization_config is not None

    @property
    def ratios(self) -> list[int]:
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def block_multiple(self) -> int:
        return max(*self.ratios, 1)

    def prefix(self, block: int) -> str:
        """The drafter's blocks are numbered on from the trunk's layers."""
        return f"layers.{block}" if block < self.num_hidden_layers else f"mtp.{block - self.num_hidden_layers}"

    def ratio(self, block: int) -> int:
        return self.compress_ratios[block] if block < self.num_hidden_layers else 0

    def experts(self, block: int) -> tuple[int, int]:
        """How many it has, and how many a token takes."""
        return self.n_routed_experts, self.num_experts_per_tok

    def dspark_shape(self, stages: int) -> DrafterShape | None:
        size, taps = self.dspark_block_size, len(self.dspark_target_layer_ids)
        return DrafterShape("dspark", stages, size, size, taps * self.hidden_size) if stages and size else None

    def check_drafter(self) -> None:
        """Its keys matter only if it is used."""
        if not self.dspark_block_size:
            return
        require(self.dspark_noise_token_id < self.vocab_size, "dspark_noise_token_id is not in the vocabulary")
        require(min(self.dspark_target_layer_ids, default=-1) >= 0, "dspark_target_layer_ids must name layers")
        count, choices = self.experts(self.num_hidden_layers)
        require(choices <= count, "dspark_num_experts_per_tok exceeds dspark_n_routed_experts")

    def place(self, config: EngineConfig, rank: int) -> Place:
        return Place.of(config, rank, whole_by_default=self._prefers_whole_experts(config))

    def _prefers_whole_experts(self, config: EngineConfig) -> bool:
        """Slices balance the ranks' load, but a padded FP4 slice wastes memory and misses Hopper's kernel."""
        ranks = config.ranks
        counts = [self.n_routed_experts]
        if config.speculation and config.speculation.uses_weights:
            counts.append(self.experts(self.num_hidden_layers)[0])
        if ranks == 1 or any(count % ranks for count in counts):
            return False
        if not self.slices_experts(ranks):
            return True
        is_fp4 = self.quantized and self.expert_dtype == "fp4"
        return is_fp4 and self.moe_intermediate_size % (ranks * FP4_TILE) != 0

    def divided(self, place: Place) -> Self:
        tensor, world = place.tensor.of, place.world.of
        require_division("tensor_parallel_size", tensor, o_groups=self.o_groups, vocab_size=self.vocab_size)
        if place.whole_experts:
            require_division("the number of ranks", world, n_routed_experts=self.n_routed_experts)
        elif not self.slices_experts(world):
            into = f" into multiples of {self.fp8_block}" if self.quantized else ""
            size = f"the model's moe_intermediate_size of {self.moe_intermediate_size}"
            if self.n_routed_experts % world:
                raise ConfigError(f"{world} ranks divide neither {size}{into} nor its {self.n_routed_experts} experts")
            raise ConfigError(f"{world} ranks do not divide {size}{into}; try enable_expert_parallel")
        heads, groups = self.num_attention_heads // tensor, self.o_groups // tensor
        return msgspec.structs.replace(self, num_attention_heads=heads, o_groups=groups)

    def slices_experts(self, ranks: int) -> bool:
        return self.moe_intermediate_size % (ranks * (self.fp8_block if self.quantized else 1)) == 0

    def held_experts(self, block: int, place: Place) -> range:
        count, (number, ranks) = self.experts(block)[0], place.world if place.whole_experts else (0, 1)
        if count % ranks:
            raise ConfigError(f"{ranks} ranks do not divide the drafter's {count} experts")
        return range(number * count // ranks, (number + 1) * count // ranks)

    def share(self, name: str, spec: Spec, place: Place) -> Spec:
        """Experts are spread over all ranks. A shared one that cannot be sliced lies on the first."""
        if not spec.loaded:
            return spec
        if _BY_ROWS.search(name) or _BY_COLUMNS.search(name):
            return spec._replace(cut=(int(bool(_BY_COLUMNS.search(name))), place.tensor))
        if not (expert := _EXPERT.match(name)):
            return spec
        if expert["number"] and place.whole_experts:
            block = int(expert["block"]) + self.num_hidden_layers * (expert["kind"] == "mtp")
            return spec._replace(loaded=int(expert["number"]) in self.held_experts(block, place))
        if not self.slices_experts(place.world.of):
            return spec._replace(loaded=place.world.number == 0)
        return spec._replace(cut=(int(expert["matrix"] == "w2"), place.world))

    def record(self, format: Format, width: int, float_bytes: int) -> Record:
        return vector_record(format if self.quantized else Format.PLAIN, width, self.qk_rope_head_dim, float_bytes)

    def scratch_per_token(self, float_bytes: int) -> int:
        hidden, choices, inner = self.hidden_size, self.num_experts_per_tok, self.moe_intermediate_size
        heads, index = self.num_attention_heads * self.head_dim, self.index_n_heads * self.index_head_dim
        streams = (3 * self.hc_mult + 3) * hidden
        attention = 2 * (heads + index + self.q_lora_rank + self.head_dim + self.o_groups * self.o_lora_rank) + hidden
        moe = (choices + 1) * (3 * inner + 2 * hidden)
        floats = 6 * (self.head_dim + self.index_head_dim) + 9 * self.index_topk + self.n_routed_experts + 1024
        return float_bytes * (streams + max(attention, moe)) + 4 * floats

    def check_kernels(self) -> None:
        for key, lowest, highest in (
            ("hc_mult", 2, 8),
            ("head_dim", 16, 512),
            ("qk_rope_head_dim", 32 if self.quantized else 16, 128),
            ("index_head_dim", 32, 128),
        ):
            size = getattr(self, key)
            if size.bit_count() != 1 or not lowest <= size <= highest:
                allowed = f"a power of two from {lowest} to {highest}"
                raise ConfigError(f"the GPU kernels need {key} to be {allowed}, not {size}; use the CPU")
