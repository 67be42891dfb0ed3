"""The dense matmuls give the same bits in any batch at the widths of models other than V4-Flash."""

import pytest
import torch

from tests.support.matmuls import BATCH_SIZES, Matmul, assert_batches_agree

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]

MATMULS = [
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


@pytest.mark.parametrize("matmul", MATMULS, ids=str)
def test_a_token_has_the_same_bits_in_any_batch(matmul):
    assert_batches_agree(matmul, num_tokens=8200, batch_sizes=BATCH_SIZES, first_token=7)
