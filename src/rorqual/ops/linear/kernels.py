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
from rorqual.ops.common.launch import import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear import portable
from rorqual.ops.linear.matmul_loops import (
    ACTIVATION_GROUP_SIZE,
    ActivationArgs,
    allocate_fp8_activations,
    build_activation_args,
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


@triton.jit
def _dequantize_activations_kernel(
    x: ActivationArgs,  # [num_tokens, WIDTH] FP8
    out_ptr: tl.tensor,  # [num_tokens, WIDTH] float
    WIDTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Each program converts BLOCK_GROUPS groups of one token. The grid is (num_tokens, group blocks)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    channels = groups * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x.values_ptr + token * WIDTH + channels, mask=channels < WIDTH)
    scales = tl.load(x.scales_ptr + groups * x.scale_stride + token, mask=groups * 128 < WIDTH)
    tl.store(out_ptr + token * WIDTH + channels, values.to(tl.float32) * scales, mask=channels < WIDTH)


def _dequantize_activations(x: Fp8Activations) -> Tensor:
    """Converts FP8 activations back to their original dtype, for the 16-bit tensor cores."""
    num_tokens, width = x.shape
    out = torch.empty_like(x.values, dtype=x.dtype)
    num_groups = cdiv(width, ACTIVATION_GROUP_SIZE)
    block_groups = next_power_of_2(num_groups, maximum=_VALUES_PER_PROGRAM // ACTIVATION_GROUP_SIZE)
    grid = (num_tokens, cdiv(num_groups, block_groups))
    launch(_dequantize_activations_kernel, grid, build_activation_args(x), out, WIDTH=width, BLOCK_GROUPS=block_groups)
    return out


def float_linear(x: Tensor, weight: LinearWeight, dtype: torch.dtype) -> Tensor:
    if not current_target().is_hopper or x.dtype == torch.float32:
        return portable.matmul(x.contiguous(), weight, dtype)
    if dtype == x.dtype:
        return torch.mm(x, weight.values.T)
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

    if precise:
        assert isinstance(x, Fp8Activations)
        return grouped_linear(_dequantize_activations(x), weight.split_rows(1))
    if isinstance(x, Tensor):
        x = quantize_activations(x, weight.block_size)
    suits_cublas = weight.block_size == 128 and _use_cublas(x, weight, _MIN_CUBLAS_FP8_TOKENS)
    if suits_cublas and current_target().has_cublas_block_scaling:
        return _cublas_fp8_matmul(x, weight)
    return portable.matmul(x, weight, x.dtype)


def grouped_linear(x: Tensor | Fp8Activations, weights: LinearWeight) -> Tensor:
    if isinstance(x, Fp8Activations):
        if weights.values.shape[-1] % ACTIVATION_GROUP_SIZE == 0:
            return portable.matmul(x, weights, x.dtype)
        x = _dequantize_activations(x)
    x = x.view(len(x), len(weights.values), -1)
    if _use_gemv(x, weights):
        return _gemv(x, weights, x.dtype)

    dequantized_bytes = weights.values.numel() * torch.bfloat16.itemsize
    if not _use_cublas(x, weights, _MIN_DEQUANTIZE_TOKENS) or dequantized_bytes > _MAX_DEQUANTIZED_BYTES:
        return portable.matmul(x, weights, x.dtype)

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
    return (
        next_power_of_2(x.shape[0]) >= min_tokens
        and x.dtype == torch.bfloat16
        and has_whole_blocks
        and current_target().is_hopper
    )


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
