"""The inner loops of products with packed weights.

Weights are the rows of the tensor cores' product. So they are unpacked in registers, and a batch can be as narrow as
16 columns. A step is 128 channels.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import dot, exponent_to_scale, fp4_bits_to_float, lookup_fp4_half, unpack_fp4_half
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import IS_INTERPRETED, cached_constexpr
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv, round_up

# Four e4m3 values. Shifted into a bfloat16 they mean 2^-120 times as much.
_FP8_TO_BFLOAT16_ASM = tl.constexpr("""{
    .reg .b32 a, b, factor, zero;
    mov.b32 factor, 0x7B807B80; mov.b32 zero, 0x80008000;
    prmt.b32 a, $2, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
    prmt.b32 b, $2, 0, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;
    fma.rn.bf16x2 $0, a, factor, zero; fma.rn.bf16x2 $1, b, factor, zero;
}""")


class WeightArgs(NamedTuple):
    """A stacked Matrix as a kernel sees it. The data stand in for parts that it lacks."""

    data: tl.tensor
    scales: tl.tensor
    peaks: tl.tensor
    rows: tl.constexpr
    columns: tl.constexpr
    block: tl.constexpr
    wide: tl.constexpr
    record: tl.constexpr  # bytes from one member to the next, in every part; 0 if each part is contiguous


class ActivationArgs(NamedTuple):
    """Rows of floats, or an Fp8."""

    data: tl.tensor
    scales: tl.tensor
    scale_stride: int


class MatmulTiles(NamedTuple):
    rows: int
    inputs: int
    warps: int
    stages: int


def make_weight_args(weights: LinearWeight, columns: int) -> WeightArgs:
    parts = (weights.values if part is None else part for part in weights[:3])
    record = 0 if weights.values.is_contiguous() else weights.values.stride(0) * weights.values.itemsize
    return WeightArgs(
        *parts,
        *map(cached_constexpr, (weights.out_features, columns, weights.block_size, weights.has_wide_scales, record)),
    )


def make_activation_args(x: Tensor | Fp8Activations) -> ActivationArgs:
    return (
        ActivationArgs(x.values, x.scales, x.scales.stride(0))
        if isinstance(x, Fp8Activations)
        else ActivationArgs(x, x, 0)
    )


def allocate_fp8_activations(like: Tensor, width: int) -> Fp8Activations:
    """Both parts are views of a multiple of 16 rows, which cuBLAS needs, and which keeps the stride's alignment."""
    rows = round_up(len(like), 16)
    values = like.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = like.new_empty(cdiv(width, 128), rows, dtype=torch.float32)
    return Fp8Activations(values[: len(like)], scales[:, : len(like)], 128, like.dtype)


@triton.jit
def locate_matrix(part: tl.tensor, member: tl.tensor, size: tl.constexpr, record: tl.constexpr) -> tl.tensor:
    """Where a member starts in one part of a stack, in which it has `size` elements."""
    return part + member.to(tl.int64) * (record * 8 // part.dtype.element_ty.primitive_bitwidth if record else size)


@triton.jit
def dequantize_fp4_half(
    codes: tl.tensor, depths: tl.tensor, byte: tl.tensor, half: tl.constexpr, wide: tl.constexpr
) -> tl.tensor:
    """From these bytes of a step, the weights in one half of it, in units of 2^-6 of their row's peak."""
    depth = depths >> 8 * (2 * half + byte // 32) & 255
    if wide or IS_INTERPRETED:
        values = fp4_bits_to_float(unpack_fp4_half(codes, half)) * exponent_to_scale(
            tl.maximum(127 + 14 + 6 - depth, 0)
        )
        return values.to(tl.bfloat16 if wide else tl.float8e4nv)
    else:
        return lookup_fp4_half(codes, 0x6C686000 - depth * 0x08080800, 0x7C787470 - depth * 0x08080808, half)


@triton.jit
def _upcast_fp8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not IS_INTERPRETED:
        return tl.inline_asm_elementwise(_FP8_TO_BFLOAT16_ASM, "=r,=r,r", [x], tl.bfloat16, True, pack=4)
    else:
        return x.to(dtype)


@triton.jit
def _load_weights(rows: tl.tensor, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    if columns % 128 == 0:
        return tl.load(rows + column)
    else:
        return tl.load(rows + column, column < columns, 0.0)


@triton.jit
def _load_activations(inputs: tl.tensor, live: tl.tensor, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    """Spare lanes are masked. If they read a live row again, every program would queue for the same lines of L2."""
    return tl.load(inputs + column, live if columns % 128 == 0 else live & (column < columns), 0.0).T


@triton.jit
def _load_block_scale(weights: WeightArgs, scales: tl.tensor, step: tl.tensor, part: tl.constexpr) -> tl.tensor:
    index = step * (128 // weights.block) + part
    return tl.load(
        scales + (index if weights.columns % 128 == 0 else tl.minimum(index, weights.columns // weights.block - 1))
    )


@triton.jit
def matmul_tile(
    x: ActivationArgs,
    index: tl.tensor,
    live: tl.tensor,
    weights: WeightArgs,
    member: tl.tensor,
    first_row: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    row_block: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """float32 [row_block, n]: some rows of one member, times the n rows of x at `index`. Only `live` ones are read."""
    dtype: tl.constexpr = x.data.dtype.element_ty
    rows: tl.constexpr = weights.rows
    columns: tl.constexpr = weights.columns
    block: tl.constexpr = weights.block
    row = first_row + tl.arange(0, row_block)[:, None]
    inputs, live_rows = x.data + index.to(tl.int64)[:, None] * columns, live[:, None]
    if rows % row_block != 0:
        row = tl.minimum(row, rows - 1)
    total = tl.zeros((row_block, index.shape[0]), tl.float32)
    if weights.data.dtype.element_ty == tl.uint8:
        words: tl.constexpr = rows * ((columns + 127) // 128)
        byte, data = tl.arange(0, 32)[None, :], locate_matrix(weights.data, member, 64 * words, weights.record)
        scales = locate_matrix(weights.scales, member, words, weights.record)
        for step in tl.range(first_step, last_step, num_stages=stages):
            depths, part = tl.load(scales + (step * rows + row)), None
            for start in tl.static_range(0, 64, 32):  # one group to a product, or Triton would expand in shared memory
                codes = tl.load(data + ((step * rows + row) * 64 + start + byte))
                for half in tl.static_range(2):
                    expanded = dequantize_fp4_half(codes, depths, start, half, weights.wide)
                    values = _load_activations(inputs, live_rows, step * 128 + half * 64 + start + byte, columns)
                    part = dot(expanded, values.to(expanded.dtype), part)
            total += part * tl.load(x.scales + step * x.scale_stride + index, live, 0.0)[None, :]
        return total * (
            exponent_to_scale(tl.load(locate_matrix(weights.peaks, member, rows, weights.record) + row)) * 2.0**-6
        )
    elif block == 0:
        width: tl.constexpr = 32 if dtype == tl.float32 else 64
        values = locate_matrix(weights.data, member, rows * columns, weights.record) + row * columns
        for start in tl.range(first_step * 128, tl.minimum(last_step * 128, columns), width, num_stages=stages):
            column = start + tl.arange(0, width)[None, :]
            total = dot(
                _load_weights(values, column, columns), _load_activations(inputs, live_rows, column, columns), total
            )
        return total
    else:
        values = locate_matrix(weights.data, member, rows * columns, weights.record) + row * columns
        scales = locate_matrix(weights.scales, member, rows // block * (columns // block), weights.record)
        scales += (first_row if block >= row_block else row) // block * (columns // block)
        excess = tl.zeros_like(total)
        for step in tl.range(first_step, last_step, num_stages=stages):
            input_scale = 1.0
            if dtype == tl.float8e4nv:
                input_scale = tl.load(x.scales + step * x.scale_stride + index, live, 0.0)[None, :]
            for part in tl.static_range(128 // block):
                column = step * 128 + part * block + tl.arange(0, block)[None, :]
                a, b = _load_weights(values, column, columns), _load_activations(inputs, live_rows, column, columns)
                term = dot(_upcast_fp8(a, b.dtype), b) * (_load_block_scale(weights, scales, step, part) * input_scale)
                if dtype == tl.bfloat16 and index.shape[0] == 16:
                    # The terms are nearly exact, and so few inputs leave time for Kahan's sum: fewer roundings flip.
                    term -= excess
                    excess = (total + term) - total - term
                total += term
        return total


def choose_matmul_tiles(x: Tensor | Fp8Activations, weights: LinearWeight, inputs: int, members: int) -> MatmulTiles:
    """When about `members` matrices each get about `inputs`, a power of two."""
    if isinstance(x, Tensor) and x.itemsize == 4:
        return MatmulTiles(32, 16, 4, 1)
    if weights.is_fp4:
        return MatmulTiles(64 if members <= 16 else 128, min(max(inputs, 16), 64), 4, 4 if inputs <= 16 else 3)
    if inputs >= 128:
        return MatmulTiles(128, 128 if inputs > 128 and current_target().is_hopper else 64, 8, 3)
    return MatmulTiles(64, max(inputs, 16), 4, 5 if inputs <= 16 else 4 if inputs == 32 else 3)
