"""The Triton kernels and launchers of the dense matmuls and of activation quantization.

A matmul takes one of three paths, by its number of tokens. On Hopper, a few tokens go to the GEMV in `sm90.py`. Large
batches go to cuBLAS, if the weights are in a form that it takes or can be dequantized to one. All others go to
`_grouped_matmul_kernel`.

The kernels take a stack of weight matrices, and multiply each group of a token's channels by its own matrix. A plain
matmul has one group. `matmul_loops.py` holds the inner loop, whose "k-step" is 128 input channels.
"""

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
    ACTIVATION_GROUP_SIZE,
    ActivationArgs,
    WeightArgs,
    allocate_fp8_activations,
    build_activation_args,
    build_weight_args,
    choose_matmul_tiles,
    matmul_tile,
)
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv

_VALUES_PER_PROGRAM = 2048  # One program of a quantization kernel takes this many values.

# The GEMV reads the weights again for each token, so it takes more tokens only if the weight is small.
_MAX_GEMV_TOKENS = 2
_MAX_SMALL_GEMV_TOKENS = 8
_SMALL_WEIGHT_BYTES = 4 << 20
_MIN_CUBLAS_GEMV_BYTES = 64 << 20  # From this size on, cuBLAS reads float weights as fast as memory allows.

# Both token thresholds are compared with the number of tokens rounded up to a power of two.
_MIN_CUBLAS_FP8_TOKENS = 128
_MIN_DEQUANTIZE_TOKENS = 512
_MAX_DEQUANTIZED_BYTES = 128 << 20  # The memory plan reserves this much for one matmul.

# Split-K applies only to long rows, and leaves each split a minimum number of input channels.
_MAX_UNSPLIT_FEATURES = 2048
_MIN_SPLIT_FEATURES = 512
_MAX_SPLITS = 8


@triton.jit
def store_fp8(x: tl.tensor, out: ActivationArgs, token: tl.tensor, first_group: tl.tensor, width: tl.constexpr) -> None:
    """Quantizes [num_groups, 128] float32 values of one token, and stores them and their scales from `first_group`."""
    groups = first_group + tl.arange(0, x.shape[0])[:, None]
    channels = groups * 128 + tl.arange(0, 128)[None, :]
    values, exponents = quantize_fp8(x)
    tl.store(out.values_ptr + token.to(tl.int64) * width + channels, values, mask=channels < width)
    scale_ptrs = out.scales_ptr + groups * out.scale_stride + token
    scales = exponent_to_scale(exponents)
    tl.store(scale_ptrs, scales, mask=groups * 128 < width)


@triton.jit
def _quantize_activations_kernel(
    x_ptr: tl.tensor,  # [num_tokens, WIDTH] float
    out: ActivationArgs,  # [num_tokens, WIDTH] FP8
    WIDTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Each program quantizes BLOCK_GROUPS groups of 128 channels of one token.

    The grid is (num_tokens, group blocks).
    """
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    first_group = tl.program_id(1) * BLOCK_GROUPS
    channels = (first_group + tl.arange(0, BLOCK_GROUPS)[:, None]) * 128 + tl.arange(0, 128)[None, :]
    x_ptrs = x_ptr + token * WIDTH + channels
    x = tl.load(x_ptrs, mask=channels < WIDTH, other=0.0).to(tl.float32)
    store_fp8(x, out, token, first_group, WIDTH)


def quantize_activations(x: Tensor, group_size: int) -> Fp8Activations:
    """Quantizes in groups of 128, whatever `group_size` is. `Fp8Activations` explains why that is harmless."""
    assert x.is_contiguous()
    num_tokens, width = x.shape
    out = allocate_fp8_activations(x, width)
    num_groups = cdiv(width, ACTIVATION_GROUP_SIZE)
    block_groups = next_power_of_2(num_groups, maximum=_VALUES_PER_PROGRAM // ACTIVATION_GROUP_SIZE)
    grid = (num_tokens, cdiv(num_groups, block_groups))
    launch(_quantize_activations_kernel, grid, x, build_activation_args(out), WIDTH=width, BLOCK_GROUPS=block_groups)
    return out


@triton.jit(do_not_specialize=["num_groups"])
def _round_to_fp8_kernel(
    x_ptr: tl.tensor,  # [num_groups, GROUP_SIZE] float
    out_ptr: tl.tensor,  # [num_groups, GROUP_SIZE] float
    num_groups: int,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Each program quantizes and dequantizes BLOCK_GROUPS groups. The grid is (group blocks,)."""
    pdl_wait()
    groups = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    offsets = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    x_ptrs = x_ptr + offsets
    x = tl.load(x_ptrs, mask=groups < num_groups, other=0.0).to(tl.float32)
    values, exponents = quantize_fp8(x)
    tl.store(out_ptr + offsets, values.to(tl.float32) * exponent_to_scale(exponents), mask=groups < num_groups)


def round_to_fp8(x: Tensor, group_size: int) -> Tensor:
    assert x.is_contiguous()
    out = torch.empty_like(x)
    launch(
        _round_to_fp8_kernel,
        (cdiv(x.numel(), _VALUES_PER_PROGRAM),),
        x,
        out,
        num_groups=x.numel() // group_size,
        GROUP_SIZE=group_size,
        BLOCK_GROUPS=_VALUES_PER_PROGRAM // group_size,
    )
    return out


def linear_fp32_out(x: Tensor, weight: LinearWeight) -> Tensor:
    if _use_gemv(x, weight) and weight.values.nbytes < _MIN_CUBLAS_GEMV_BYTES:
        return _gemv(x, weight.split_rows(1), torch.float32)
    return torch.mm(x, weight.values.T, out_dtype=torch.float32)


def fp8_linear(x: Tensor | Fp8Activations, weight: LinearWeight, precise: bool) -> Tensor:
    if _use_gemv(x, weight):
        return _gemv(x, weight.split_rows(1), x.dtype, round_input=isinstance(x, Tensor))

    if isinstance(x, Tensor) and (precise or weight.block_size != 128):
        # The rounded activations stay in their own dtype, so this does not use the FP8 tensor cores.
        rounded = round_to_fp8(x, weight.block_size)
        return grouped_linear(rounded[:, None], weight.split_rows(1))

    assert not precise
    if isinstance(x, Tensor):
        x = quantize_activations(x, weight.block_size)
    suits_cublas = weight.block_size == 128 and _use_cublas(x, weight, _MIN_CUBLAS_FP8_TOKENS)
    if suits_cublas and current_target().has_cublas_block_scaling:
        return _cublas_fp8_matmul(x, weight)
    return _triton_matmul(x, weight.split_rows(1))


def grouped_linear(x: Tensor, weights: LinearWeight) -> Tensor:
    if _use_gemv(x, weights):
        return _gemv(x, weights, x.dtype)

    dequantized_bytes = weights.values.numel() * torch.bfloat16.itemsize
    if not _use_cublas(x, weights, _MIN_DEQUANTIZE_TOKENS) or dequantized_bytes > _MAX_DEQUANTIZED_BYTES:
        return _triton_matmul(x, weights)

    num_tokens, num_groups, _ = x.shape
    out = x.new_empty(num_tokens, num_groups, weights.out_features)
    torch.bmm(x.transpose(0, 1), _dequantize(weights, x.dtype).mT, out=out.transpose(0, 1))
    return out.flatten(1)


def _use_gemv(x: Tensor | Fp8Activations, weights: LinearWeight) -> bool:
    max_tokens = _MAX_SMALL_GEMV_TOKENS if weights.values.nbytes <= _SMALL_WEIGHT_BYTES else _MAX_GEMV_TOKENS
    return x.shape[0] <= max_tokens and current_target().is_hopper and weights.values.shape[-1] % 128 == 0


def _gemv(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype, round_input: bool = False) -> Tensor:
    out: Tensor = import_sm90_kernels("linear").gemv(x, weights, dtype, round_input)
    return out


def _use_cublas(x: Tensor | Fp8Activations, weights: LinearWeight, min_tokens: int) -> bool:
    has_whole_blocks = weights.out_features % 128 == 0 and weights.values.shape[-1] % 128 == 0
    return next_power_of_2(x.shape[0]) >= min_tokens and x.dtype == torch.bfloat16 and has_whole_blocks


def _cublas_fp8_matmul(x: Fp8Activations, weight: LinearWeight) -> Tensor:
    """Runs cuBLAS's block-scaled matmul. `x` must have the padding rows that `allocate_fp8_activations` gives it."""
    assert weight.scales is not None
    num_tokens, in_features = x.shape
    num_padded_tokens = x.scales.stride(0)
    num_k_steps = len(x.scales)
    x_values = x.values.as_strided((num_padded_tokens, in_features), (in_features, 1))
    x_scales = x.scales.as_strided((num_padded_tokens, num_k_steps), (1, num_padded_tokens))

    weight_scales = weight.scales
    if num_k_steps % 4:  # cuBLAS needs each row of the weight's scales to be a multiple of four long.
        weight_scales = pad(weight_scales, (0, -num_k_steps % 4))

    out = scaled_mm(
        x_values,
        weight.values.T,
        x_scales,
        ScalingType.BlockWise1x128,
        weight_scales.T,
        ScalingType.BlockWise128x128,
        output_dtype=x.dtype,
    )
    return out[:num_tokens]


@triton.jit
def _dequantize_kernel(
    values_ptr: tl.tensor,  # [num_rows, IN_FEATURES] float8_e4m3fn
    scales_ptr: tl.tensor,  # [num_rows / QUANT_BLOCK, IN_FEATURES / QUANT_BLOCK] float32
    out_ptr: tl.tensor,  # [num_rows, IN_FEATURES] bfloat16
    IN_FEATURES: tl.constexpr,
    QUANT_BLOCK: tl.constexpr,
) -> None:
    """Each program dequantizes 32 rows by 128 columns of FP8 weights. The grid is (column tiles, row tiles)."""
    pdl_wait()
    rows = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None]
    columns = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    scale_row = tl.program_id(1) * 32 // QUANT_BLOCK
    scales = tl.load(scales_ptr + scale_row * (IN_FEATURES // QUANT_BLOCK) + columns // QUANT_BLOCK)
    offsets = rows.to(tl.int64) * IN_FEATURES + columns
    tl.store(out_ptr + offsets, tl.load(values_ptr + offsets).to(tl.float32) * scales)


def _dequantize(weights: LinearWeight, dtype: torch.dtype) -> Tensor:
    """Returns a stack of float or FP8 matrices as a [num_groups, out_features, in_features] float tensor."""
    if weights.scales is None:
        return weights.values
    out = torch.empty_like(weights.values, dtype=dtype)
    in_features = weights.values.shape[-1]
    num_rows = out.numel() // in_features
    launch(
        _dequantize_kernel,
        (in_features // 128, num_rows // 32),
        weights.values,
        weights.scales,
        out,
        IN_FEATURES=in_features,
        QUANT_BLOCK=weights.block_size,
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_matmul_kernel(
    x: ActivationArgs,  # [num_tokens, NUM_GROUPS, in_features] float or FP8
    weights: WeightArgs,  # [NUM_GROUPS, out_features, in_features] float or FP8
    out_ptr: tl.tensor,  # [num_splits, num_tokens, NUM_GROUPS, out_features], float32 if there are several splits
    num_tokens: int,
    NUM_GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Each program computes BLOCK_M tokens by BLOCK_N output features of one group, over one split of the k-steps.

    The grid is (feature tiles, token tiles, num_splits * NUM_GROUPS).
    """
    # After the swizzle, neighboring programs share both operands, which keeps those in L2.
    m_tile, n_tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    first_row = n_tile * BLOCK_N
    group = tl.program_id(2) % NUM_GROUPS
    split = tl.program_id(2) // NUM_GROUPS
    tokens = m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    x_rows = tokens * NUM_GROUPS + group

    NUM_K_STEPS: tl.constexpr = (weights.in_features + 127) // 128
    num_splits = tl.num_programs(2) // NUM_GROUPS
    k_steps_per_split = tl.cdiv(NUM_K_STEPS, num_splits)
    start_k_step = split * k_steps_per_split
    end_k_step = tl.minimum((split + 1) * k_steps_per_split, NUM_K_STEPS)

    pdl_wait()
    x_mask = tokens < num_tokens
    acc = matmul_tile(x, x_rows, x_mask, weights, group, first_row, start_k_step, end_k_step, BLOCK_N, NUM_STAGES)

    features = first_row + tl.arange(0, BLOCK_N)[:, None]
    out_rows = split * num_tokens * NUM_GROUPS + x_rows[None, :]
    out_ptrs = out_ptr + (out_rows.to(tl.int64) * weights.out_features + features)
    tl.store(out_ptrs, acc, mask=(tokens[None, :] < num_tokens) & (features < weights.out_features))


@triton.jit(do_not_specialize=["num_splits"])
def _sum_splits_kernel(
    partials_ptr: tl.tensor,  # [num_splits, numel] float32
    out_ptr: tl.tensor,  # [numel] float
    numel: int,
    num_splits: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program adds the split-K partial sums of BLOCK_SIZE outputs, in order. The grid is (output blocks,)."""
    pdl_wait()
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    first_ptrs = partials_ptr + offsets
    total = tl.load(first_ptrs, mask=offsets < numel)
    for split in tl.static_range(1, MAX_SPLITS):
        split_ptrs = partials_ptr + split * numel + offsets
        total += tl.load(split_ptrs, mask=(offsets < numel) & (split < num_splits), other=0.0)
    tl.store(out_ptr + offsets, total, mask=offsets < numel)


def _choose_num_splits(num_tiles: int, in_features: int) -> int:
    """Splits the input channels so that a small batch gets up to two programs for each SM."""
    if in_features <= _MAX_UNSPLIT_FEATURES:
        return 1
    num_splits = min(2 * SPLIT_SMS // num_tiles, in_features // _MIN_SPLIT_FEATURES, _MAX_SPLITS)
    return max(num_splits, 1)


def _triton_matmul(x: Tensor | Fp8Activations, weights: LinearWeight) -> Tensor:
    """Multiplies `x` by a stack of float or FP8 matrices. The result is [num_tokens, num_groups * out_features]."""
    num_groups, out_features, in_features = weights.values.shape
    num_tokens = x.shape[0]
    x_args = build_activation_args(x)

    token_bucket = next_power_of_2(num_tokens)
    tiles = choose_matmul_tiles(x, rows_per_matrix=token_bucket)
    num_n_tiles = cdiv(out_features, tiles.block_n)
    num_splits = _choose_num_splits(num_n_tiles * cdiv(token_bucket, tiles.block_m) * num_groups, in_features)

    out: Tensor = x_args.values_ptr.new_empty(num_tokens, num_groups * out_features, dtype=x.dtype)
    partials = out if num_splits == 1 else out.new_empty(num_splits, *out.shape, dtype=torch.float32)
    launch(
        _grouped_matmul_kernel,
        (num_n_tiles, cdiv(num_tokens, tiles.block_m), num_groups * num_splits),
        x_args,
        build_weight_args(weights, in_features),
        partials,
        num_tokens,
        NUM_GROUPS=num_groups,
        BLOCK_N=tiles.block_n,
        BLOCK_M=tiles.block_m,
        NUM_STAGES=tiles.num_stages,
        num_warps=tiles.num_warps,
    )

    if num_splits > 1:
        block_size = 512
        grid = (cdiv(out.numel(), block_size),)
        launch(
            _sum_splits_kernel,
            grid,
            partials,
            out,
            out.numel(),
            num_splits,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK_SIZE=block_size,
        )
    return out
