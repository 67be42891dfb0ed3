"""The matmul kernels on weights whose scales vary, which those of the random checkpoints do not."""

import pytest
import torch

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.linear import (
    grouped_linear,
    merge_fp8_blocks,
    quantize_activations,
)
from rorqual.ops.linear.reference import fp8_linear
from tests.support.driving import DEVICE
from tests.support.matrices import random_fp8_weight
from tests.support.tolerances import Tolerance, assert_rows_close


def gpu_only(*values):
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def run_launcher(operation, *args, **kwargs):
    """Runs an operation's launcher, even on CPU tensors."""
    return find_launcher(operation.__wrapped__)(*args, **kwargs)


def assert_launcher_matches_reference(operation, *args, **kwargs):
    assert_rows_close(run_launcher(operation, *args, **kwargs), operation.__wrapped__(*args, **kwargs))


@pytest.mark.parametrize("block_size", [32, 128])
@pytest.mark.parametrize("num_tokens", [1, *gpu_only(2, 7, 12, 100, 601)])
def test_fp8_matmuls_use_each_blocks_scale(kernels, block_size, num_tokens):
    weight = random_fp8_weight(256, 384, block_size)
    grouped_x = torch.randn(num_tokens, 2, 384, device=DEVICE).bfloat16()
    x = grouped_x[:, 0].contiguous()
    x_fp8 = run_launcher(quantize_activations, x, block_size)

    assert_launcher_matches_reference(fp8_linear, x, weight, precise=False)
    assert_launcher_matches_reference(fp8_linear, x, weight, precise=True)
    assert_launcher_matches_reference(fp8_linear, x_fp8, weight, precise=False)
    assert_launcher_matches_reference(grouped_linear, grouped_x, weight.split_rows(2))


def test_small_fp8_blocks_are_merged_with_almost_no_error():
    weight = random_fp8_weight(256, 256, block_size=32)
    original = weight.dequantize()
    merged = merge_fp8_blocks(weight)
    assert merged.block_size == 128
    assert_rows_close(merged.dequantize(), original, Tolerance(worst=2**-16, mean=2**-18))
    assert (merged.dequantize() != original).float().mean() < 1e-3


def test_small_fp8_blocks_are_not_merged_if_some_rows_would_lose_precision():
    weight = random_fp8_weight(256, 256, block_size=32)
    weight.scales[5] *= 2.0**-12
    original = weight.dequantize()
    assert merge_fp8_blocks(weight) is weight
    assert torch.equal(weight.dequantize(), original)


def test_the_kernels_groups_of_128_change_only_values_far_below_an_outlier(kernels):
    outlier = 3000
    x = torch.randn(4, 160, device=DEVICE).bfloat16()
    x[:, 5] = outlier
    in_groups_of_128 = run_launcher(quantize_activations, x, 32).float()
    in_groups_of_32 = Fp8Activations.quantize(x, 32).float()

    is_large = x.abs() > outlier * 2**-14
    assert torch.equal(in_groups_of_128[is_large], in_groups_of_32[is_large])
    assert 0 < (in_groups_of_128 - in_groups_of_32).abs().max() <= outlier * 2**-17
