"""Tests the experts' same bits for narrow matrices, such as tensor-parallel slices, which get tilings of their own."""

from dataclasses import replace

import pytest
import torch

from rorqual.device.target import current_target, use_target
from tests.support.expert_invariance import Shape, assert_same_in_every_batch, build_inputs
from tests.support.random_experts import run_experts

pytestmark = pytest.mark.gpu

# Both projections have an odd number of k-steps, and items of 192 or 256 rows do not divide the second.
UNEVEN = Shape("fp4", hidden_size=896, intermediate_size=384)
# The second projection has fewer rows than any usual item.
TINY = Shape("fp4", hidden_size=128, intermediate_size=128)


@pytest.mark.parametrize("shape", [UNEVEN, TINY], ids=["uneven", "tiny"])
def test_an_experts_output_is_the_same_in_every_batch(shape):
    assert_same_in_every_batch(shape)


@pytest.mark.parametrize("num_tokens", [3, 40])
def test_an_experts_output_does_not_depend_on_the_number_of_sms(num_tokens):
    experts, inputs = build_inputs(UNEVEN, num_tokens)
    expected = run_experts(experts, *inputs)
    # A single program has enough items to draw the short ones several at a time.
    with use_target(replace(current_target(), num_sms=1)):
        assert torch.equal(run_experts(experts, *inputs), expected)
