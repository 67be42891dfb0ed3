"""The inner loop of products in which only the weights are packed.

Weights are the rows of the tensor cores' product. So they are unpacked in registers, and a batch can be as narrow as
8 columns.
"""

import triton
import triton.language as tl

from rorqual.ops.kernels.arithmetic import dot
from rorqual.ops.matrix import FP4_MAX_EXPONENT, Matrix

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter cannot run assembly
_RAISED = tl.constexpr(254 - FP4_MAX_EXPONENT)  # added to FP4 scales, to undo most of the 2^-126 below
_REMAINDER = tl.constexpr(2.0 ** (FP4_MAX_EXPONENT - 128))

# Two words at a time. The multiplication copies a nibble to bits 15-12 and 9-6; the mask keeps the sign of one copy
# and the rest of the other. Read as a bfloat16, that is 2^-126 times the FP4 value.
_UNPACK = tl.constexpr("""{
    .reg .b32 bits, zero;
    shr.b32 bits, $1, $3;
    and.b32 bits, bits, 0x000F000F;
    mul.lo.u32 bits, bits, 0x1040;
    and.b32 bits, bits, 0x81C081C0;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, bits, $2, zero;
}""")


@triton.jit
def _unpack_fp4(words: tl.tensor, exponents: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """int16 [rows, 32] and int32 [rows, 1] -> one group's weights in bfloat16, over _REMAINDER."""
    scale = ((((exponents >> (8 * group)) & 255) + _RAISED) << 7).to(tl.int16)
    if _INTERPRETED:
        bits = ((((words.to(tl.int32) >> (4 * group)) & 15) * 0x1040) & 0x81C0) << 16
        factor = (scale.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        return (bits.to(tl.float32, bitcast=True) * factor).to(tl.bfloat16)
    else:
        shift = tl.full(words.shape, 4 * group, tl.int32)
        return tl.inline_asm_elementwise(_UNPACK, "=r,r,r,r,r", [words, scale, shift], tl.bfloat16, True, pack=2)


@triton.jit
def _load_columns(rows: tl.tensor, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    if columns % 128 == 0:
        return tl.load(rows + column)
    else:
        return tl.load(rows + column, column < columns, 0.0)


@triton.jit
def _load_inputs(inputs: tl.tensor, live: tl.tensor, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    """Spare lanes are masked. If they read a live row again, every program would queue for the same lines of L2."""
    return tl.load(inputs + column, live if columns % 128 == 0 else live & (column < columns), 0.0).T


@triton.jit
def weight_product(
    inputs: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    member: tl.tensor,
    first_row: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
    row_block: tl.constexpr,
) -> tl.tensor:
    """float32 [row_block, n]: some rows of one member of a stacked Matrix, times the vectors at the n `inputs`.

    Only the `live` inputs are read. A step is 128 columns.
    """
    dtype: tl.constexpr = inputs.dtype.element_ty
    row, member, inputs = first_row + tl.arange(0, row_block)[:, None], member.to(tl.int64), inputs[:, None]
    live = live[:, None]
    if rows % row_block != 0:
        row = tl.minimum(row, rows - 1)
    total = tl.zeros((row_block, inputs.shape[0]), tl.float32)
    if scales is None:
        width: tl.constexpr = 32 if dtype == tl.float32 else 64
        values += (member * rows + row) * columns
        for start in range(first_step * 128, tl.minimum(last_step * 128, columns), width):
            column = start + tl.arange(0, width)[None, :]
            total = dot(_load_columns(values, column, columns), _load_inputs(inputs, live, column, columns), total)
    elif values.dtype.element_ty == tl.int16:
        word = tl.arange(0, 32)[None, :]
        values += member * (rows * ((columns + 127) // 128) * 32)
        scales += member * (rows * ((columns + 127) // 128))
        for step in range(first_step, last_step):
            words, exponents = tl.load(values + (step * rows + row) * 32 + word), tl.load(scales + step * rows + row)
            for group in tl.static_range(4):
                x = _load_inputs(inputs, live, step * 128 + group * 32 + word, columns)
                total = dot(_unpack_fp4(words, exponents, group).to(dtype), x, total)
        total *= _REMAINDER
    else:
        lane = tl.arange(0, 128)[None, :]
        values += (member * rows + row) * columns
        scales += (member * (rows // block) + (first_row if block >= row_block else row) // block) * (columns // block)
        for step in range(first_step, last_step):
            # Each register's column is known when this compiles, so choosing its scale costs nothing.
            scale = tl.load(scales + step * (128 // block))
            for part in tl.static_range(1, 128 // block):
                later = tl.load(scales + tl.minimum(step * (128 // block) + part, columns // block - 1))
                scale = tl.where(lane >= part * block, later, scale)
            weights = _load_columns(values, step * 128 + lane, columns).to(tl.float32) * scale
            total = dot(weights.to(dtype), _load_inputs(inputs, live, step * 128 + lane, columns), total)
    return total


def product_tiles(weights: Matrix, inputs: int, members: int, item_bytes: int) -> tuple[int, int, int, int]:
    """Rows, inputs, warps and stages, when about `members` matrices each get about `inputs`, a power of two."""
    if item_bytes == 4:
        return 32, 16, 4, 1
    if not weights.is_fp4:
        if inputs >= 128:
            return 128, 128 if inputs > 128 else 64, 8, 3
        return 64, max(inputs, 16), 4, 5 if inputs <= 32 else 3
    if inputs >= 128 and weights.rows % 256 == 0:
        return 256, 128, 8, 3
    return 64 if members <= 16 else 128, min(max(inputs, 8), 64), 4, 4 if inputs <= 8 else 3
