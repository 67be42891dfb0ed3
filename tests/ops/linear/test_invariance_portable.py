"""The portable matmul gives the same bits in any batch, whatever GPU runs it."""

import pytest
import torch

from rorqual.device.target import Target, use_target
from tests.support.matmuls import BATCH_SIZES, Matmul, assert_batches_agree

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]

MATMULS = [
    Matmul("precise", 1536, 4096),
    Matmul("fp8", 4096, 8192),
    Matmul("fp32_out", 256, 4096),
    Matmul("grouped_fp8", 1024, 4096, num_groups=8, block_size=32),
    Matmul("float", 4096, 14336, dtype=torch.float16),
]


@pytest.mark.parametrize("matmul", MATMULS, ids=str)
def test_a_token_has_the_same_bits_in_any_batch(matmul):
    with use_target(Target((8, 9))):
        assert_batches_agree(matmul, num_tokens=8200, batch_sizes=BATCH_SIZES, first_token=7)
