"""mHC's portable kernels give a token the same bits in a batch of any size."""

import pytest
import torch

from rorqual.device.target import Target, use_target
from tests.support.mhc import Boundary, assert_same_bits_in_any_batch

BOUNDARIES = [
    Boundary(4096, top_k=6, fp8_group_size=128),
    Boundary(5120, reads_with_own_gates=False, fp8_group_size=5120),
    Boundary(4096, has_output=False, is_head=True),
    Boundary(4096, dtype=torch.float16),
    Boundary(4096, dtype=torch.float32),
]


@pytest.mark.gpu
@pytest.mark.parametrize("boundary", BOUNDARIES, ids=str)
def test_a_token_has_the_same_bits_in_any_batch_at_released_widths(boundary):
    with use_target(Target((8, 9))):
        assert_same_bits_in_any_batch(boundary)
