"""Compares a kernel's result with the expected one row by row, so that one bad token cannot hide among good ones."""

from typing import NamedTuple

import torch

from rorqual.ops.common.formats import Fp8Activations


class Tolerance(NamedTuple):
    """Bounds on the rows' relative errors. A row's error is the norm of its difference over its expected norm."""

    worst: float
    mean: float


EXACT = Tolerance(worst=0, mean=0)
# Kernels and references add in different orders, so a result may round the other way. One step of rounding is 0.4% of a
# value in bfloat16, 6% in FP8 and 33% in FP4.
FLOAT_TOLERANCES = {
    torch.float32: Tolerance(worst=1e-4, mean=1e-5),
    torch.float16: Tolerance(worst=2e-3, mean=1e-3),
    torch.bfloat16: Tolerance(worst=1e-2, mean=4e-3),
}
FP8_TOLERANCE = Tolerance(worst=4e-2, mean=4e-3)
FP4_TOLERANCE = Tolerance(worst=0.15, mean=2e-2)
# In a larger quantization group, only values under 2^-14 of the largest round differently.
LARGER_GROUP_TOLERANCE = Tolerance(worst=2**-16, mean=2**-18)
# Hopper's FP8 tensor cores accumulate with about 14 bits.
FP8_TENSOR_CORE_TOLERANCE = Tolerance(worst=2e-3, mean=1e-3)


def assert_rows_close(actual, expected, tolerance=None):
    """Compares two tensors or `Fp8Activations` along their last dimension. The default tolerance is their dtype's."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if expected.shape.numel() == 0:
        return
    if tolerance is None:
        tolerance = FLOAT_TOLERANCES[torch.float32 if isinstance(expected, Fp8Activations) else expected.dtype]

    actual_rows = actual.float().reshape(-1, actual.shape[-1])
    expected_rows = expected.float().reshape(-1, expected.shape[-1])
    errors = (actual_rows - expected_rows).norm(dim=1) / expected_rows.norm(dim=1).clamp_min(1e-20)
    assert errors.max() <= tolerance.worst, f"the worst row's error is {errors.max()}"
    assert errors.mean() <= tolerance.mean, f"the rows' mean error is {errors.mean()}"
