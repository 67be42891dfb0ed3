"""The kernels of `ops.linear`. Large batches go to cuBLAS, once the weights are in a form that it takes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import ScalingType, pad, scaled_mm

from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import exponent_to_scale, quantize_fp8
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import SPLIT_SMS, import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear.matmul_loops import (
    ActivationArgs,
    WeightArgs,
    allocate_fp8_activations,
    choose_matmul_tiles,
    make_activation_args,
    make_weight_args,
    matmul_tile,
)
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv

CUBLAS_SCALES_BLOCKS = torch.version.cuda is None or tuple(map(int, torch.version.cuda.split("."))) >= (12, 9)

_VALUES_PER_PROGRAM = 2048
_MAX_SPLITS = 8
_MIN_CUBLAS_FP8_TOKENS, _MIN_DEQUANTIZE_TOKENS = 128, 512
_MAX_DEQUANTIZED_BYTES = 128 << 20  # what the memory plan keeps for one product
_SMALL_WEIGHT_BYTES = 4 << 20
_MIN_CUBLAS_GEMV_BYTES = 64 << 20  # from here cuBLAS reads weights as fast as memory allows


@triton.jit
def store_fp8(x: tl.tensor, out: ActivationArgs, token: tl.tensor, first_group: tl.tensor, width: tl.constexpr) -> None:
    """x is [groups, 128] of one token."""
    group = first_group + tl.arange(0, x.shape[0])[:, None]
    channel = group * 128 + tl.arange(0, 128)[None, :]
    values, exponents = quantize_fp8(x)
    tl.store(out.data + token.to(tl.int64) * width + channel, values, channel < width)
    tl.store(out.scales + group * out.scale_stride + token, exponent_to_scale(exponents), group * 128 < width)


@triton.jit
def _quantize_activations_kernel(x: tl.tensor, out: ActivationArgs, width: tl.constexpr, groups: tl.constexpr) -> None:
    pdl_wait()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * groups
    channel = (first + tl.arange(0, groups)[:, None]) * 128 + tl.arange(0, 128)[None, :]
    store_fp8(tl.load(x + token * width + channel, channel < width, 0.0).to(tl.float32), out, token, first, width)


def quantize_activations(x: Tensor, group: int) -> Fp8Activations:
    assert x.is_contiguous()
    (tokens, width), out = x.shape, allocate_fp8_activations(x, x.shape[1])
    groups = next_power_of_2(cdiv(width, 128), maximum=_VALUES_PER_PROGRAM // 128)
    launch(
        _quantize_activations_kernel, (tokens, cdiv(width, 128 * groups)), x, make_activation_args(out), width, groups
    )
    return out


@triton.jit(do_not_specialize=["groups"])
def _round_to_fp8_kernel(x: tl.tensor, out: tl.tensor, groups: int, width: tl.constexpr, block: tl.constexpr) -> None:
    pdl_wait()
    group = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    place = group * width + tl.arange(0, width)[None, :]
    values, exponents = quantize_fp8(tl.load(x + place, group < groups, 0.0).to(tl.float32))
    tl.store(out + place, values.to(tl.float32) * exponent_to_scale(exponents), group < groups)


def round_to_fp8(x: Tensor, group: int) -> Tensor:
    assert x.is_contiguous()
    out, grid = torch.empty_like(x), (cdiv(x.numel(), _VALUES_PER_PROGRAM),)
    launch(_round_to_fp8_kernel, grid, x, out, x.numel() // group, group, _VALUES_PER_PROGRAM // group)
    return out


@triton.jit
def _dequantize_kernel(
    values: tl.tensor, scales: tl.tensor, out: tl.tensor, columns: tl.constexpr, block: tl.constexpr
) -> None:
    pdl_wait()
    row, column = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None], tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    scale = tl.load(scales + tl.program_id(1) * 32 // block * (columns // block) + column // block)
    place = row.to(tl.int64) * columns + column
    tl.store(out + place, tl.load(values + place).to(tl.float32) * scale)


def _dequantize(weights: LinearWeight, dtype: torch.dtype) -> Tensor:
    if weights.scales is None:
        return weights.values
    out, columns = torch.empty_like(weights.values, dtype=dtype), weights.values.shape[-1]
    launch(
        _dequantize_kernel,
        (columns // 128, out.numel() // columns // 32),
        *weights[:2],
        out,
        columns,
        weights.block_size,
    )
    return out


def _use_gemv(x: Tensor | Fp8Activations, weights: LinearWeight) -> bool:
    most = 8 if weights.values.nbytes <= _SMALL_WEIGHT_BYTES else 2  # each token reads the weights again
    return x.shape[0] <= most and current_target().is_hopper and weights.values.shape[-1] % 128 == 0


def _gemv(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype, rounds: bool = False) -> Tensor:
    product: Tensor = import_sm90_kernels("linear").gemv(x, weights, dtype, rounds)
    return product


def _use_cublas(x: Tensor | Fp8Activations, weights: LinearWeight, fewest: int) -> bool:
    whole_blocks = weights.out_features % 128 == 0 and weights.values.shape[-1] % 128 == 0
    return next_power_of_2(x.shape[0]) >= fewest and x.dtype == torch.bfloat16 and whole_blocks


def linear_fp32_out(x: Tensor, weight: LinearWeight) -> Tensor:
    if _use_gemv(x, weight) and weight.values.nbytes < _MIN_CUBLAS_GEMV_BYTES:
        return _gemv(x, weight.split_rows(1), torch.float32)
    return torch.mm(x, weight.values.T, out_dtype=torch.float32)


def fp8_linear(x: Tensor | Fp8Activations, weight: LinearWeight, precise: bool) -> Tensor:
    if _use_gemv(x, weight):
        return _gemv(x, weight.split_rows(1), x.dtype, rounds=isinstance(x, Tensor))
    if isinstance(x, Tensor) and (precise or weight.block_size != 128):
        return grouped_linear(round_to_fp8(x, weight.block_size)[:, None], weight.split_rows(1))
    assert not precise
    x = x if isinstance(x, Fp8Activations) else quantize_activations(x, weight.block_size)
    if (
        _use_cublas(x, weight, _MIN_CUBLAS_FP8_TOKENS)
        and current_target().has_cublas_block_scaling
        and weight.block_size == 128
    ):
        return _cublas_fp8_matmul(x, weight)
    return _triton_matmul(x, weight.split_rows(1))


def _cublas_fp8_matmul(x: Fp8Activations, weight: LinearWeight) -> Tensor:
    """It takes x with the spare rows that `new_fp8` made, and the weights' scales in fours."""
    assert weight.scales is not None
    (tokens, columns), padded, steps = x.shape, x.scales.stride(0), len(x.scales)
    values = x.values.as_strided((padded, columns), (columns, 1))
    scales = x.scales.as_strided((padded, steps), (1, padded)), ScalingType.BlockWise1x128
    in_fours = pad(weight.scales, (0, -steps % 4)) if steps % 4 else weight.scales
    product = scaled_mm(
        values, weight.values.T, *scales, in_fours.T, ScalingType.BlockWise128x128, output_dtype=x.dtype
    )
    return product[:tokens]


def grouped_linear(x: Tensor, weights: LinearWeight) -> Tensor:
    if _use_gemv(x, weights):
        return _gemv(x, weights, x.dtype)
    if not _use_cublas(x, weights, _MIN_DEQUANTIZE_TOKENS) or 2 * weights.values.numel() > _MAX_DEQUANTIZED_BYTES:
        return _triton_matmul(x, weights)
    out = x.new_empty(*x.shape[:2], weights.out_features)
    torch.bmm(x.transpose(0, 1), _dequantize(weights, x.dtype).mT, out=out.transpose(0, 1))
    return out.flatten(1)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul_kernel(
    x: ActivationArgs,
    weights: WeightArgs,
    out: tl.tensor,
    tokens: int,
    groups: tl.constexpr,
    row_block: tl.constexpr,
    token_block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    # Neighbouring programs share both operands, which keeps them in L2.
    token_tile, row_tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    first_row, group, split = row_tile * row_block, tl.program_id(2) % groups, tl.program_id(2) // groups
    lane = token_tile * token_block + tl.arange(0, token_block)
    pair = lane * groups + group
    steps: tl.constexpr = (weights.columns + 127) // 128
    share = tl.cdiv(steps, tl.num_programs(2) // groups)
    first, last = split * share, tl.minimum((split + 1) * share, steps)
    pdl_wait()
    total = matmul_tile(x, pair, lane < tokens, weights, group, first_row, first, last, row_block, stages)
    row = first_row + tl.arange(0, row_block)[:, None]
    out += (split * tokens * groups + pair[None, :]).to(tl.int64) * weights.rows + row
    tl.store(out, total, (lane[None, :] < tokens) & (row < weights.rows))


@triton.jit(do_not_specialize=["splits"])
def _sum_splits_kernel(
    parts: tl.tensor, out: tl.tensor, size: int, splits: int, most: tl.constexpr, block: tl.constexpr
) -> None:
    pdl_wait()
    place = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(parts + place, place < size)
    for split in tl.static_range(1, most):
        total += tl.load(parts + split * size + place, (place < size) & (split < splits), 0.0)
    tl.store(out + place, total, place < size)


def _choose_num_splits(programs: int, columns: int) -> int:
    """A small batch fills the GPU by splitting the columns."""
    return max(min(2 * SPLIT_SMS // programs, columns // 512, _MAX_SPLITS), 1) if columns > 2048 else 1


def _triton_matmul(x: Tensor | Fp8Activations, weights: LinearWeight) -> Tensor:
    (groups, rows, columns), tokens, inputs = weights.values.shape, x.shape[0], make_activation_args(x)
    tiles = choose_matmul_tiles(x, weights, next_power_of_2(tokens), groups)
    splits = _choose_num_splits(cdiv(rows, tiles.rows) * cdiv(next_power_of_2(tokens), tiles.inputs) * groups, columns)
    out: Tensor = inputs.data.new_empty(tokens, groups * rows, dtype=x.dtype)
    parts = out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)
    grid = cdiv(rows, tiles.rows), cdiv(tokens, tiles.inputs), groups * splits
    arguments = (
        inputs,
        make_weight_args(weights, columns),
        parts,
        tokens,
        groups,
        tiles.rows,
        tiles.inputs,
        tiles.stages,
    )
    launch(_grouped_matmul_kernel, grid, *arguments, num_warps=tiles.warps)
    if splits > 1:
        launch(_sum_splits_kernel, (cdiv(out.numel(), 512),), parts, out, out.numel(), splits, _MAX_SPLITS, 512)
    return out
