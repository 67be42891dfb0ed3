"""Checks the dense matmuls and the quantization of activations."""

from rorqual.ops.common.formats import Fp8Activations
from tests.support.checks.common import (
    check_outputs,
    matmul_in_float64,
)
from tests.support.tolerances import (
    EXACT,
    FLOAT_TOLERANCES,
    FP8_TENSOR_CORE_TOLERANCE,
    LARGER_GROUP_TOLERANCE,
    Tolerance,
    assert_rows_close,
)


def check_quantize_activations(launcher, reference, x, group_size):
    tolerance = EXACT if group_size == 128 else LARGER_GROUP_TOLERANCE
    return check_outputs(launcher, reference, x, group_size, tolerance=tolerance)


def check_float_linear(launcher, reference, x, weight, dtype):
    actual = launcher(x, weight, dtype)
    assert_rows_close(actual, matmul_in_float64(x, weight.values).to(dtype))
    return actual


def check_grouped_linear(launcher, reference, x, weights, fp8_group_size):
    tolerance = FLOAT_TOLERANCES[x.dtype]
    if isinstance(x, Fp8Activations):
        tolerance = max(tolerance, FP8_TENSOR_CORE_TOLERANCE)
    actual = check_outputs(launcher, reference, x, weights, 0, tolerance=tolerance)
    if not fp8_group_size:
        return actual

    # A result that rounds the other way moves its FP8 value by a large step, so the launcher's floats are quantized.
    result = launcher(x, weights, fp8_group_size)
    is_quantized = isinstance(result, Fp8Activations)
    assert_rows_close(result, Fp8Activations.quantize(actual, fp8_group_size) if is_quantized else actual, EXACT)
    return result


def check_fp8_linear(launcher, reference, x, weight, precise):
    dtype_tolerance = FLOAT_TOLERANCES[x.dtype]
    if not precise:
        tolerance = max(dtype_tolerance, FP8_TENSOR_CORE_TOLERANCE)
        return check_outputs(launcher, reference, x, weight, precise, tolerance=tolerance)

    # The reference's own float32 error would exceed this mean tolerance, so the expected result is in float64.
    x_fp8 = x if isinstance(x, Fp8Activations) else Fp8Activations.quantize(x, weight.block_size)
    expected = matmul_in_float64(x_fp8.float(), weight.dequantize()).to(x.dtype)
    actual = launcher(x, weight, precise)
    assert_rows_close(actual, expected, Tolerance(worst=dtype_tolerance.worst, mean=1e-4))
    return actual


CHECKS = {
    "fp8_linear": check_fp8_linear,
    "float_linear": check_float_linear,
    "grouped_linear": check_grouped_linear,
    "quantize_activations": check_quantize_activations,
}
STATELESS_OPERATIONS = {"float_linear", "fp8_linear", "grouped_linear", "quantize_activations"}
