"""mHC gives a token the same bits in a batch of any size, at any place in it, and however its work is divided."""

from dataclasses import replace

import pytest

from rorqual.device.target import current_target, use_target
from rorqual.ops.mhc import hc_post
from rorqual.ops.moe import moe_combine
from tests.support.mhc import (
    Boundary,
    assert_same_bits_in_any_batch,
    assert_same_rows,
    launcher_of,
    run_kernels,
)

pytestmark = pytest.mark.usefixtures("kernels")

RELEASED_BOUNDARIES = [
    Boundary(4096, top_k=6, fp8_group_size=128),
    Boundary(5120, reads_with_own_gates=False, fp8_group_size=5120),
    Boundary(5120, reads_with_own_gates=False, top_k=6, fp8_group_size=128),
    Boundary(4096, has_output=False, is_head=True),
    Boundary(7168, fp8_group_size=7168),
]


@pytest.mark.gpu
@pytest.mark.parametrize("boundary", RELEASED_BOUNDARIES, ids=str)
def test_a_token_has_the_same_bits_in_any_batch_at_released_widths(boundary):
    assert_same_bits_in_any_batch(boundary)


@pytest.mark.gpu
def test_the_number_of_sms_changes_no_bit():
    args = Boundary(4096, top_k=6).build_args(300)
    all_results = run_kernels(args)
    with use_target(replace(current_target(), num_sms=3)):
        assert_same_rows(args, all_results, slice(None))


@pytest.mark.parametrize(
    "boundary", [Boundary(256, top_k=2, fp8_group_size=256), Boundary(256, reads_with_own_gates=False)], ids=str
)
def test_a_token_has_the_same_bits_in_small_batches(boundary):
    args = boundary.build_args(9)
    all_results = run_kernels(args)
    for tokens in (slice(8, 9), slice(2, 5)):
        assert_same_rows(args, all_results, tokens)


@pytest.mark.parametrize("num_tokens", [2, pytest.param(100, marks=pytest.mark.gpu)])
def test_adding_the_output_separately_changes_no_bit(num_tokens):
    """A model does that before Engram and for a drafter, and several ranks add their experts up beforehand."""
    args = Boundary(256, top_k=3).build_args(num_tokens)
    residual, output, gates, *options = args
    all_results = run_kernels(args)

    for separate_output in (output, launcher_of(moe_combine)(*output)):
        new_residual = launcher_of(hc_post)(residual, separate_output, gates)
        assert_same_rows((new_residual, None, gates, *options), all_results, slice(None))
