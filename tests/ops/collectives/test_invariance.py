"""A token's sum across ranks has the same bits in a batch of any size, and whether or not the tokens are sharded."""

import pytest
import torch

from rorqual.ops.collectives import all_reduce, reduce_scatter, reference
from rorqual.ops.collectives.sums import MAX_ONE_SHOT_BYTES
from rorqual.ops.common.dispatch import find_launcher
from tests.support.driving import DEVICE
from tests.support.ranks import open_meshes, random_terms, run_in_threads, sum_in_order

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("num_ranks", [2, 3, 4])
def test_an_all_reduce_through_the_backend_is_in_rank_order(tmp_path, num_ranks):
    width = 1001  # The slices need padding.
    with open_meshes(tmp_path, tp_size=num_ranks) as meshes:
        for dtype in DTYPES:
            max_one_shot_tokens = MAX_ONE_SHOT_BYTES // (num_ranks * width * dtype.itemsize)
            for num_tokens in (1, max_one_shot_tokens, max_one_shot_tokens + 1):
                terms = random_terms(num_ranks, num_tokens, width, dtype=dtype)
                expected = sum_in_order(terms)
                for result in run_in_threads(lambda x, mesh: all_reduce(x, mesh.world_group), terms, meshes):
                    assert torch.equal(result, expected)


@pytest.mark.parametrize(("tp_size", "cp_size"), [(1, 2), (1, 3), (2, 2)])
@pytest.mark.parametrize("width", [64, 7])
def test_a_reduce_scatter_has_the_bits_of_an_all_reduce(tmp_path, tp_size, cp_size, width):
    terms = random_terms(tp_size * cp_size, 5 * cp_size, width, dtype=torch.bfloat16)
    expected_shards = sum_in_order(terms).chunk(cp_size)
    with open_meshes(tmp_path, tp_size, cp_size) as meshes:
        for mesh, result in zip(meshes, run_in_threads(reduce_scatter, terms, meshes), strict=True):
            assert torch.equal(result, expected_shards[mesh.cp_group.rank])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_ranks", "numel"), [(2, 16), (3, 1025), (8, 4096)])
def test_the_kernel_adds_in_rank_order(kernels, dtype, num_ranks, numel):
    terms = random_terms(num_ranks, numel, dtype=dtype, device=DEVICE)
    assert torch.equal(find_launcher(reference.sum_ranks.__wrapped__)(terms), sum_in_order(terms))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_terms_of_these_tests_reveal_another_order(dtype):
    terms = random_terms(3, 1001, dtype=dtype)
    assert not torch.equal(sum_in_order(terms), sum_in_order(terms.flip(0)))
