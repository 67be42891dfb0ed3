"""The kernels of `ops.linear`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.formats import FP8_BLOCK
from rorqual.ops.kernels.arithmetic import encode_fp8, scale_of
from rorqual.ops.kernels.launch import MULTIPROCESSORS, blocks, launch, power_of_two
from rorqual.ops.kernels.products import product_tiles, weight_product
from rorqual.ops.matrix import Matrix

_GROUPS_AT_ONCE = 16
_MOST_SPLITS = 8
_SMALL_BATCH = 256


@triton.jit(do_not_specialize=["groups"])
def _quantize(x: tl.tensor, out: tl.tensor, scales: tl.tensor | None, groups: int, block: tl.constexpr) -> None:
    """Without `scales`, it multiplies them back in."""
    group = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    place = group * 128 + tl.arange(0, 128)[None, :]
    values, exponents = encode_fp8(tl.load(x + place, group < groups, 0.0).to(tl.float32))
    if scales is None:
        tl.store(out + place, values.to(tl.float32) * scale_of(exponents), group < groups)
    else:
        tl.store(out + place, values, group < groups)
        tl.store(scales + group, scale_of(exponents), group < groups)


def _launch_quantize(x: Tensor, out: Tensor, scales: Tensor | None) -> None:
    assert x.is_contiguous()
    groups = x.numel() // FP8_BLOCK
    launch(_quantize, (blocks(groups, _GROUPS_AT_ONCE),), x, out, scales, groups, _GROUPS_AT_ONCE)


def round_to_fp8(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _launch_quantize(x, out, None)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _fp8_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    tokens: int,
    rows: int,
    columns: int,
    token_block: tl.constexpr,
    row_block: tl.constexpr,
) -> None:
    """The second axis of the grid splits the columns; `out` then has a partial sum for each split."""
    token_tiles, row_tiles = tl.cdiv(tokens, token_block), rows // row_block
    # Neighbouring programs share both operands, which keeps them in L2.
    tile = tl.program_id(0)
    token_tile, row_tile = tl.swizzle2d(tile // row_tiles, tile % row_tiles, token_tiles, row_tiles, 16)
    lane, row = token_tile * token_block + tl.arange(0, token_block), row_tile * row_block + tl.arange(0, row_block)
    token, column, steps = tl.minimum(lane, tokens - 1).to(tl.int64), tl.arange(0, 128)[None, :], columns // 128
    x += token[:, None] * columns + column
    weights += row[:, None].to(tl.int64) * columns + column
    x_scales += token * steps
    weight_scales += row_tile * row_block // 128 * steps

    # Weights are the product's rows when the batch is under the 64 that tensor cores want, or when they must be
    # widened, which only that operand allows in registers.
    weights_first: tl.constexpr = token_block < 64 or x.dtype.element_ty == tl.float16
    total = tl.zeros((row_block, token_block) if weights_first else (token_block, row_block), tl.float32)
    share = tl.cdiv(steps, tl.num_programs(1))
    for step in range(tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, steps)):
        inputs, block = tl.load(x + step * 128), tl.load(weights + step * 128)
        scale = tl.load(x_scales + step) * tl.load(weight_scales + step)
        if weights_first:
            total += tl.dot(block.to(inputs.dtype), inputs.T) * scale[None, :]
        else:
            total += tl.dot(inputs, block.T) * scale[:, None]
    if weights_first:
        total = total.T
    out += (tl.program_id(1) * tokens + token[:, None]) * rows + row[None, :]
    tl.store(out, total, lane[:, None] < tokens)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    parts: tl.tensor, out: tl.tensor, size: int, splits: int, most: tl.constexpr, block: tl.constexpr
) -> None:
    place = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(parts + place, place < size)
    for split in tl.static_range(1, most):
        total += tl.load(parts + split * size + place, (place < size) & (split < splits), 0.0)
    tl.store(out + place, total, place < size)


def fp8_tiles(tokens: int, rows: int, columns: int) -> tuple[int, int, int, int, int]:
    """Tokens, rows, splits, warps and stages. A small batch fills the GPU by splitting the columns."""
    bucket = power_of_two(tokens, 16)
    if bucket > _SMALL_BATCH:
        return 64, 128, 1, 4, 3 if columns > 2048 else 4
    token_block = min(bucket, 64)
    wanted = 2 * MULTIPROCESSORS // (bucket // token_block * rows // 64) if columns > 2048 else 1
    return token_block, 64, max(min(wanted, columns // 512, _MOST_SPLITS), 1), 4, 4


def fp8_linear(x: Tensor, weight: Matrix, precise: bool) -> Tensor:
    (tokens, columns), rows = x.shape, weight.rows
    if precise and tokens > _SMALL_BATCH:  # twice as fast here, since it never rescales its sums
        return grouped_linear(round_to_fp8(x)[:, None], weight.split(1))
    values = torch.empty_like(x, dtype=torch.float16 if precise else torch.float8_e4m3fn)
    scales = x.new_empty(tokens, columns // FP8_BLOCK, dtype=torch.float32)
    _launch_quantize(x, values, scales)
    token_block, row_block, splits, warps, stages = fp8_tiles(tokens, rows, columns)
    out = x.new_empty(tokens, rows)
    parts = out if splits == 1 else x.new_empty(splits, tokens, rows, dtype=torch.float32)
    grid = blocks(tokens, token_block) * (rows // row_block), splits
    arguments = values, scales, *weight, parts, tokens, rows, columns, token_block, row_block
    launch(_fp8_matmul, grid, *arguments, num_warps=warps, num_stages=stages)
    if splits > 1:
        launch(_sum_splits, (blocks(out.numel(), 512),), parts, out, out.numel(), splits, _MOST_SPLITS, 512)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,
    tokens: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    row_block: tl.constexpr,
    token_block: tl.constexpr,
) -> None:
    first_row, group = tl.program_id(0) * row_block, tl.program_id(2)
    lane = tl.program_id(1) * token_block + tl.arange(0, token_block)
    pair = tl.minimum(lane, tokens - 1).to(tl.int64) * tl.num_programs(2) + group
    total = weight_product(x + pair * columns, values, scales, group, first_row, rows, columns, row_block)
    row = first_row + tl.arange(0, row_block)[:, None]
    tl.store(out + pair[None, :] * rows + row, total, (lane[None, :] < tokens) & (row < rows))


def grouped_linear(x: Tensor, weights: Matrix) -> Tensor:
    (tokens, groups, columns), rows = x.shape, weights.rows
    row_block, token_block, warps, stages = product_tiles(weights, power_of_two(tokens), groups, x.itemsize)
    out = x.new_empty(tokens, groups * rows)
    grid = blocks(rows, row_block), blocks(tokens, token_block), groups
    arguments = x, *weights, out, tokens, rows, columns, row_block, token_block
    launch(_grouped_matmul, grid, *arguments, num_warps=warps, num_stages=stages)
    return out
