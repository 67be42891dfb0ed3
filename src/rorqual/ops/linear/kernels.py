"""The kernels of `ops.linear`. Large batches go to cuBLAS, once the weights are in a form that it takes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import ScalingType, pad, scaled_mm

from rorqual.ops.common.arithmetic import encode_fp8, scale_of
from rorqual.ops.common.formats import Fp8
from rorqual.ops.common.launch import MULTIPROCESSORS, await_inputs, hopper, launch, on_hopper, power_of_two
from rorqual.ops.linear.matmul_loops import Inputs, Stack, inputs_of, new_fp8, product_tiles, stack_of, weight_product
from rorqual.ops.linear.weight import Matrix
from rorqual.sizes import blocks

CUBLAS_SCALES_BLOCKS = torch.version.cuda is None or tuple(map(int, torch.version.cuda.split("."))) >= (12, 9)

_VALUES_AT_ONCE = 2048
_MOST_SPLITS = 8
_LARGE_BATCH, _LARGE_EXPANDED_BATCH = 128, 512
_MOST_EXPANDED_BYTES = 128 << 20  # what the memory plan keeps for one product
_SMALL_MATRIX_BYTES = 4 << 20
_STREAMED_BYTES = 64 << 20  # from here cuBLAS reads weights as fast as memory allows


@triton.jit
def store_fp8(x: tl.tensor, out: Inputs, token: tl.tensor, first_group: tl.tensor, width: tl.constexpr) -> None:
    """x is [groups, 128] of one token."""
    group = first_group + tl.arange(0, x.shape[0])[:, None]
    channel = group * 128 + tl.arange(0, 128)[None, :]
    values, exponents = encode_fp8(x)
    tl.store(out.data + token.to(tl.int64) * width + channel, values, channel < width)
    tl.store(out.scales + group * out.scale_stride + token, scale_of(exponents), group * 128 < width)


@triton.jit
def _quantize(x: tl.tensor, out: Inputs, width: tl.constexpr, groups: tl.constexpr) -> None:
    await_inputs()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * groups
    channel = (first + tl.arange(0, groups)[:, None]) * 128 + tl.arange(0, 128)[None, :]
    store_fp8(tl.load(x + token * width + channel, channel < width, 0.0).to(tl.float32), out, token, first, width)


def quantize(x: Tensor, group: int) -> Fp8:
    assert x.is_contiguous()
    (tokens, width), out = x.shape, new_fp8(x, x.shape[1])
    groups = power_of_two(blocks(width, 128), highest=_VALUES_AT_ONCE // 128)
    launch(_quantize, (tokens, blocks(width, 128 * groups)), x, inputs_of(out), width, groups)
    return out


@triton.jit(do_not_specialize=["groups"])
def _round_to_fp8(x: tl.tensor, out: tl.tensor, groups: int, width: tl.constexpr, block: tl.constexpr) -> None:
    await_inputs()
    group = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    place = group * width + tl.arange(0, width)[None, :]
    values, exponents = encode_fp8(tl.load(x + place, group < groups, 0.0).to(tl.float32))
    tl.store(out + place, values.to(tl.float32) * scale_of(exponents), group < groups)


def round_to_fp8(x: Tensor, group: int) -> Tensor:
    assert x.is_contiguous()
    out, grid = torch.empty_like(x), (blocks(x.numel(), _VALUES_AT_ONCE),)
    launch(_round_to_fp8, grid, x, out, x.numel() // group, group, _VALUES_AT_ONCE // group)
    return out


@triton.jit
def _expand(values: tl.tensor, scales: tl.tensor, out: tl.tensor, columns: tl.constexpr, block: tl.constexpr) -> None:
    await_inputs()
    row, column = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None], tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    scale = tl.load(scales + tl.program_id(1) * 32 // block * (columns // block) + column // block)
    place = row.to(tl.int64) * columns + column
    tl.store(out + place, tl.load(values + place).to(tl.float32) * scale)


def _expanded(weights: Matrix, dtype: torch.dtype) -> Tensor:
    if weights.scales is None:
        return weights.values
    out, columns = torch.empty_like(weights.values, dtype=dtype), weights.values.shape[-1]
    launch(_expand, (columns // 128, out.numel() // columns // 32), *weights[:2], out, columns, weights.block)
    return out


def _is_vector(x: Tensor | Fp8, weights: Matrix) -> bool:
    most = 8 if weights.values.nbytes <= _SMALL_MATRIX_BYTES else 2  # each token reads the weights again
    return x.shape[0] <= most and on_hopper() and weights.values.shape[-1] % 128 == 0


def _vector_product(x: Tensor | Fp8, weights: Matrix, dtype: torch.dtype, rounds: bool = False) -> Tensor:
    product: Tensor = hopper("linear").vector_product(x, weights, dtype, rounds)
    return product


def _is_large(x: Tensor | Fp8, weights: Matrix, fewest: int) -> bool:
    whole_blocks = weights.rows % 128 == 0 and weights.values.shape[-1] % 128 == 0
    return power_of_two(x.shape[0]) >= fewest and x.dtype == torch.bfloat16 and whole_blocks


def unrounded_linear(x: Tensor, weight: Matrix) -> Tensor:
    if _is_vector(x, weight) and weight.values.nbytes < _STREAMED_BYTES:
        return _vector_product(x, weight.split(1), torch.float32)
    return torch.mm(x, weight.values.T, out_dtype=torch.float32)


def fp8_linear(x: Tensor | Fp8, weight: Matrix, precise: bool) -> Tensor:
    if _is_vector(x, weight):
        return _vector_product(x, weight.split(1), x.dtype, rounds=isinstance(x, Tensor))
    if isinstance(x, Tensor) and (precise or weight.block != 128):
        return grouped_linear(round_to_fp8(x, weight.block)[:, None], weight.split(1))
    assert not precise
    x = x if isinstance(x, Fp8) else quantize(x, weight.block)
    if _is_large(x, weight, _LARGE_BATCH) and on_hopper() and CUBLAS_SCALES_BLOCKS and weight.block == 128:
        return _cublas_product(x, weight)
    return _product(x, weight.split(1))


def _cublas_product(x: Fp8, weight: Matrix) -> Tensor:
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


def grouped_linear(x: Tensor, weights: Matrix) -> Tensor:
    if _is_vector(x, weights):
        return _vector_product(x, weights, x.dtype)
    if not _is_large(x, weights, _LARGE_EXPANDED_BATCH) or 2 * weights.values.numel() > _MOST_EXPANDED_BYTES:
        return _product(x, weights)
    out = x.new_empty(*x.shape[:2], weights.rows)
    torch.bmm(x.transpose(0, 1), _expanded(weights, x.dtype).mT, out=out.transpose(0, 1))
    return out.flatten(1)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul(
    x: Inputs,
    weights: Stack,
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
    await_inputs()
    total = weight_product(x, pair, lane < tokens, weights, group, first_row, first, last, row_block, stages)
    row = first_row + tl.arange(0, row_block)[:, None]
    out += (split * tokens * groups + pair[None, :]).to(tl.int64) * weights.rows + row
    tl.store(out, total, (lane[None, :] < tokens) & (row < weights.rows))


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    parts: tl.tensor, out: tl.tensor, size: int, splits: int, most: tl.constexpr, block: tl.constexpr
) -> None:
    await_inputs()
    place = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(parts + place, place < size)
    for split in tl.static_range(1, most):
        total += tl.load(parts + split * size + place, (place < size) & (split < splits), 0.0)
    tl.store(out + place, total, place < size)


def _splits(programs: int, columns: int) -> int:
    """A small batch fills the GPU by splitting the columns."""
    return max(min(2 * MULTIPROCESSORS // programs, columns // 512, _MOST_SPLITS), 1) if columns > 2048 else 1


def _product(x: Tensor | Fp8, weights: Matrix) -> Tensor:
    (groups, rows, columns), tokens, inputs = weights.values.shape, x.shape[0], inputs_of(x)
    tiles = product_tiles(x, weights, power_of_two(tokens), groups)
    splits = _splits(blocks(rows, tiles.rows) * blocks(power_of_two(tokens), tiles.inputs) * groups, columns)
    out: Tensor = inputs.data.new_empty(tokens, groups * rows, dtype=x.dtype)
    parts = out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)
    grid = blocks(rows, tiles.rows), blocks(tokens, tiles.inputs), groups * splits
    arguments = inputs, stack_of(weights, columns), parts, tokens, groups, tiles.rows, tiles.inputs, tiles.stages
    launch(_grouped_matmul, grid, *arguments, num_warps=tiles.warps)
    if splits > 1:
        launch(_sum_splits, (blocks(out.numel(), 512),), parts, out, out.numel(), splits, _MOST_SPLITS, 512)
    return out
