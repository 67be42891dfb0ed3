"""Tests that attention has the same bits in any batch with fewer heads, with more heads, and without a causal mask."""

import pytest
import torch

from tests.support.chunks import Chunk
from tests.support.sparse_attention import (
    V41,
    Layer,
    Shape,
    assert_same_bits_across_thresholds,
    assert_same_bits_on_any_number_of_sms,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape",
    [V41._replace(num_heads=8), Shape(seq_len=2500, compress_ratio=2, top_k=1024, num_heads=128)],
    ids=["tensor-parallel", "v4-pro"],
)
def test_other_numbers_of_heads_give_the_same_bits_in_any_batch(kernels, shape):
    assert_same_bits_across_thresholds(shape)
    assert_same_bits_on_any_number_of_sms(shape)


def test_drafts_that_attend_without_a_causal_mask_have_the_same_bits_in_any_batch(kernels):
    layer = Layer(V41._replace(compress_ratio=0, top_k=0, sliding_window=133, is_causal=False))
    chunks = [Chunk(0, 3, 8), Chunk(0, 300, 305)]
    layer.check(chunks)

    assert torch.equal(layer.attend(chunks, num_sms=1), layer.attend(chunks))
