"""The `linear` function that models call, and the reference implementations of the matmuls behind it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from rorqual.heartbeat import assume_progress, record_progress
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8Activations, LinearInput
from rorqual.ops.linear.weight import CpuFp16Weight, LinearWeight

_MIN_CPU_FLOPS = 1e9  # One CPU core reaches this rate in a dtype that it has no instructions for.
_LONG_MATMUL_S = 10  # The watchdog is told in advance of a matmul that may take longer than this.


def linear(
    x: Tensor | Fp8Activations | LinearInput,
    weight: LinearWeight | CpuFp16Weight,
    dtype: torch.dtype | None = None,
    precise: bool = False,
) -> Tensor:
    """Computes `x @ weight.T`.

    Args:
        x: [num_tokens, in_features]. FP8 weights take FP8 activations, so floats are quantized for them first,
            unless a `LinearInput` has them in the weight's groups already.
        weight: A float or FP8 matrix of [out_features, in_features].
        dtype: `torch.float32` keeps the float32 sums of a matmul with 16-bit weights. By default, the result has the
            dtype of `x`.
        precise: Multiplies FP8 values on the 16-bit tensor cores, because Hopper's FP8 ones accumulate with only about
            14 bits. Use it where a small error has a large effect: for results that are quantized into the KV cache, or
            that decide the indexer's top-k.

    Returns:
        [num_tokens, out_features].
    """
    if isinstance(x, LinearInput):
        block_size = weight.block_size if isinstance(weight, LinearWeight) else 0
        x = x.fp8 if x.fp8 is not None and x.fp8.group_size == block_size else x.values
    if isinstance(weight, LinearWeight) and weight.scales is not None:
        return fp8_linear(x, weight, precise)

    assert isinstance(x, Tensor)
    if isinstance(weight, CpuFp16Weight):
        with _allow_slow_matmul(x, weight.out_features):
            out: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, weight.packed)
        return out.mul_(weight.scale)
    return float_linear(x, weight, dtype or x.dtype)


def _allow_slow_matmul(x: Tensor, out_features: int) -> AbstractContextManager[None]:
    """Keeps the watchdog from mistaking one long library call on a CPU for a hang."""
    record_progress()
    max_duration_s = 2 * x.numel() * out_features / _MIN_CPU_FLOPS
    if max_duration_s > _LONG_MATMUL_S and x.is_cpu:
        return assume_progress(max_duration_s)
    return nullcontext()


@operation
def float_linear(x: Tensor, weight: LinearWeight, dtype: torch.dtype) -> Tensor:
    """Multiplies [num_tokens, in_features] by a float weight of the same dtype.

    The result is [num_tokens, out_features] in `dtype`, which is float32 or the dtype of `x`.
    """
    if dtype != x.dtype:
        return weight.matmul(x)
    with _allow_slow_matmul(x, weight.out_features):
        return torch.mm(x, weight.values.T)


@operation
def quantize_activations(x: Tensor, group_size: int) -> Fp8Activations:
    """Quantizes contiguous [num_tokens, width] floats to FP8, for one or more matmuls."""
    return Fp8Activations.quantize(x, group_size)


@operation
def fp8_linear(x: Tensor | Fp8Activations, weight: LinearWeight, precise: bool) -> Tensor:
    """Multiplies [num_tokens, in_features], quantized to FP8, by an FP8 weight.

    The result is [num_tokens, out_features] in the dtype of `x`. `precise` matters only to the launcher; see `linear`.
    """
    x_fp8 = x if isinstance(x, Fp8Activations) else Fp8Activations.quantize(x, weight.block_size)
    return weight.matmul(x_fp8.float()).to(x.dtype)


@operation
def grouped_linear(
    x: Tensor | Fp8Activations, weights: LinearWeight, fp8_group_size: int = 0
) -> Tensor | Fp8Activations:
    """Multiplies each group of a token's channels by its own float or FP8 matrix, without quantizing the activations.

    Args:
        x: [num_tokens, num_groups, in_features], or the same with its last two dimensions flattened. FP8 activations
            need FP8 weights, and use the FP8 tensor cores.
        weights: A stack of [num_groups, out_features, in_features].
        fp8_group_size: Unless it is 0, the result is only for `linear` with FP8 weights in blocks of this size. A
            kernel may then quantize it already, if that is cheaper than leaving it to `linear`.

    Returns:
        [num_tokens, num_groups * out_features], rounded to the dtype of `x`.
    """
    num_groups, _, in_features = weights.values.shape
    groups = x.float().reshape(-1, num_groups, in_features)
    outputs = [weights.select(group).matmul(groups[:, group]) for group in range(num_groups)]
    return torch.cat(outputs, 1).to(x.dtype)
