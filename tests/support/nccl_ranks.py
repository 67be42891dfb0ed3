"""The ranks of `tests/ops/collectives/test_nccl.py`. A spawned process must be able to import their function."""

import os
from itertools import cycle
from unittest.mock import patch

import torch

from rorqual.ops.collectives import all_reduce, reduce_scatter
from rorqual.parallel.symmetric_memory import MAX_SUM_BYTES
from rorqual.runner.graphs import graph_capture
from tests.support.ranks import join_mesh, random_terms, sum_in_order

WIDTH = 4096
DTYPE = torch.bfloat16
DEVICE = torch.device("cuda:0")


def join_mesh_on_a_shared_gpu(rank, store_path, tp_size, cp_size):
    """Returns a mesh with NCCL and symmetric memory. Both refuse ranks that share a GPU, unless told otherwise."""
    from rorqual.ops.collectives import startup

    os.environ["NCCL_HOSTID"] = f"host-{rank}"
    os.environ["NCCL_IB_DISABLE"] = "1"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    mesh = join_mesh(rank, store_path, tp_size, cp_size, DEVICE)
    # Timings mean nothing here, so the backend always seems the slower.
    with patch.object(startup, "_time_sums", side_effect=cycle([2.0, 1.0])):
        startup.enable_symmetric_memory(mesh, DEVICE, DTYPE)
    assert mesh.uses_nccl
    assert mesh.world_group.symmetric_buffers is not None
    assert mesh.tp_group.symmetric_buffers is not None
    return mesh


def check_sums(mesh):
    """Replays one graph of every kind of sum with new terms, and compares the results with the sums in rank order."""
    world = mesh.world_group
    max_symmetric_tokens = MAX_SUM_BYTES // (WIDTH * DTYPE.itemsize)
    inputs = [torch.zeros(num_tokens, WIDTH, dtype=DTYPE, device=DEVICE) for num_tokens in (2, 400)]
    inputs.append(torch.zeros(max_symmetric_tokens + 2, WIDTH, dtype=DTYPE, device=DEVICE))
    results = {}

    def run_sums():
        for i, x in enumerate(inputs):
            results[i, "all_reduce"] = all_reduce(x.clone(), world)
            results[i, "tensor-parallel"] = all_reduce(x.clone(), mesh.tp_group)
            results[i, "reduce_scatter"] = reduce_scatter(x, mesh)
            with patch.object(world, "symmetric_buffers", None):
                results[i, "backend"] = all_reduce(x.clone(), world)

    with graph_capture() as capture:
        replay = capture(run_sums)

    for seed in range(3):
        all_terms = [random_terms(world.size, *x.shape, dtype=DTYPE, device=DEVICE, seed=seed) for x in inputs]
        for x, terms in zip(inputs, all_terms, strict=True):
            x.copy_(terms[world.rank])
        replay()
        for i, terms in enumerate(all_terms):
            expected = sum_in_order(terms)
            tp_terms = terms.chunk(mesh.cp_group.size)[mesh.cp_group.rank]
            assert torch.equal(results[i, "all_reduce"], expected)
            assert torch.equal(results[i, "backend"], expected)
            assert torch.equal(results[i, "reduce_scatter"], expected.chunk(mesh.cp_group.size)[mesh.cp_group.rank])
            assert torch.equal(results[i, "tensor-parallel"], sum_in_order(tp_terms))
    mesh.check_health()


def run_rank(rank, store_path, tp_size, cp_size):
    mesh = join_mesh_on_a_shared_gpu(rank, store_path, tp_size, cp_size)
    check_sums(mesh)
    mesh.barrier()
    mesh.close()
