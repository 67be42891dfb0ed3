"""Hopper's GEMV, which multiplies a few tokens by float or FP8 weights, one token at a time.

It uses no tensor cores and no split-K, so its sums are float32 throughout. A program loads all of its weights into
registers while the previous kernel is still running. Neighboring programs take the same rows for different tokens, so
only the first reads them from memory, and the others read them from L2.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.common.arithmetic import exponent_to_scale, quantize_fp8
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import SPLIT_SMS, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear.matmul_loops import ActivationArgs, WeightArgs, build_activation_args, build_weight_args
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv

# These sizes are in bytes of weights.
_BYTES_PER_WARP = 8 << 10
_MIN_BYTES_PER_PROGRAM = 2 * _BYTES_PER_WARP
_MAX_BYTES_PER_PROGRAM = 64 << 10
_BYTES_PER_WARP_LOAD = 32 * 16  # Each of a warp's threads loads 16 bytes at once.


@gluon.constexpr_function
def _weight_layout(block_k: int, element_bits: int, num_warps: int) -> gl.BlockedLayout:
    """Returns the register layout of a [BLOCK_N, BLOCK_K] tile, in which a thread has 16 bytes of each of its rows.

    Threads spread along a row first, so that few threads need the same activations.
    """
    elements_per_thread = 128 // element_bits
    threads_per_row = block_k // elements_per_thread
    lanes_per_row = min(threads_per_row, 32)
    warps_per_row = max(threads_per_row // 32, 1)
    return gl.BlockedLayout(
        size_per_thread=[1, elements_per_thread],
        threads_per_warp=[32 // lanes_per_row, lanes_per_row],
        warps_per_cta=[num_warps // warps_per_row, warps_per_row],
        order=[1, 0],
    )


@gluon.jit
def _gemv_sm90_kernel(
    x: ActivationArgs,  # [num_tokens, NUM_GROUPS, in_features] float or FP8
    weights: WeightArgs,  # [NUM_GROUPS, out_features, in_features] float or FP8
    out_ptr: gl.tensor,  # [num_tokens, NUM_GROUPS * out_features] float
    NUM_GROUPS: gl.constexpr,
    ROUND_INPUT: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
) -> None:
    """Each program computes BLOCK_N outputs of one token.

    The grid is (row tiles * num_tokens,), with tokens innermost.
    """
    K: gl.constexpr = weights.in_features
    LAYOUT: gl.constexpr = _weight_layout(
        BLOCK_K, weights.values_ptr.dtype.element_ty.primitive_bitwidth, gl.num_warps()
    )
    ELEMENTS_PER_THREAD: gl.constexpr = LAYOUT.size_per_thread[1]

    num_tokens = gl.num_programs(0) // (NUM_GROUPS * weights.out_features // BLOCK_N)
    token = gl.program_id(0) % num_tokens
    first_row = gl.program_id(0) // num_tokens * BLOCK_N  # Rows are counted through the whole stack.
    channels = gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))
    rows = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))

    # The weights do not depend on the previous kernel, so they are loaded before the wait.
    w_ptrs = weights.values_ptr + first_row.to(gl.int64) * K + rows[:, None] * K
    w_tiles: gl.tuple = ()
    w_scales: gl.tuple = ()
    for k_start in gl.static_range(0, K, BLOCK_K):
        w_tiles += (gl.load(w_ptrs + (k_start + channels)[None, :]),)
        if weights.block_size:  # The program's rows lie in one row of quantization blocks.
            scale_row_ptr = weights.scales_ptr + first_row // weights.block_size * (K // weights.block_size)
            w_scales += (gl.load(scale_row_ptr + (k_start + channels) // weights.block_size),)

    pdl_wait()
    x_ptr = x.values_ptr + (token * NUM_GROUPS + first_row // weights.out_features) * K
    x_tiles: gl.tuple = ()
    for k_start in gl.static_range(0, K, BLOCK_K):
        x_tile = gl.load(x_ptr + k_start + channels).to(gl.float32)
        if x.values_ptr.dtype.element_ty == gl.float8e4nv:
            x_tile *= gl.load(x.scales_ptr + (k_start + channels) // 128 * x.scale_stride + token)
        x_tiles += (x_tile,)

    thread_sums = 0.0
    for i in gl.static_range(K // BLOCK_K):
        x_tile = x_tiles[i]
        if ROUND_INPUT:
            values, exponents = quantize_fp8(gl.reshape(x_tile, (BLOCK_K // 128, 128)))
            x_tile = gl.reshape(values.to(gl.float32) * exponent_to_scale(exponents), (BLOCK_K,))
            x_tile = gl.convert_layout(x_tile, channels.type.layout, assert_trivial=True)
        if weights.block_size:
            x_tile *= w_scales[i]
        products = w_tiles[i].to(gl.float32) * x_tile[None, :]
        # Each thread adds only its own products here, so threads exchange values just once, at the end.
        products = gl.reshape(products, (BLOCK_N, BLOCK_K // ELEMENTS_PER_THREAD, ELEMENTS_PER_THREAD))
        thread_sums += gl.sum(products, 2)

    out_ptr += token * NUM_GROUPS * weights.out_features + first_row
    gl.store(out_ptr + rows, gl.convert_layout(gl.sum(thread_sums, 1), rows.type.layout))


def gemv(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype, round_input: bool = False) -> Tensor:
    """Multiplies each group of a token's channels by its own matrix, like `grouped_linear`.

    `x` is [num_tokens, num_groups, in_features], and `weights` is a stack of [num_groups, out_features, in_features].
    The result is [num_tokens, num_groups * out_features] in `dtype`. With `round_input`, float activations are first
    rounded to FP8, with one scale for every 128 channels.
    """
    num_groups, out_features, in_features = weights.values.shape
    num_tokens = x.shape[0]
    itemsize = weights.values.itemsize
    row_bytes = in_features * itemsize

    # Aim for one program on each SM, as long as each still has work for a few warps.
    program_bytes = min(max(weights.values.nbytes // SPLIT_SMS, _MIN_BYTES_PER_PROGRAM), _MAX_BYTES_PER_PROGRAM)
    # A program's number of rows is a power of two that divides `out_features` and fits in one quantization block.
    block_n = min(_previous_power_of_2(program_bytes // row_bytes), _largest_power_of_2_factor(out_features))
    if weights.block_size:
        block_n = min(block_n, weights.block_size)
    num_warps = next_power_of_2(cdiv(block_n * row_bytes, _BYTES_PER_WARP), maximum=16)
    block_k = min(_largest_power_of_2_factor(in_features), num_warps * _BYTES_PER_WARP_LOAD // itemsize)

    out = weights.values.new_empty(num_tokens, num_groups * out_features, dtype=dtype)
    if isinstance(x, Tensor):
        x = x.contiguous()
    launch(
        _gemv_sm90_kernel,
        (out.numel() // block_n,),
        build_activation_args(x),
        build_weight_args(weights, in_features),
        out,
        NUM_GROUPS=num_groups,
        ROUND_INPUT=round_input,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=num_warps,
    )
    return out


def _previous_power_of_2(size: int) -> int:
    """Rounds down to a power of two, which is at least 1."""
    return 1 << max(size.bit_length() - 1, 0)


def _largest_power_of_2_factor(size: int) -> int:
    return size & -size
