"""The portable inner loop for FP4 weights, and its tile sizes. `linear/matmul_loops.py` has the other formats'."""

import triton
import triton.language as tl

from rorqual.ops.common.arithmetic import dot, exponent_to_scale, fp4_bits_to_float, lookup_fp4_half, unpack_fp4_half
from rorqual.ops.common.launch import IS_INTERPRETED
from rorqual.ops.linear.matmul_loops import ActivationArgs, MatmulTiles, WeightArgs, load_activations, locate_matrix


def choose_fp4_tiles(rows_per_matrix: int, num_matrices: int) -> MatmulTiles:
    """Chooses the tiles of a matmul in which about `num_matrices` weight matrices are used.

    `rows_per_matrix` is the expected number of activation rows for each matrix, rounded up to a power of two.
    """
    return MatmulTiles(
        block_n=64 if num_matrices <= 16 else 128,
        block_m=min(max(rows_per_matrix, 16), 64),
        num_warps=4,
        num_stages=4 if rows_per_matrix <= 16 else 3,
    )


@triton.jit
def dequantize_fp4_half(
    packed: tl.tensor, shifts: tl.tensor, byte_offset: tl.tensor, half: tl.constexpr, has_wide_scales: tl.constexpr
) -> tl.tensor:
    """Converts the FP4 weights of one half of a k-step to multiples of 2^-6 times their row's largest scale.

    Args:
        packed: [num_rows, num_bytes] uint8, from the k-step's 64 bytes of each row.
        shifts: [num_rows, 1] int32, with one byte for each of the k-step's four quantization groups.
        byte_offset: The position of those bytes among the 64, which tells their group.
        half: 0 selects the k-step's first 64 channels, and 1 the others.

    Returns:
        [num_rows, num_bytes] e4m3, or bfloat16 if the weight `has_wide_scales`.
    """
    shift = (shifts >> (8 * (2 * half + byte_offset // 32))) & 255
    if has_wide_scales or IS_INTERPRETED:
        values = fp4_bits_to_float(unpack_fp4_half(packed, half))
        values *= exponent_to_scale(tl.maximum(127 + 14 + 6 - shift, 0))  # The 14 undoes `fp4_bits_to_float`'s factor.
        return values.to(tl.bfloat16 if has_wide_scales else tl.float8e4nv)
    else:
        # The tables hold 2^6 times the eight magnitudes in e4m3. Subtracting 8 from a byte halves its value.
        low_table = 0x6C686000 - shift * 0x08080800
        high_table = 0x7C787470 - shift * 0x08080808
        return lookup_fp4_half(packed, low_table, high_table, half)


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
    """Does the work of `matmul_tile` for FP4 weights and FP8 activations, over all k-steps."""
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
        for first_byte in tl.static_range(0, 64, 32):
            packed = tl.load(packed_ptr + ((k_step * N + rows) * 64 + first_byte + offsets))
            for half in tl.static_range(2):
                w_tile = dequantize_fp4_half(packed, shifts, first_byte, half, weights.has_wide_scales)
                channels = k_step * 128 + half * 64 + first_byte + offsets
                x_tile = load_activations(x_ptrs, x_row_mask, channels, K)
                step_acc = dot(w_tile, x_tile.to(w_tile.dtype), step_acc)
        x_scales = tl.load(x.scales_ptr + k_step * x.scale_stride + x_rows, mask=x_mask, other=0.0)
        acc += step_acc * x_scales[None, :]
    row_max_exponents = tl.load(locate_matrix(weights.row_max_exponents_ptr, matrix_idx, N, STRIDE_BYTES) + rows)
    return acc * (exponent_to_scale(row_max_exponents) * 2.0**-6)
