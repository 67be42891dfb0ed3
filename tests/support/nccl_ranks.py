"""The ranks of `tests/ops/collectives/test_nccl.py`. A spawned process must be able to import their function."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from rorqual.engine.executor import executor
from rorqual.ops.collectives import all_reduce, reduce_scatter
from rorqual.parallel.symmetric_memory import MAX_SUM_BYTES
from rorqual.runner.graphs import graph_capture
from tests.support.ranks import join_mesh, random_terms, sum_in_order

WIDTH = 4096
DTYPE = torch.bfloat16
DEVICE = torch.device("cuda:0")
_REPOSITORY_ROOT = Path(__file__).parents[2]


def share_gpu(monkeypatch):
    """Lets this process use NCCL and symmetric memory with ranks on the same GPU, which both refuse by default."""
    from rorqual.ops.collectives import startup

    monkeypatch.setenv("NCCL_HOSTID", f"host-{os.getpid()}")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    # Timings mean nothing here, so symmetric memory takes every sum that fits.
    monkeypatch.setattr(startup, "_find_max_sum_bytes", lambda *_: MAX_SUM_BYTES)


def share_gpu_with_workers(monkeypatch):
    """Applies `share_gpu` to this process, and to the workers of the engines that it starts."""
    share_gpu(monkeypatch)
    preamble = f"import pytest, {__name__}; {__name__}.share_gpu(pytest.MonkeyPatch()); "
    monkeypatch.setattr(executor, "_WORKER_BOOTSTRAP", preamble + executor._WORKER_BOOTSTRAP)
    monkeypatch.setenv("PYTHONPATH", str(_REPOSITORY_ROOT), prepend=os.pathsep)


def assert_uses_symmetric_memory(mesh):
    assert mesh.uses_nccl
    assert mesh.world_group.symmetric_buffers.epochs[0] > 0
    assert mesh.tp_group.symmetric_buffers.epochs[0] > 0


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
    from rorqual.ops.collectives.startup import enable_symmetric_memory

    share_gpu(pytest.MonkeyPatch())
    mesh = join_mesh(rank, store_path, tp_size, cp_size, DEVICE)
    enable_symmetric_memory(mesh, DEVICE, DTYPE)
    assert_uses_symmetric_memory(mesh)
    check_sums(mesh)
    mesh.barrier()
    mesh.close()
