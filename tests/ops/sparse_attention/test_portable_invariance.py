"""Tests that the portable attention kernels give a token the same bits in any chunk and any batch."""

import pytest
import torch

from rorqual.device.target import Target, use_target
from rorqual.kv_cache.region import RecordFormat
from tests.support.sparse_attention import (
    CSA,
    HCA,
    V41,
    Shape,
    assert_same_bits_across_thresholds,
    assert_same_bits_on_any_number_of_sms,
)

SMALL = Shape(
    seq_len=200,
    compress_ratio=2,
    num_heads=4,
    head_dim=32,
    rope_dim=16,
    sliding_window=20,
    window_format=RecordFormat.PLAIN,
    entry_format=RecordFormat.PLAIN,
    dtype=torch.float32,
)


@pytest.mark.parametrize("shape", [SMALL, SMALL._replace(top_k=40)], ids=["all-entries", "top-k"])
def test_a_small_layer_gives_the_same_bits_on_any_number_of_sms(kernels, shape):
    assert_same_bits_on_any_number_of_sms(shape)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [CSA, V41, HCA, SMALL._replace(seq_len=1200, dtype=torch.float16), SMALL._replace(seq_len=1200)],
    ids=["csa", "v4.1", "hca", "float16", "float32"],
)
def test_the_portable_kernels_give_the_same_bits_in_any_batch(kernels, shape):
    with use_target(Target((8, 9))):
        assert_same_bits_across_thresholds(shape)
        assert_same_bits_on_any_number_of_sms(shape)
