"""The launchers of the dense matmuls.

A token's result has the same bits in any batch. The matrix and the GPU choose between Hopper's kernels (`sm90.py`) and
the portable one (`portable.py`), and each of those fixes the order of its sums by the matrix alone. cuBLAS is not
used, because it chooses that order by the number of tokens.

The kernels take a stack of weight matrices, and multiply each group of a token's channels by its own matrix. A plain
matmul has one group. A "k-step" is 128 input channels.
"""

from typing import Any

import torch
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import import_sm90_kernels
from rorqual.ops.linear import portable
from rorqual.ops.linear.activations import (
    dequantize_activations,
    quantize_activations,
    quantize_for_matmul,
    round_to_fp8,
    store_fp8,
)
from rorqual.ops.linear.matmul_loops import ACTIVATION_GROUP_SIZE
from rorqual.ops.linear.weight import LinearWeight

__all__ = ["float_linear", "fp8_linear", "grouped_linear", "quantize_activations", "round_to_fp8", "store_fp8"]


def float_linear(x: Tensor, weight: LinearWeight, dtype: torch.dtype) -> Tensor:
    return _matmul(x.contiguous(), weight, dtype)


def fp8_linear(x: Tensor | Fp8Activations, weight: LinearWeight, precise: bool) -> Tensor:
    if isinstance(x, Tensor):
        x = x.contiguous()
        if weight.block_size != ACTIVATION_GROUP_SIZE:  # Values that are rounded in smaller groups must stay floats.
            return _matmul(round_to_fp8(x, weight.block_size), weight, x.dtype)
    if not precise:
        return _matmul(quantize_for_matmul(x) if isinstance(x, Tensor) else x, weight, x.dtype)

    if sm90 := _find_sm90_kernels(x, weight):
        out: Tensor = sm90.precise_matmul(x, weight)
        return out
    rounded = round_to_fp8(x, ACTIVATION_GROUP_SIZE) if isinstance(x, Tensor) else dequantize_activations(x)
    return _matmul(rounded, weight, x.dtype)


def grouped_linear(
    x: Tensor | Fp8Activations, weights: LinearWeight, fp8_group_size: int = 0
) -> Tensor | Fp8Activations:
    if isinstance(x, Tensor):
        x = x.contiguous()
    elif weights.values.shape[-1] % ACTIVATION_GROUP_SIZE:  # A matrix's k-steps would straddle the groups of scales.
        x = dequantize_activations(x)
    if not fp8_group_size:
        return _matmul(x, weights, x.dtype)

    sm90 = _find_sm90_kernels(x, weights)
    return sm90.quantized_matmul(x, weights) if sm90 else quantize_for_matmul(_matmul(x, weights, x.dtype))


def _matmul(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype) -> Tensor:
    """Multiplies each group of a token's channels by its own matrix. `weights` may also be a single matrix.

    `x` is contiguous, with num_groups * in_features values for each token. The result is
    [num_tokens, num_groups * out_features] in `dtype`.
    """
    out: Tensor = (_find_sm90_kernels(x, weights) or portable).matmul(x, weights, dtype)
    return out


def _find_sm90_kernels(x: Tensor | Fp8Activations, weights: LinearWeight) -> Any:
    """Returns the module `sm90` if it runs this matmul, or else None. That is the same for any number of tokens."""
    has_whole_k_steps = weights.values.shape[-1] % 128 == 0 and weights.block_size in (0, 128)
    is_supported = current_target().is_hopper and x.dtype != torch.float32 and has_whole_k_steps
    # An empty batch has nothing for TMA to describe, while the portable launcher returns an empty result.
    return import_sm90_kernels("linear") if is_supported and x.shape[0] else None
