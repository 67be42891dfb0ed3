"""The Triton kernel and the launcher of `prepare_indexer_queries`, which `reference` documents.

A program holds its heads as a tuple of groups, each [BLOCK_H, 32] float32. A group is the channels that share an FP4
scale. No sum here has more than two terms, so the results do not depend on the tile or on its layout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.common.arithmetic import (
    apply_rope,
    exponent_to_scale,
    rescale_fp4_to_fp8,
    round_to_dtype,
    round_to_fp4,
)
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.indexer.reference import IndexerParams
from rorqual.ops.indexer.scoring import FP8_SCALE_RATIO, GROUP_SIZE
from rorqual.sizes import cdiv

# A small batch waits for the slowest thread, so each warp takes few heads. In a large batch a warp takes more, so that
# a thread has more of each head's channels, and the Hadamard transform needs fewer shuffles.
_MAX_SMALL_BATCH_TOKENS = 64
_HEADS_PER_WARP_SMALL_BATCH = 2
_HEADS_PER_WARP = 8
_NUM_WARPS = 4


@triton.jit
def _apply_rope_to_group(
    x: tl.tensor, cos_sin_ptr: tl.tensor, FIRST_ROPE_CHANNEL: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Rotates a group's channels from FIRST_ROPE_CHANNEL on. That is negative if an earlier group has some too."""
    if FIRST_ROPE_CHANNEL < GROUP_SIZE:
        offsets = tl.arange(0, GROUP_SIZE)[None, :] - FIRST_ROPE_CHANNEL + tl.zeros(x.shape, tl.int32)
        cos_sin = tl.load(cos_sin_ptr + offsets, mask=offsets >= 0, other=0.0)
        rotated = apply_rope(x, tl.split(tl.reshape(cos_sin, (x.shape[0], GROUP_SIZE // 2, 2))))
        x = tl.where(offsets >= 0, round_to_dtype(rotated, dtype), x)
    return x


@triton.jit
def _butterfly_within_group(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Replaces each pair of channels that are DISTANCE apart by their sum and their difference."""
    pairs = tl.reshape(x, (x.shape[0], GROUP_SIZE // (2 * DISTANCE), 2, DISTANCE))
    bits = pairs.to(tl.int32, bitcast=True)
    others = (bits ^ tl.xor_sum(bits, 2, keep_dims=True)).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.reshape(pairs * signs + others, x.shape)


@triton.jit
def _hadamard_transform(groups: tl.tuple) -> tl.tuple:
    """Applies the Hadamard transform to each head, without the factor of `head_dim ** -0.5`."""
    transformed: tl.tuple = ()
    for i in tl.static_range(len(groups)):
        x = groups[i]
        for step in tl.static_range(5):
            x = _butterfly_within_group(x, 1 << step)
        transformed += (x,)

    if len(groups) == 2:
        transformed = (transformed[0] + transformed[1], transformed[0] - transformed[1])
    elif len(groups) == 4:
        low_sum, low_difference = transformed[0] + transformed[1], transformed[0] - transformed[1]
        high_sum, high_difference = transformed[2] + transformed[3], transformed[2] - transformed[3]
        transformed = (
            low_sum + high_sum,
            low_difference + high_difference,
            low_sum - high_sum,
            low_difference - high_difference,
        )
    return transformed


@triton.jit
def _quantize(groups: tl.tuple) -> tuple[tl.tuple, tl.tensor]:
    """Rounds each head to FP4. Returns its groups as FP8, and the [BLOCK_H, 1] float32 scale that they share."""
    rounded: tl.tuple = ()
    for i in tl.static_range(len(groups)):
        rounded += (round_to_fp4(groups[i]),)
    max_exponents = rounded[0][1]
    for i in tl.static_range(1, len(groups)):
        max_exponents = tl.maximum(max_exponents, rounded[i][1])

    rescaled: tl.tuple = ()
    for i in tl.static_range(len(groups)):
        rescaled += (rescale_fp4_to_fp8(rounded[i][0], rounded[i][1], max_exponents),)
    return rescaled, exponent_to_scale(max_exponents) * FP8_SCALE_RATIO


@triton.jit
def _prepare_indexer_queries_kernel(
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] in the model's dtype
    q_stride: int,
    head_weights_ptr: tl.tensor,  # [num_tokens, NUM_HEADS] float32
    head_weights_stride: int,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    out_q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] float8_e4m3fn if QUANTIZE, or else the model's dtype
    out_head_weights_ptr: tl.tensor,  # [num_tokens, NUM_HEADS] float32
    NUM_HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    QUANTIZE: tl.constexpr,
    USE_HADAMARD: tl.constexpr,
) -> None:
    """Each program prepares BLOCK_H query heads of one token. The grid is (num_tokens, cdiv(NUM_HEADS, BLOCK_H))."""
    NUM_GROUPS: tl.constexpr = HEAD_DIM // GROUP_SIZE
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    head_mask = (heads < NUM_HEADS) | (NUM_HEADS % BLOCK_H == 0)
    offsets = heads * HEAD_DIM + tl.arange(0, GROUP_SIZE)[None, :]
    pdl_wait()

    head_weights = tl.load(head_weights_ptr + token * head_weights_stride + heads, mask=head_mask, other=0.0)
    head_weights = round_to_dtype(head_weights.to(tl.float32), dtype)
    head_weights = round_to_dtype(head_weights * (NUM_HEADS * HEAD_DIM) ** -0.5, dtype)
    groups: tl.tuple = ()
    for i in tl.static_range(NUM_GROUPS):
        x = tl.load(q_ptr + token * q_stride + i * GROUP_SIZE + offsets, mask=head_mask, other=0.0).to(tl.float32)
        groups += (
            _apply_rope_to_group(x, cos_sin_ptr + token * ROPE_DIM, HEAD_DIM - ROPE_DIM - i * GROUP_SIZE, dtype),
        )

    if USE_HADAMARD:
        transformed = _hadamard_transform(groups)
        groups = ()
        for i in tl.static_range(NUM_GROUPS):
            groups += (round_to_dtype(transformed[i] * HEAD_DIM**-0.5, dtype),)
    if QUANTIZE:
        groups, scales = _quantize(groups)
        head_weights *= scales

    for i in tl.static_range(NUM_GROUPS):
        tl.store(out_q_ptr + token * NUM_HEADS * HEAD_DIM + i * GROUP_SIZE + offsets, groups[i], mask=head_mask)
    tl.store(out_head_weights_ptr + token * NUM_HEADS + heads, head_weights, mask=head_mask)


def prepare_indexer_queries(
    q: Tensor, head_weights: Tensor, cos_sin: Tensor, indexer: IndexerParams
) -> tuple[Tensor, Tensor]:
    num_tokens, num_heads, head_dim = q.shape
    is_quantized = indexer.key_region.format != RecordFormat.PLAIN
    out_q = q.new_empty(q.shape, dtype=torch.float8_e4m3fn if is_quantized else q.dtype)
    out_head_weights = head_weights.new_empty(head_weights.shape, dtype=torch.float32)

    heads_per_warp = _HEADS_PER_WARP_SMALL_BATCH if num_tokens <= _MAX_SMALL_BATCH_TOKENS else _HEADS_PER_WARP
    block_h = next_power_of_2(num_heads, maximum=heads_per_warp * _NUM_WARPS)
    launch(
        _prepare_indexer_queries_kernel,
        (num_tokens, cdiv(num_heads, block_h)),
        q,
        q.stride(0),
        head_weights,
        head_weights.stride(0),
        cos_sin,
        out_q,
        out_head_weights,
        NUM_HEADS=num_heads,
        BLOCK_H=block_h,
        HEAD_DIM=head_dim,
        ROPE_DIM=2 * cos_sin.shape[1],
        QUANTIZE=is_quantized,
        USE_HADAMARD=indexer.use_hadamard,
        num_warps=_NUM_WARPS,
    )
    return out_q, out_head_weights
