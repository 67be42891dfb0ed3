"""The dense matmul of every GPU but Hopper, and of the formats and widths that Hopper's own kernels do not take.

A narrow matrix has too few tiles to fill a GPU, so its input channels are cut into splits. The matrix's shape alone
decides the splits, and their sums are added in order. A small batch gives each split its own program, and a second
kernel adds them. In a large batch, one program sums them in turn, which gives the same bits.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.linear.matmul_loops import (
    ActivationArgs,
    MatmulTiles,
    WeightArgs,
    build_activation_args,
    build_weight_args,
    choose_matmul_tiles,
    matmul_tile,
)
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv

# Only long rows are split, and each split keeps a minimum number of input channels.
_MAX_UNSPLIT_FEATURES = 2048
_MIN_SPLIT_FEATURES = 512
_MAX_SPLITS = 8
# A matrix is split until its splits have this many rows together, which makes two tiles for each SM of a large GPU.
_SPLIT_ROWS = 2 * 132 * 64
# The splits run in parallel up to this many programs for each SM. Beyond that, storing their sums costs too much.
_MAX_SPLIT_PROGRAMS_PER_SM = 4
# Float weights need no registers for a k-step's own sums, so from this many tokens they take square tiles.
_MIN_SQUARE_TILE_TOKENS = 512


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_matmul_kernel(
    x: ActivationArgs,  # [num_tokens, NUM_GROUPS, in_features] float or FP8
    weights: WeightArgs,  # [NUM_GROUPS, out_features, in_features] float or FP8
    out_ptr: tl.tensor,  # [num_tokens, NUM_GROUPS, out_features] float, or that in float32 for each parallel split
    num_tokens: int,
    NUM_GROUPS: tl.constexpr,
    SPLIT_K_STEPS: tl.constexpr,
    SPLITS_PER_PROGRAM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Each program computes BLOCK_M tokens by BLOCK_N output features of one group, over one split or all of them.

    The grid is (feature tiles, token tiles, parallel splits * NUM_GROUPS).
    """
    NUM_K_STEPS: tl.constexpr = (weights.in_features + 127) // 128
    # After the swizzle, neighboring programs share both operands, which keeps those in L2.
    m_tile, n_tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    first_row = n_tile * BLOCK_N
    group = tl.program_id(2) % NUM_GROUPS
    first_split = tl.program_id(2) // NUM_GROUPS
    tokens = m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    x_mask = tokens < num_tokens

    # From here on, `x` starts at the group's channels, and a row of it is a token.
    x = ActivationArgs(
        x.values_ptr + group * weights.in_features, x.scales_ptr + group * NUM_K_STEPS * x.scale_stride, x.scale_stride
    )

    pdl_wait()
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for split in range(SPLITS_PER_PROGRAM):
        start = (first_split + split) * SPLIT_K_STEPS
        end = tl.minimum(start + SPLIT_K_STEPS, NUM_K_STEPS)
        acc = matmul_tile(x, tokens, x_mask, weights, group, first_row, start, end, BLOCK_N, NUM_STAGES, NUM_GROUPS)
        total = acc if SPLITS_PER_PROGRAM == 1 else total + acc

    features = first_row + tl.arange(0, BLOCK_N)[:, None]
    out_rows = (first_split * num_tokens + tokens[None, :]).to(tl.int64) * NUM_GROUPS + group
    out_ptrs = out_ptr + (out_rows * weights.out_features + features)
    tl.store(out_ptrs, total, mask=x_mask[None, :] & (features < weights.out_features))


@triton.jit(do_not_specialize=["num_splits"])
def _sum_splits_kernel(
    partials_ptr: tl.tensor,  # [num_splits, numel] float32
    out_ptr: tl.tensor,  # [numel] float
    numel: int,
    num_splits: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program adds the split-K partial sums of BLOCK_SIZE outputs, in order. The grid is (output blocks,)."""
    pdl_wait()
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    first_ptrs = partials_ptr + offsets
    total = tl.load(first_ptrs, mask=offsets < numel)
    for split in tl.static_range(1, MAX_SPLITS):
        split_ptrs = partials_ptr + split * numel + offsets
        total += tl.load(split_ptrs, mask=(offsets < numel) & (split < num_splits), other=0.0)
    tl.store(out_ptr + offsets, total, mask=offsets < numel)


@cache
def _choose_split_k_steps(num_rows: int, in_features: int) -> int:
    """Returns the k-steps in one split of a stack with `num_rows` rows. This decides the order of its sums."""
    num_splits = min(_SPLIT_ROWS // num_rows, in_features // _MIN_SPLIT_FEATURES, _MAX_SPLITS)
    if in_features <= _MAX_UNSPLIT_FEATURES:
        num_splits = 1
    return cdiv(cdiv(in_features, 128), max(num_splits, 1))


def _choose_tiles(x: Tensor | Fp8Activations, weights: LinearWeight, token_bucket: int) -> MatmulTiles:
    if weights.values.itemsize == 2 and token_bucket >= _MIN_SQUARE_TILE_TOKENS:
        return MatmulTiles(block_n=128, block_m=128, num_warps=8, num_stages=3)
    return choose_matmul_tiles(x, rows_per_matrix=token_bucket)


def matmul(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype) -> Tensor:
    """Multiplies `x` by a float or FP8 matrix, or by a stack of them. See `kernels._matmul`."""
    *stack_shape, out_features, in_features = weights.values.shape
    num_groups = stack_shape[0] if stack_shape else 1
    num_rows = num_groups * out_features
    num_tokens = x.shape[0]
    split_k_steps = _choose_split_k_steps(num_rows, in_features)
    num_splits = cdiv(in_features, 128 * split_k_steps)

    token_bucket = next_power_of_2(num_tokens)
    tiles = _choose_tiles(x, weights, token_bucket)
    num_n_tiles = cdiv(out_features, tiles.block_n)
    num_split_programs = num_splits * num_groups * num_n_tiles * cdiv(token_bucket, tiles.block_m)
    is_parallel = num_split_programs <= _MAX_SPLIT_PROGRAMS_PER_SM * current_target().num_sms
    num_parallel_splits = num_splits if is_parallel else 1

    out = weights.values.new_empty(num_tokens, num_rows, dtype=dtype)
    if num_tokens == 0:
        return out
    partials = out if num_parallel_splits == 1 else out.new_empty(num_splits, *out.shape, dtype=torch.float32)
    launch(
        _grouped_matmul_kernel,
        (num_n_tiles, cdiv(num_tokens, tiles.block_m), num_parallel_splits * num_groups),
        build_activation_args(x),
        build_weight_args(weights, in_features),
        partials,
        num_tokens,
        NUM_GROUPS=num_groups,
        SPLIT_K_STEPS=split_k_steps,
        SPLITS_PER_PROGRAM=num_splits // num_parallel_splits,
        BLOCK_N=tiles.block_n,
        BLOCK_M=tiles.block_m,
        NUM_STAGES=tiles.num_stages,
        num_warps=tiles.num_warps,
    )
    if num_parallel_splits > 1:
        _sum_splits(partials, out)
    return out


def _sum_splits(partials: Tensor, out: Tensor) -> None:
    block_size = 512
    launch(
        _sum_splits_kernel,
        (cdiv(out.numel(), block_size),),
        partials,
        out,
        out.numel(),
        len(partials),
        MAX_SPLITS=_MAX_SPLITS,
        BLOCK_SIZE=block_size,
    )
