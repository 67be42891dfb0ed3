"""Tests that a token's attention has the same bits in any chunk and any batch, on every path of the launcher."""

import pytest

from tests.support.sparse_attention import (
    CSA,
    HCA,
    V41,
    Shape,
    assert_same_bits_across_thresholds,
    assert_same_bits_on_any_number_of_sms,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape", [CSA, V41, HCA, Shape(seq_len=1200, compress_ratio=0)], ids=["csa", "v4.1", "hca", "window"]
)
def test_a_released_layer_gives_the_same_bits_in_any_batch(kernels, shape):
    assert_same_bits_across_thresholds(shape)
    assert_same_bits_on_any_number_of_sms(shape)
