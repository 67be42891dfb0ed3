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
def weight_product(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    member: tl.tensor,
    first_row: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    row_block: tl.constexpr,
) -> tl.tensor:
    """float32 [row_block, n]: some rows of one member of a stacked Matrix, times the vectors at the n `inputs`."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    row, member = first_row + tl.arange(0, row_block)[:, None], member.to(tl.int64)
    total = tl.zeros((row_block, inputs.shape[0]), tl.float32)
    if scales is None:
        step: tl.constexpr = 32 if dtype == tl.float32 else 64
        values += (member * rows + tl.minimum(row, rows - 1)) * columns
        for start in range(0, columns, step):
            column = start + tl.arange(0, step)[None, :]
            x = tl.load(inputs[:, None] + column, column < columns, 0.0)
            total = dot(tl.load(values + column, column < columns, 0.0), x.T, total)
    elif values.dtype.element_ty == tl.int16:
        word = tl.arange(0, 32)[None, :]
        values += member * (rows * columns // 4)
        scales += member * (rows * columns // 128)
        for block in range(columns // 128):
            words, exponents = tl.load(values + (block * rows + row) * 32 + word), tl.load(scales + block * rows + row)
            for group in tl.static_range(4):
                x = tl.load(inputs[:, None] + block * 128 + group * 32 + word)
                total = dot(_unpack_fp4(words, exponents, group).to(dtype), x.T, total)
        total *= _REMAINDER
    else:
        values += (member * rows + row) * columns
        scales += (member * (rows // 128) + first_row // 128) * (columns // 128)
        for block in range(columns // 128):
            column = block * 128 + tl.arange(0, 128)[None, :]
            weights = tl.load(values + column).to(tl.float32) * tl.load(scales + block)
            total = dot(weights.to(dtype), tl.load(inputs[:, None] + column).T, total)
    return total


def product_tiles(weights: Matrix, inputs: int, members: int, item_bytes: int) -> tuple[int, int, int, int]:
    """Rows, inputs, warps and stages, when about `members` matrices each get about `inputs`, a power of two."""
    if item_bytes == 4:
        return 32, 16, 4, 1
    if not weights.is_fp4:
        return (128, 128, 8, 3) if inputs > 128 else (64, min(max(inputs, 16), 64), 4, 5 if inputs <= 32 else 3)
    if inputs >= 128 and weights.rows % 256 == 0:
        return 256, 128, 8, 3
    return 64 if members <= 16 else 128, min(max(inputs, 8), 64), 4, 4 if inputs <= 8 else 3
