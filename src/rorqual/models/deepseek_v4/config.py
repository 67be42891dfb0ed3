"""The keys of DeepSeek V4's config.json."""

from typing import Annotated, Literal

import msgspec

from rorqual.models.interface import Layers, Positive, Size, require
from rorqual.ops.formats import FP4_GROUP, FP8_BLOCK, FP8_CACHE_GROUP

INDEXED_RATIO = 4  # layers of this ratio pool overlapping runs, and have an indexer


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
    weight_block_size: tuple[Literal[128], Literal[128]] = (128, 128)


class DeepseekV4Config(msgspec.Struct, kw_only=True):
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
    compress_ratios: list[Literal[0, 4, 128]]  # the trunk's layers, then the draft blocks
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    rope_theta: Positive = 10000.0
    compress_rope_theta: Positive = 160000.0
    rope_scaling: Yarn | None = None

    n_routed_experts: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    num_hash_layers: Annotated[int, msgspec.Meta(ge=0)]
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
    dspark_block_size: int = 0  # not 0: the draft blocks are DSpark's stages, whatever the key above says
    dspark_target_layer_ids: list[int] = []
    dspark_markov_rank: int = 0

    def __post_init__(self) -> None:
        layers, rotary, keys = self.num_hidden_layers, self.qk_rope_head_dim, self.index_head_dim
        require(len(self.compress_ratios) >= layers, f"compress_ratios is shorter than the {layers} layers")
        require(not self.tie_word_embeddings, "DeepSeek V4's head is never tied")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(self.head_dim % 8 == keys % 8 == 0, "head_dim and index_head_dim must be multiples of 8")
        require(rotary % 2 == 0 and rotary <= min(self.head_dim, keys), "qk_rope_head_dim must be even and fit a head")
        if self.quantized:
            still = self.head_dim - rotary
            require(
                still and still % FP8_CACHE_GROUP == 0, "a quantised head's unrotated part must be a multiple of 64"
            )
            require(keys % FP4_GROUP == 0 and keys.bit_count() == 1, "index_head_dim must be 32, 64, 128, ...")
            require(self.hidden_size % FP8_BLOCK == 0, f"a quantised hidden_size must be a multiple of {FP8_BLOCK}")

    @property
    def quantized(self) -> bool:
        return self.quantization_config is not None

    @property
    def ratios(self) -> list[int]:
        return list(self.compress_ratios[: self.num_hidden_layers])

    def carry_columns(self, ratio: int) -> int:
        """Of a token's float32 projection for the compressors: values and gates, of two halves where runs overlap."""
        return 4 * (self.head_dim + self.index_head_dim) if ratio == INDEXED_RATIO else 2 * self.head_dim
