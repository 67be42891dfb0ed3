"""The kernels of `ops.linear`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.kernels.arithmetic import encode_fp8, scale_of
from rorqual.ops.kernels.launch import MULTIPROCESSORS, blocks, launch, power_of_two
from rorqual.ops.kernels.products import product_tiles, weight_product
from rorqual.ops.matrix import Matrix

_VALUES_AT_ONCE = 2048
_MOST_SPLITS = 8
_SMALL_BATCH = 256


@triton.jit(do_not_specialize=["groups"])
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor | None, groups: int, width: tl.constexpr, block: tl.constexpr
) -> None:
    """Without `scales`, it multiplies them back in."""
    group = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    place = group * width + tl.arange(0, width)[None, :]
    values, exponents = encode_fp8(tl.load(x + place, group < groups, 0.0).to(tl.float32))
    if scales is None:
        tl.store(out + place, values.to(tl.float32) * scale_of(exponents), group < groups)
    else:
        tl.store(out + place, values, group < groups)
        tl.store(scales + group, scale_of(exponents), group < groups)


def _launch_quantize(x: Tensor, out: Tensor, scales: Tensor | None, group: int) -> None:
    assert x.is_contiguous()
    grid = (blocks(x.numel(), _VALUES_AT_ONCE),)
    launch(_quantize, grid, x, out, scales, x.numel() // group, group, _VALUES_AT_ONCE // group)


def round_to_fp8(x: Tensor, group: int) -> Tensor:
    out = torch.empty_like(x)
    _launch_quantize(x, out, None, group)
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
    token, column, steps = lane.to(tl.int64), tl.arange(0, 128)[None, :], columns // 128
    x += token[:, None] * columns + column
    weights += row[:, None].to(tl.int64) * columns + column
    x_scales += token * steps
    weight_scales += row_tile * row_block // 128 * steps

    weights_first: tl.constexpr = token_block < 64  # tensor cores want at least 64 rows
    total = tl.zeros((row_block, token_block) if weights_first else (token_block, row_block), tl.float32)
    share = tl.cdiv(steps, tl.num_programs(1))
    for step in range(tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, steps)):
        inputs, block = tl.load(x + step * 128, lane[:, None] < tokens, 0.0), tl.load(weights + step * 128)
        scale = tl.load(x_scales + step, lane < tokens, 0.0) * tl.load(weight_scales + step)
        if weights_first:
            total += tl.dot(block, inputs.T) * scale[None, :]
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


def _splits(programs: int, columns: int) -> int:
    """A small batch fills the GPU by splitting the columns."""
    return max(min(2 * MULTIPROCESSORS // programs, columns // 512, _MOST_SPLITS), 1) if columns > 2048 else 1


def _parts(out: Tensor, splits: int) -> Tensor:
    return out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)


def _summed(parts: Tensor, out: Tensor) -> Tensor:
    if parts is not out:
        launch(_sum_splits, (blocks(out.numel(), 512),), parts, out, out.numel(), len(parts), _MOST_SPLITS, 512)
    return out


def fp8_tiles(tokens: int, rows: int, columns: int) -> tuple[int, int, int, int, int]:
    """Tokens, rows, splits, warps and stages."""
    bucket = power_of_two(tokens, 16)
    if bucket > _SMALL_BATCH:
        return 64, 128, 1, 4, 3 if columns > 2048 else 4
    token_block = min(bucket, 64)
    return token_block, 64, _splits(bucket // token_block * rows // 64, columns), 4, 4


def fp8_linear(x: Tensor, weight: Matrix, precise: bool) -> Tensor:
    (tokens, columns), rows = x.shape, weight.rows
    if precise or weight.block != 128:  # FP8 tensor cores would have to stop and rescale after every block
        return grouped_linear(round_to_fp8(x, weight.block)[:, None], weight.split(1))
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, columns // weight.block, dtype=torch.float32)
    _launch_quantize(x, values, scales, weight.block)
    token_block, row_block, splits, warps, stages = fp8_tiles(tokens, rows, columns)
    out = x.new_empty(tokens, rows)
    parts, grid = _parts(out, splits), (blocks(tokens, token_block) * (rows // row_block), splits)
    arguments = values, scales, *weight, parts, tokens, rows, columns, token_block, row_block
    launch(_fp8_matmul, grid, *arguments, num_warps=warps, num_stages=stages)
    return _summed(parts, out)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,
    tokens: int,
    groups: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
    row_block: tl.constexpr,
    token_block: tl.constexpr,
) -> None:
    # Neighbouring programs share both operands, which keeps them in L2.
    token_tile, row_tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    first_row, group, split = row_tile * row_block, tl.program_id(2) % groups, tl.program_id(2) // groups
    lane = token_tile * token_block + tl.arange(0, token_block)
    pair = lane.to(tl.int64) * groups + group
    steps: tl.constexpr = (columns + 127) // 128
    share = tl.cdiv(steps, tl.num_programs(2) // groups)
    first, last = split * share, tl.minimum((split + 1) * share, steps)
    inputs, live = x + pair * columns, lane < tokens
    total = weight_product(inputs, live, values, scales, group, first_row, first, last, rows, columns, block, row_block)
    row = first_row + tl.arange(0, row_block)[:, None]
    out += (split * tokens * groups + pair[None, :]) * rows + row
    tl.store(out, total, (lane[None, :] < tokens) & (row < rows))


def grouped_linear(x: Tensor, weights: Matrix) -> Tensor:
    (tokens, groups, columns), rows, bucket = x.shape, weights.rows, power_of_two(len(x))
    row_block, token_block, warps, stages = product_tiles(weights, bucket, groups, x.itemsize)
    splits = _splits(blocks(rows, row_block) * blocks(bucket, token_block) * groups, columns)
    out = x.new_empty(tokens, groups * rows)
    parts, grid = _parts(out, splits), (blocks(rows, row_block), blocks(tokens, token_block), groups * splits)
    arguments = x, *weights, parts, tokens, groups, rows, columns, weights.block, row_block, token_block
    launch(_grouped_matmul, grid, *arguments, num_warps=warps, num_stages=stages)
    return _summed(parts, out)
