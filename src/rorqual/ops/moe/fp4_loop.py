"""The portable inner loop for FP4 weights, and its tile sizes. `linear/matmul_loops.py` has the other formats'."""

import triton
import triton.language as tl

from rorqual.ops.common.arithmetic import dot, exponent_to_scale, fp4_bits_to_float
from rorqual.ops.common.launch import IS_INTERPRETED
from rorqual.ops.linear.matmul_loops import ActivationArgs, MatmulTiles, WeightArgs, load_activations, locate_matrix

# These convert the four codes of one half of the word $1 to the four e4m3 bytes of $0. `prmt` looks their magnitudes up
# in the eight bytes of $2 and $6, and `lop3` adds the signs.
_FIRST_HALF_ASM = tl.constexpr("""{
    .reg .b32 magnitudes, signs;
    and.b32 magnitudes, $1, 0x77777777;
    prmt.b32 magnitudes, $2, $6, magnitudes;
    shl.b32 signs, $1, 4;
    lop3.b32 $0, magnitudes, signs, 0x80808080, 0xF8;
}""")
_SECOND_HALF_ASM = tl.constexpr("""{
    .reg .b32 magnitudes;
    and.b32 magnitudes, $1, 0x77777777;
    shr.b32 magnitudes, magnitudes, 16;
    prmt.b32 magnitudes, $2, $6, magnitudes;
    lop3.b32 $0, magnitudes, $1, 0x80808080, 0xF8;
}""")

# ptxas unrolls the loop over rows this short, and then needs more registers than four warps have for the largest tile.
_MAX_UNROLLED_FEATURES = 512


def choose_fp4_tiles(rows_per_matrix: int, num_matrices: int, in_features: int) -> MatmulTiles:
    """Chooses the tiles of a matmul in which about `num_matrices` weight matrices are used.

    `rows_per_matrix` is the expected number of activation rows for each matrix, rounded up to a power of two.
    """
    block_n = 64 if num_matrices <= 16 else 128
    block_m = min(max(rows_per_matrix, 16), 64)
    would_spill = in_features <= _MAX_UNROLLED_FEATURES and (block_n, block_m) == (128, 64)
    return MatmulTiles(
        block_n=block_n,
        block_m=block_m,
        num_warps=8 if would_spill else 4,
        num_stages=4 if rows_per_matrix <= 16 else 3,
    )


@triton.jit
def _unpack_codes(packed: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Returns one half's [num_rows, num_bytes] int32 codes, from uint8 words in the layout of `fp4_layout.py`."""
    all_bytes = packed.to(tl.int32)
    words = tl.reshape(all_bytes, (packed.shape[0], packed.shape[1] // 4, 2, 2))  # The last axes: the half, its byte.
    half_bytes = tl.split(tl.permute(words, (0, 1, 3, 2)))[half]
    magnitudes = tl.reshape(tl.join(half_bytes, half_bytes >> 4), packed.shape) & 7
    signs = (all_bytes >> 4 * half) & 8
    return magnitudes | signs


@triton.jit
def dequantize_fp4_group(
    packed: tl.tensor, shifts: tl.tensor, group: tl.constexpr, has_wide_scales: tl.constexpr
) -> tl.tensor:
    """Converts one quantization group of FP4 weights to multiples of 2^-6 times their row's largest scale.

    Args:
        packed: [num_rows, 32] uint8, the pair of groups that includes this one.
        shifts: [num_rows, 1] int32, with one byte for each of the k-step's four groups.
        group: Which of those four groups to convert.

    Returns:
        [num_rows, 32] e4m3, or bfloat16 if the weight `has_wide_scales`.
    """
    half: tl.constexpr = group % 2
    if has_wide_scales or IS_INTERPRETED:
        shift = (shifts >> (8 * group)) & 255
        values = fp4_bits_to_float(_unpack_codes(packed, half))
        values *= exponent_to_scale(tl.maximum(127 + 14 + 6 - shift, 0))  # The 14 undoes `fp4_bits_to_float`'s factor.
        return values.to(tl.bfloat16 if has_wide_scales else tl.float8e4nv)
    else:
        # One `prmt` extracts the group's byte. The compiler would shift and mask.
        shift = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [shifts, 0x4440 + group], dtype=tl.int32, is_pure=True, pack=1
        )
        # The tables hold 2^6 times the eight magnitudes in e4m3. Subtracting 8 from a byte halves its value.
        low_table = 0x6C686000 - shift * 0x08080800
        high_table = 0x7C787470 - shift * 0x08080808
        # Four elements take one register of `packed`, and four registers of each table.
        ASM: tl.constexpr = _SECOND_HALF_ASM if half else _FIRST_HALF_ASM
        return tl.inline_asm_elementwise(
            ASM, "=r" + ",r" * 9, [packed, low_table, high_table], dtype=tl.float8e4nv, is_pure=True, pack=4
        )


@triton.jit
def fp4_matmul_tile(
    x: ActivationArgs,
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    weights: WeightArgs,
    matrix_idx: tl.tensor,
    first_row: tl.tensor,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tensor:
    """Does the work of `matmul_tile` for FP4 weights, over all k-steps. `x` is FP8, with one scale for each row."""
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    N: tl.constexpr = weights.out_features
    K: tl.constexpr = weights.in_features
    STRIDE_BYTES: tl.constexpr = weights.matrix_stride_bytes

    rows = first_row + tl.arange(0, BLOCK_N)[:, None]
    x_ptrs = x.values_ptr + x_rows.to(tl.int64)[:, None] * K
    x_row_mask = x_mask[:, None]
    if N % BLOCK_N != 0:  # Rows past the end repeat the last row, and the caller does not store them.
        rows = tl.minimum(rows, N - 1)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)

    # A row has 64 bytes of values and one word of shifts for each k-step.
    NUM_SHIFT_WORDS: tl.constexpr = N * ((K + 127) // 128)
    offsets = tl.arange(0, 32)[None, :]
    packed_ptr = locate_matrix(weights.values_ptr, matrix_idx, 64 * NUM_SHIFT_WORDS, STRIDE_BYTES)
    shifts_ptr = locate_matrix(weights.scales_ptr, matrix_idx, NUM_SHIFT_WORDS, STRIDE_BYTES)
    for k_step in tl.range(0, (K + 127) // 128, num_stages=NUM_STAGES):
        shifts = tl.load(shifts_ptr + (k_step * N + rows))
        step_acc = None
        # Each dot takes one group of 32 channels. With more, Triton would dequantize through shared memory.
        for pair in tl.static_range(2):
            packed = tl.load(packed_ptr + ((k_step * N + rows) * 64 + 32 * pair + offsets))
            for group in tl.static_range(2 * pair, 2 * pair + 2):
                w_tile = dequantize_fp4_group(packed, shifts, group, weights.has_wide_scales)
                x_tile = load_activations(x_ptrs, x_row_mask, k_step * 128 + 32 * group + offsets, K)
                step_acc = dot(w_tile, x_tile.to(w_tile.dtype), step_acc)
        acc += step_acc
    x_scales = tl.load(x.scales_ptr + x_rows, mask=x_mask, other=0.0)
    row_max_exponents = tl.load(locate_matrix(weights.row_max_exponents_ptr, matrix_idx, N, STRIDE_BYTES) + rows)
    return acc * (exponent_to_scale(row_max_exponents) * 2.0**-6) * x_scales[None, :]
