"""Products of activations and weights."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from rorqual.heartbeat import allowance, beat
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8, decode_fp8, encode_fp8
from rorqual.ops.linear.weight import HalfMatrix, Matrix

_SLOWEST_FLOPS = 1e9  # What one CPU core reaches in a type that it has no instructions for.
_LONG_PRODUCT_S = 10


def linear(
    x: Tensor | Fp8, weight: Matrix | HalfMatrix, dtype: torch.dtype | None = None, precise: bool = False
) -> Tensor:
    """[T, in] -> [T, out], in x's type or in float32. FP8 weights take FP8 activations.

    Hopper's FP8 tensor cores add with about 14 bits. `precise` sends FP8 values through the 16-bit ones instead, for
    results that are rounded into the cache or that decide the indexer's picks, where a flipped rounding spreads.
    """
    if isinstance(weight, Matrix) and weight.scales is not None:
        return fp8_linear(x, weight, precise)
    assert isinstance(x, Tensor)
    if isinstance(weight, HalfMatrix):
        with _time_for_product(x, weight.rows):
            product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, weight.packed)
        return product.mul_(weight.scale)
    if dtype in (None, x.dtype):
        with _time_for_product(x, weight.rows):
            return torch.mm(x, weight.values.T)
    return unrounded_linear(x, weight)


def _time_for_product(x: Tensor, rows: int) -> AbstractContextManager[None]:
    """On a CPU, one library call on a large matrix can outlast the watchdog's limit."""
    beat()
    longest_s = 2 * x.numel() * rows / _SLOWEST_FLOPS
    return allowance(longest_s) if longest_s > _LONG_PRODUCT_S and x.is_cpu else nullcontext()


@operation
def unrounded_linear(x: Tensor, weight: Matrix) -> Tensor:
    return weight.times(x)


@operation
def quantize(x: Tensor, group: int) -> Fp8:
    return Fp8.of(x, group)


@operation
def round_to_fp8(x: Tensor, group: int) -> Tensor:
    """The values that an FP8 matmul sees. They are exact in bfloat16."""
    return decode_fp8(*encode_fp8(x, group)).to(x.dtype)


@operation
def fp8_linear(x: Tensor | Fp8, weight: Matrix, precise: bool) -> Tensor:
    return weight.times((x if isinstance(x, Fp8) else Fp8.of(x, weight.block)).float()).to(x.dtype)


@operation
def grouped_linear(x: Tensor, weights: Matrix) -> Tensor:
    """[T, groups, in] by [groups, out, in] -> [T, groups * out]. Activations are not quantised."""
    groups = range(x.shape[1])
    return torch.cat([weights.select(group).times(x[:, group]) for group in groups], 1).to(x.dtype)
