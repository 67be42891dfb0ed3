"""A dense matmul gives a token the same bits in a batch of any size, at any place in it, and on any number of SMs."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from rorqual.device.target import Target, current_target, use_target
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.linear import LinearWeight
from tests.support.driving import DEVICE
from tests.support.matrices import random_fp8_weight
from tests.support.tolerances import FLOAT_TOLERANCES, FP8_TENSOR_CORE_TOLERANCE, assert_rows_close

launchers = pytest.importorskip("rorqual.ops.linear.kernels")
pytestmark = pytest.mark.usefixtures("kernels")

# The launchers round the number of tokens up to a power of two, so these lie on both sides of every threshold.
BATCH_SIZES = sorted({2**power + extra for power in range(13) for extra in (0, 1)})


class Matmul(NamedTuple):
    """One use of a matrix, or of a stack of `num_groups` of them.

    The kinds are "float" (with a result in `dtype`), "fp32_out", "fp8", "precise", "grouped" (float activations and FP8
    weights) and "grouped_fp8".
    """

    kind: str
    out_features: int
    in_features: int
    num_groups: int = 1
    block_size: int = 128
    dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self)

    def build_inputs(self, num_tokens):
        """Returns activations whose magnitudes differ widely, so that another order of sums would show, and weights."""
        torch.manual_seed(0)
        x = torch.randn(num_tokens, self.num_groups * self.in_features, device=DEVICE)
        x = (x * torch.randn_like(x).exp() / 1024).to(self.dtype)
        if self.kind in ("float", "fp32_out"):
            return x, LinearWeight(torch.randn(self.out_features, self.in_features, device=DEVICE).to(self.dtype))
        weight = random_fp8_weight(self.num_groups * self.out_features, self.in_features, self.block_size)
        return x, weight.split_rows(self.num_groups) if self.kind.startswith("grouped") else weight

    def run(self, x, weight):
        if self.kind in ("float", "fp32_out"):
            return launchers.float_linear(x, weight, torch.float32 if self.kind == "fp32_out" else self.dtype)
        if self.kind in ("fp8", "precise"):
            return launchers.fp8_linear(x, weight, precise=self.kind == "precise")
        return launchers.grouped_linear(x if self.kind == "grouped" else launchers.quantize_activations(x, 128), weight)

    def assert_is_right(self, x, weight, actual):
        """Compares with float64, since equal bits could also be equally wrong."""
        if self.kind in ("fp8", "precise", "grouped_fp8"):
            x = Fp8Activations.quantize(x, 128 if self.kind == "grouped_fp8" else self.block_size).float()
        stack = weight if self.kind.startswith("grouped") else weight.split_rows(1)
        groups = x.double().chunk(self.num_groups, dim=1)
        expected = [group @ stack.select(index).dequantize().double().T for index, group in enumerate(groups)]
        tolerance = FLOAT_TOLERANCES[actual.dtype]
        if self.kind in ("fp8", "grouped_fp8"):
            tolerance = max(tolerance, FP8_TENSOR_CORE_TOLERANCE)
        assert_rows_close(actual, torch.cat(expected, 1).to(actual.dtype), tolerance)


RELEASED_MATMULS = [
    # V4-Flash: wq_a with wkv, the indexer's wq_b, wq_b, wo_a, wo_b, the router, the compressors and half of the head.
    Matmul("precise", 1536, 4096),
    Matmul("precise", 8192, 1024),
    Matmul("fp8", 32768, 1024),
    Matmul("grouped", 1024, 4096, num_groups=8),
    Matmul("fp8", 4096, 8192),
    Matmul("fp32_out", 256, 4096),
    Matmul("fp32_out", 2624, 4096),
    Matmul("fp32_out", 64640, 4096),
    # V4.1-Flash, also with its blocks of 32 unmerged, and with a shared expert that is sliced for eight ranks.
    Matmul("precise", 1792, 5120),
    Matmul("fp8", 32768, 1280),
    Matmul("grouped_fp8", 1024, 4096, num_groups=8),
    Matmul("fp32_out", 32, 5120),
    Matmul("precise", 1792, 5120, block_size=32),
    Matmul("fp8", 5120, 288, block_size=32),
    # V4-Pro's wq_a with wkv, and Llama's down projection.
    Matmul("precise", 2048, 7168),
    Matmul("float", 4096, 14336),
    Matmul("float", 4096, 14336, dtype=torch.float16),
    Matmul("float", 1024, 4096, dtype=torch.float32),
]
# These have partial tiles, odd numbers of k-steps, and a single one.
ODD_MATMULS = [
    Matmul("fp8", 384, 384),
    Matmul("fp8", 256, 128),
    Matmul("precise", 384, 1152),
    Matmul("grouped_fp8", 160, 256, num_groups=2, block_size=32),
    Matmul("precise", 288, 512, block_size=32),
    Matmul("grouped", 256, 256, num_groups=2),
    Matmul("grouped_fp8", 128, 512, num_groups=3),
    Matmul("fp32_out", 272, 256, dtype=torch.float16),
    Matmul("float", 101, 384),
]
# The portable kernel splits these.
SPLIT_MATMULS = [
    Matmul("fp32_out", 72, 2200),
    Matmul("fp8", 128, 2304),
    Matmul("precise", 96, 2112, block_size=32),
    Matmul("grouped_fp8", 128, 2176, num_groups=2),
]


def with_sms(num_sms):
    return use_target(replace(current_target(), num_sms=num_sms))


def assert_batches_agree(matmul, num_tokens, batch_sizes, first_token):
    x, weight = matmul.build_inputs(num_tokens)
    whole = matmul.run(x, weight)
    matmul.assert_is_right(x[-8:], weight, whole[-8:])
    for batch_size in batch_sizes:
        tokens = slice(first_token, first_token + batch_size)
        assert torch.equal(matmul.run(x[tokens], weight), whole[tokens]), f"{batch_size} tokens"


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize("matmul", RELEASED_MATMULS, ids=str)
def test_a_token_has_the_same_bits_in_any_batch_at_released_widths(matmul, target):
    with use_target(Target((8, 9)) if target == "portable" else current_target()):
        assert_batches_agree(matmul, num_tokens=8200, batch_sizes=BATCH_SIZES, first_token=7)


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", ODD_MATMULS, ids=str)
def test_a_token_has_the_same_bits_in_any_batch_at_odd_widths(matmul):
    with with_sms(3):  # Small matrices then reach the largest tiles, and a program takes several.
        assert_batches_agree(matmul, num_tokens=1030, batch_sizes=[1, 3, 9, 70], first_token=5)


@pytest.mark.parametrize("matmul", SPLIT_MATMULS, ids=str)
def test_the_number_of_sms_changes_no_bit(matmul):
    """With one SM, a program of the portable kernel sums the splits in turn."""
    x, weight = matmul.build_inputs(3)
    actual = matmul.run(x, weight)
    matmul.assert_is_right(x, weight, actual)
    with with_sms(1):
        assert torch.equal(matmul.run(x[1:], weight), actual[1:])


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("num_tokens", [1, pytest.param(40, marks=pytest.mark.gpu)])
def test_quantizing_the_input_beforehand_changes_no_bit(num_tokens, precise):
    x, weight = Matmul("fp8", 128, 512).build_inputs(num_tokens)
    quantized = launchers.quantize_activations(x, 128)
    assert torch.equal(launchers.fp8_linear(quantized, weight, precise), launchers.fp8_linear(x, weight, precise))


@pytest.mark.parametrize("kind", ["grouped", "grouped_fp8"])
@pytest.mark.parametrize("num_tokens", [2, pytest.param(1030, marks=pytest.mark.gpu)])
def test_quantizing_the_result_for_the_next_matmul_changes_no_bit(num_tokens, kind):
    x, weights = Matmul(kind, 256, 256, num_groups=2).build_inputs(num_tokens)
    next_weight = random_fp8_weight(128, 512, block_size=128)
    if kind == "grouped_fp8":
        x = launchers.quantize_activations(x, 128)
    with with_sms(4):
        hidden = launchers.grouped_linear(x, weights, fp8_group_size=128)
    expected = launchers.fp8_linear(launchers.grouped_linear(x, weights), next_weight, precise=False)
    assert torch.equal(launchers.fp8_linear(hidden, next_weight, precise=False), expected)


@pytest.mark.parametrize("matmul", [Matmul("float", 128, 128), Matmul("fp32_out", 128, 128)], ids=str)
def test_an_empty_batch_has_an_empty_result(matmul):
    assert matmul.run(*matmul.build_inputs(0)).shape == (0, 128)
