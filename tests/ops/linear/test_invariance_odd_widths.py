"""The dense matmuls give the same bits in any batch at widths that do not suit their tiles."""

import pytest
import torch

from tests.support.matmuls import Matmul, assert_batches_agree, with_sms

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]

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


@pytest.mark.parametrize("matmul", ODD_MATMULS, ids=str)
def test_a_token_has_the_same_bits_in_any_batch_at_odd_widths(matmul):
    with with_sms(3):  # Small matrices then reach the largest tiles, and a program takes several.
        assert_batches_agree(matmul, num_tokens=1030, batch_sizes=[1, 3, 9, 70], first_token=5)
