"""Products of activations and weights."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from rorqual.heartbeat import assume_progress, record_progress
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8Activations, dequantize_fp8, quantize_fp8
from rorqual.ops.linear.weight import CpuFp16Weight, LinearWeight

_MIN_CPU_FLOPS = 1e9  # What one CPU core reaches in a type that it has no instructions for.
_LONG_MATMUL_S = 10


def linear(
    x: Tensor | Fp8Activations,
    weight: LinearWeight | CpuFp16Weight,
    dtype: torch.dtype | None = None,
    precise: bool = False,
) -> Tensor:
    """[T, in] -> [T, out], in x's type or in float32. FP8 weights take FP8 activations.

    Hopper's FP8 tensor cores add with about 14 bits. `precise` sends FP8 values through the 16-bit ones instead, for
    results that are rounded into the cache or that decide the indexer's picks, where a flipped rounding spreads.
    """
    if isinstance(weight, LinearWeight) and weight.scales is not None:
        return fp8_linear(x, weight, precise)
    assert isinstance(x, Tensor)
    if isinstance(weight, CpuFp16Weight):
        with _allow_slow_matmul(x, weight.out_features):
            product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, weight.packed)
        return product.mul_(weight.scale)
    if dtype in (None, x.dtype):
        with _allow_slow_matmul(x, weight.out_features):
            return torch.mm(x, weight.values.T)
    return linear_fp32_out(x, weight)


def _allow_slow_matmul(x: Tensor, rows: int) -> AbstractContextManager[None]:
    """On a CPU, one library call on a large matrix can outlast the watchdog's limit."""
    record_progress()
    longest_s = 2 * x.numel() * rows / _MIN_CPU_FLOPS
    return assume_progress(longest_s) if longest_s > _LONG_MATMUL_S and x.is_cpu else nullcontext()


@operation
def linear_fp32_out(x: Tensor, weight: LinearWeight) -> Tensor:
    return weight.matmul(x)


@operation
def quantize_activations(x: Tensor, group: int) -> Fp8Activations:
    return Fp8Activations.quantize(x, group)


@operation
def round_to_fp8(x: Tensor, group: int) -> Tensor:
    """The values that an FP8 matmul sees. They are exact in bfloat16."""
    return dequantize_fp8(*quantize_fp8(x, group)).to(x.dtype)


@operation
def fp8_linear(x: Tensor | Fp8Activations, weight: LinearWeight, precise: bool) -> Tensor:
    return weight.matmul(
        (x if isinstance(x, Fp8Activations) else Fp8Activations.quantize(x, weight.block_size)).float()
    ).to(x.dtype)


@operation
def grouped_linear(x: Tensor, weights: LinearWeight) -> Tensor:
    """[T, groups, in] by [groups, out, in] -> [T, groups * out]. Activations are not quantised."""
    groups = range(x.shape[1])
    return torch.cat([weights.select(group).matmul(x[:, group]) for group in groups], 1).to(x.dtype)
