"""The Triton device functions that the indexer's scoring kernels share.

One matmul multiplies [BLOCK_N, head_dim] keys with the heads of BLOCK_T tokens. The paged and the gathered prefill
kernels use these functions with the same `ScoreConfig`, so they sum in the same order and give the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import dot, exponent_to_scale, fp4_bits_to_float, rescale_fp4_to_fp8
from rorqual.ops.common.formats import FP4_GROUP_SIZE
from rorqual.ops.common.launch import cached_constexpr, next_power_of_2
from rorqual.ops.indexer.reference import FP4_IN_FP8_SHIFT
from rorqual.ops.kv_records.kernels import RegionView, as_pointer, locate_records

# The number of FP4 channels that share a scale.
GROUP_SIZE = tl.constexpr(FP4_GROUP_SIZE)
# The ratio of a vector's FP8 scale to the largest scale of its FP4 groups.
FP8_SCALE_RATIO = tl.constexpr(2.0**-FP4_IN_FP8_SHIFT)

# These limit one matmul, whose result has a column for each head of each of its tokens.
_MAX_MATMUL_COLUMNS = 128
_MAX_MATMUL_TOKENS = 4


class ScoreConfig(NamedTuple):
    """The compile-time sizes of a scoring kernel."""

    NUM_HEADS: tl.constexpr
    HEAD_DIM: tl.constexpr
    TOP_K: tl.constexpr
    BLOCK_H: tl.constexpr  # NUM_HEADS rounded up to a power of two.
    BLOCK_T: tl.constexpr  # The number of tokens in one matmul.
    BLOCK_N: tl.constexpr  # The number of keys in one matmul.


def choose_score_config(q: Tensor, top_k: int, tokens_share_keys: bool) -> ScoreConfig:
    """Chooses the block sizes for prepared queries of shape [num_tokens, num_heads, head_dim]."""
    _, num_heads, head_dim = q.shape
    is_float32 = q.itemsize == 4
    block_h = next_power_of_2(num_heads, minimum=16)
    block_t = 1
    if tokens_share_keys and not is_float32:
        block_t = min(max(_MAX_MATMUL_COLUMNS // block_h, 1), _MAX_MATMUL_TOKENS)
    return ScoreConfig(
        NUM_HEADS=cached_constexpr(num_heads),
        HEAD_DIM=cached_constexpr(head_dim),
        TOP_K=cached_constexpr(top_k),
        BLOCK_H=cached_constexpr(block_h),
        BLOCK_T=cached_constexpr(block_t),
        BLOCK_N=cached_constexpr(32 if is_float32 else 64),
    )


@triton.jit
def load_keys(
    key_region: RegionView, seq_idx: tl.tensor, entry_indices: tl.tensor, HEAD_DIM: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the keys of one sequence at `entry_indices`, [num_keys] int32, from the cache.

    Returns the keys, [num_keys, HEAD_DIM], and their scales, [num_keys, 1] float32. FP4 keys are converted to FP8.
    Unquantized keys are read as `dtype`, and their scales are 1.
    """
    NUM_KEYS: tl.constexpr = entry_indices.shape[0]
    data_ptrs, scales_ptrs = locate_records(key_region, seq_idx, entry_indices, mask=entry_indices >= 0)
    if key_region.scale_bytes:
        GROUP_BYTES: tl.constexpr = GROUP_SIZE // 2
        groups = tl.arange(0, HEAD_DIM // GROUP_SIZE)[None, :, None]
        packed_ptrs = data_ptrs[:, None, None] + groups * GROUP_BYTES + tl.arange(0, GROUP_BYTES)[None, None, :]
        packed = tl.load(packed_ptrs).to(tl.int32)  # [num_keys, num_groups, GROUP_BYTES]
        exponents = tl.load(scales_ptrs[:, None, None] + groups).to(tl.int32)  # [num_keys, num_groups, 1]
        max_exponents = tl.max(exponents, 1)

        # `fp4_bits_to_float` returns 2^-14 times the values.
        fp4_values = fp4_bits_to_float(tl.interleave(packed, packed >> 4)) * 2.0**14
        keys = rescale_fp4_to_fp8(fp4_values, exponents, max_exponents[:, None, :])
        return tl.reshape(keys, (NUM_KEYS, HEAD_DIM)), exponent_to_scale(max_exponents) * FP8_SCALE_RATIO
    else:
        keys = tl.load(as_pointer(data_ptrs, dtype)[:, None] + tl.arange(0, HEAD_DIM)[None, :])
        return keys, tl.full((NUM_KEYS, 1), 1.0, tl.float32)


@triton.jit
def load_queries(
    q_ptr: tl.tensor, head_weights_ptr: tl.tensor, last_token: tl.tensor, config: ScoreConfig
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the heads of BLOCK_T tokens as [BLOCK_T * BLOCK_H, HEAD_DIM], and their weights as [BLOCK_T * BLOCK_H].

    The pointers are those of the first token, and `last_token` counts from it. Tokens beyond `last_token` repeat it.
    Heads beyond NUM_HEADS have zero weight.

    Each head becomes a column of the matmul's result. The tensor cores divide every eight columns among four threads,
    so the tokens are interleaved within each eight columns. A thread then holds heads of a single token, and can sum
    them in its own registers.
    """
    HEADS_PER_8_COLUMNS: tl.constexpr = 8 // config.BLOCK_T
    columns = tl.arange(0, config.BLOCK_T * config.BLOCK_H)
    heads = columns // 8 * HEADS_PER_8_COLUMNS + columns % HEADS_PER_8_COLUMNS
    tokens = tl.minimum(columns % 8 // HEADS_PER_8_COLUMNS, last_token)
    q_rows = tokens * config.NUM_HEADS + tl.minimum(heads, config.NUM_HEADS - 1)

    q = tl.load(q_ptr + q_rows[:, None] * config.HEAD_DIM + tl.arange(0, config.HEAD_DIM)[None, :])
    head_weights = tl.where(heads < config.NUM_HEADS, tl.load(head_weights_ptr + q_rows), 0.0)
    return q, head_weights


@triton.jit
def score_keys(keys: tl.tensor, q: tl.tensor, head_weights: tl.tensor, config: ScoreConfig) -> tl.tensor:
    """Scores keys, [BLOCK_N, HEAD_DIM], for the results of `load_queries`.

    The result is [BLOCK_N, BLOCK_T] float32, and does not yet include the keys' scales.
    """
    NUM_COLUMNS: tl.constexpr = head_weights.shape[0]
    head_scores = tl.maximum(dot(keys, q.T), 0.0) * head_weights[None, :]
    # Axis 2 is the token, and axes 1 and 3 together are the head.
    head_scores = tl.reshape(head_scores, (config.BLOCK_N, NUM_COLUMNS // 8, config.BLOCK_T, 8 // config.BLOCK_T))
    return tl.sum(tl.sum(head_scores, 1), 2)
