"""Real processes sum through torch's symmetric memory and through NCCL, in CUDA graphs.

The processes share one GPU, which takes turns between them. That shows the mapping, the order of the terms and the
capture, but neither the speed nor the ordering of writes between GPUs.
"""

import pytest
import torch

from tests.support.nccl_ranks import run_rank


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "cp_size"), [(2, 1), (3, 1), (2, 2)])
def test_every_path_gives_the_sum_in_rank_order(tmp_path, tp_size, cp_size):
    torch.multiprocessing.spawn(run_rank, args=(tmp_path / "store", tp_size, cp_size), nprocs=tp_size * cp_size)
