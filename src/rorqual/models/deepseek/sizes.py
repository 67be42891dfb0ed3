"""Translates a DeepSeek config into the records of sizes that the shared layers are built from."""

from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.attention import AttentionSizes
from rorqual.models.layers.moe import MoESizes
from rorqual.models.layers.rope import RopeSizes, YarnScaling
from rorqual.parallel.rank import ParallelRank


def build_attention_sizes(config: DeepseekConfig, layer_idx: int) -> AttentionSizes:
    has_fp8_output = config.has_fp8_attention_output and config.is_quantized
    return AttentionSizes(
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        o_groups=config.o_groups,
        sliding_window=config.sliding_window,
        compress_ratio=config.get_compress_ratio(layer_idx),
        rms_norm_eps=config.rms_norm_eps,
        has_query_head_norm=config.has_query_head_norm,
        output_fp8_group_size=config.fp8_block_size if has_fp8_output else 0,
    )


def build_moe_sizes(config: DeepseekConfig, layer_idx: int, parallel_rank: ParallelRank) -> MoESizes:
    num_experts, top_k = config.get_expert_counts(layer_idx)
    return MoESizes(
        num_experts=num_experts,
        top_k=top_k,
        local_experts=config.get_local_experts(layer_idx, parallel_rank),
        routed_scaling_factor=config.routed_scaling_factor,
        swiglu_limit=config.swiglu_limit,
        fp8_block_size=config.fp8_block_size,
    )


def build_rope_sizes(config: DeepseekConfig) -> RopeSizes:
    yarn = None
    if config.rope_scaling is not None:
        yarn = YarnScaling(
            factor=config.rope_scaling.factor,
            original_max_position_embeddings=config.rope_scaling.original_max_position_embeddings,
            beta_fast=config.rope_scaling.beta_fast,
            beta_slow=config.rope_scaling.beta_slow,
        )
    return RopeSizes(
        rope_dim=config.qk_rope_head_dim,
        theta=config.rope_theta,
        compress_theta=config.compress_rope_theta,
        yarn=yarn,
        compress_ratios=config.layer_compress_ratios,
    )
