"""Chooses among Hopper's three matmul kernels, and their tiles.

All three compute the same sums, so no choice in this file changes a bit of the result. The tensor cores sum each k-step
of 128 channels from zero, in order. That "term" is multiplied by its scales, and the terms are added in order in
float32. Scales are powers of two, so it does not matter whether they are applied to a term or to its operands.

The choices depend on the number of tokens only once that is rounded up to a power of two, so that a few warm-up steps
compile every variant.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.linear import sm90_few_tokens, sm90_large_tiles, sm90_small_tiles
from rorqual.ops.linear.activations import dequantize_activations, quantize_for_matmul, round_to_fp8
from rorqual.ops.linear.matmul_loops import allocate_fp8_activations
from rorqual.ops.linear.sm90_small_tiles import Tiles
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv

_MAX_FEW_TOKENS = 4
_MAX_FEW_TOKENS_WEIGHT_BYTES = 24 << 20
_FEW_TOKENS_PROGRAM_BYTES = 64 << 10
_MAX_SHARED_BYTES = 200 << 10
_DECODE_SHARED_BYTES = 120 << 10
_MAX_DECODE_TOKENS = 32
_MIN_DEQUANTIZE_TOKENS = 2048
_MAX_DEQUANTIZED_BYTES = 128 << 20  # The memory plan reserves this much for one matmul.


class _Problem(NamedTuple):
    """Everything that the choice of a kernel depends on."""

    token_bucket: int  # The number of tokens, rounded up to a power of two.
    num_groups: int
    out_features: int
    num_k_steps: int
    x_itemsize: int  # The bytes of an activation on the tensor cores.
    w_itemsize: int
    num_sms: int

    @property
    def weight_bytes(self) -> int:
        return self.num_groups * self.out_features * self.num_k_steps * 128 * self.w_itemsize

    def count_tiles(self, block_n: int, block_m: int) -> int:
        return self.num_groups * cdiv(self.out_features, block_n) * cdiv(self.token_bucket, block_m)


def _describe_problem(num_tokens: int, weights: LinearWeight, x_itemsize: int) -> _Problem:
    *stack_shape, out_features, in_features = weights.values.shape
    return _Problem(
        token_bucket=next_power_of_2(num_tokens),
        num_groups=stack_shape[0] if stack_shape else 1,
        out_features=out_features,
        num_k_steps=in_features // 128,
        x_itemsize=x_itemsize,
        w_itemsize=weights.values.itemsize,
        num_sms=current_target().num_sms,
    )


@cache
def _choose_few_tokens_tiles(problem: _Problem) -> tuple[int, int] | None:
    """Returns the features and the tokens of a tile of `sm90_few_tokens`, or None if that kernel does not suit."""
    if problem.x_itemsize != 2 or problem.num_groups > 1 or problem.token_bucket > 2 * _MAX_FEW_TOKENS:
        return None
    if problem.weight_bytes > _MAX_FEW_TOKENS_WEIGHT_BYTES:
        return None
    block_m = min(problem.token_bucket, _MAX_FEW_TOKENS)
    row_bytes = problem.num_k_steps * 128 * problem.w_itemsize
    smallest = 16 // problem.w_itemsize
    block_n = next((size for size in (32, 16) if size * row_bytes <= _FEW_TOKENS_PROGRAM_BYTES), smallest)
    shared_bytes = sm90_few_tokens.count_shared_bytes(problem.num_k_steps, problem.w_itemsize, block_n, block_m)
    if problem.out_features % block_n or shared_bytes > _MAX_SHARED_BYTES:
        return None
    return block_n, block_m


@cache
def _suits_large_tiles(problem: _Problem) -> bool:
    if problem.num_k_steps < sm90_large_tiles.MIN_K_STEPS:
        return False
    if problem.out_features % (sm90_large_tiles.BLOCK_N if problem.num_groups > 1 else 16):
        return False
    can_dequantize = (
        problem.token_bucket >= _MIN_DEQUANTIZE_TOKENS and 2 * problem.weight_bytes <= _MAX_DEQUANTIZED_BYTES
    )
    if problem.w_itemsize < problem.x_itemsize and not can_dequantize:
        return False
    num_tiles = problem.count_tiles(sm90_large_tiles.BLOCK_N, sm90_large_tiles.BLOCK_M)
    return problem.token_bucket >= sm90_large_tiles.BLOCK_M and num_tiles > 0.6 * problem.num_sms


def _estimate_cycles(problem: _Problem, block_m: int, num_consumers: int, fold: int) -> float:
    block_n = 64 * num_consumers // fold
    loading = 128 * (block_n * problem.w_itemsize + block_m * problem.x_itemsize) / 40
    multiplying = 2.4 * num_consumers * block_m * problem.x_itemsize
    if problem.w_itemsize < problem.x_itemsize:
        multiplying += 250 * num_consumers / fold
    num_waves = cdiv(problem.count_tiles(block_n, block_m), problem.num_sms)
    return num_waves * max(loading, multiplying + 100 / fold)


@cache
def _choose_small_tiles(problem: _Problem) -> Tiles:
    shapes = [(block_m, num_consumers, 1) for num_consumers in (1, 2) for block_m in (128, 64, 32, 16, 8)]
    if problem.num_k_steps % 2 == 0 and problem.out_features % 8 == 0:
        shapes += [(block_m, 1, 2) for block_m in (32, 16, 8)]
    block_m, num_consumers, fold = min(shapes, key=lambda shape: _estimate_cycles(problem, *shape))
    if problem.token_bucket <= 8 and problem.x_itemsize == 1 and problem.count_tiles(64, 8) > 3 * problem.num_sms:
        stage_matmuls = 2 - problem.num_k_steps % 2
        return Tiles(
            block_m=8,
            num_consumers=1,
            fold=1,
            stage_matmuls=stage_matmuls,
            num_stages=4 // stage_matmuls,
            programs_per_sm=4,
        )

    matmul_bytes = 128 * (64 * num_consumers * problem.w_itemsize + fold * block_m * problem.x_itemsize)
    is_decode = problem.token_bucket <= _MAX_DECODE_TOKENS
    budget = _DECODE_SHARED_BYTES if is_decode else _MAX_SHARED_BYTES
    num_matmuls = max((budget - (16 << 10) * (fold == 2)) // matmul_bytes, 3)
    max_stage_matmuls = min(num_matmuls // 3, 128 // (block_m * fold), 4 // fold)
    stage_matmuls = next((n for n in (4, 2) if n <= max_stage_matmuls and problem.num_k_steps % (n * fold) == 0), 1)
    return Tiles(
        block_m=block_m,
        num_consumers=num_consumers,
        fold=fold,
        stage_matmuls=stage_matmuls,
        num_stages=num_matmuls // stage_matmuls,
    )


def matmul(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype) -> Tensor:
    """Multiplies `x` by a 16-bit or FP8 matrix, or by a stack of them. See `kernels._matmul`."""
    problem = _describe_problem(x.shape[0], weights, x.itemsize if isinstance(x, Tensor) else 1)
    out = weights.values.new_empty(x.shape[0], problem.num_groups * problem.out_features, dtype=dtype)
    if tile := _choose_few_tokens_tiles(problem):
        sm90_few_tokens.matmul(x, weights, out, *tile, round_input=False)
    elif _suits_large_tiles(problem):
        sm90_large_tiles.matmul(x, _convert_weights(weights, x), out)
    else:
        sm90_small_tiles.matmul(x, weights, out, _choose_small_tiles(problem))
    return out


def precise_matmul(x: Tensor | Fp8Activations, weight: LinearWeight) -> Tensor:
    """Multiplies activations, rounded to FP8, by an FP8 matrix on the 16-bit tensor cores."""
    if tile := _choose_few_tokens_tiles(_describe_problem(x.shape[0], weight, x_itemsize=2)):
        out = weight.values.new_empty(x.shape[0], weight.out_features, dtype=x.dtype)
        sm90_few_tokens.matmul(x, weight, out, *tile, round_input=isinstance(x, Tensor))
        return out
    rounded = round_to_fp8(x, 128) if isinstance(x, Tensor) else dequantize_activations(x)
    return matmul(rounded, weight, x.dtype)


def quantized_matmul(x: Tensor | Fp8Activations, weights: LinearWeight) -> Fp8Activations:
    """Multiplies like `matmul`, and quantizes the result for the next matmul."""
    problem = _describe_problem(x.shape[0], weights, x.itemsize if isinstance(x, Tensor) else 1)
    has_whole_tiles = problem.out_features % sm90_large_tiles.BLOCK_N == 0
    if not (_suits_large_tiles(problem) and has_whole_tiles and x.dtype == torch.bfloat16):
        return quantize_for_matmul(matmul(x, weights, x.dtype))
    like = x if isinstance(x, Tensor) else x.values.view(x.dtype)
    out = allocate_fp8_activations(like, problem.num_groups * problem.out_features)
    sm90_large_tiles.matmul(x, _convert_weights(weights, x), out)
    return out


@triton.jit
def _dequantize_kernel(
    values_ptr: tl.tensor,  # [num_rows, IN_FEATURES] float8_e4m3fn
    scales_ptr: tl.tensor,  # [num_rows / 128, IN_FEATURES / 128] float32
    out_ptr: tl.tensor,  # [num_rows, IN_FEATURES] 16-bit
    IN_FEATURES: tl.constexpr,
) -> None:
    """Each program dequantizes 32 rows by 128 columns of FP8 weights. The grid is (k-steps, row tiles)."""
    rows = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None]
    columns = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    offsets = rows * IN_FEATURES + columns
    scale = tl.load(scales_ptr + tl.program_id(1) // 4 * (IN_FEATURES // 128) + tl.program_id(0))
    values = tl.load(values_ptr + offsets)
    pdl_wait()
    tl.store(out_ptr + offsets, values.to(tl.float32) * scale)


def _convert_weights(weights: LinearWeight, x: Tensor | Fp8Activations) -> LinearWeight:
    """Returns the weights in the format of `x`.

    Converting FP8 weights inside the matmul would repeat the work for every tile of tokens, and slow the tensor cores.
    """
    if weights.scales is None or isinstance(x, Fp8Activations):
        return weights
    out = torch.empty_like(weights.values, dtype=x.dtype)
    in_features = out.shape[-1]
    grid = (in_features // 128, out.numel() // in_features // 32)
    launch(_dequantize_kernel, grid, weights.values, weights.scales, out, IN_FEATURES=in_features)
    return LinearWeight(out)
