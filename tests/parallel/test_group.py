"""Checks how a process group waits for its collectives, and how it aborts them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch

from rorqual import heartbeat
from rorqual.parallel import group
from rorqual.parallel.group import Group
from rorqual.parallel.mesh import TIMEOUT_WITH_WATCHDOG, Mesh, init_mesh, open_store
from rorqual.parallel.rank import ParallelRank, Shard
from rorqual.parallel.rendezvous import Rendezvous
from tests.support.servers import wait_until


@pytest.fixture
def meshes(tmp_path, monkeypatch):
    """The meshes of two gloo ranks, both in this process."""
    monkeypatch.setattr(group, "_POLL_INTERVAL", timedelta(milliseconds=5))

    def init_rank(rank):
        rendezvous = Rendezvous(
            rank=rank, world_size=2, local_rank=rank, local_world_size=2, store_path=str(tmp_path / "store")
        )
        parallel_rank = ParallelRank(tp=Shard(rank, num_ranks=2))
        return init_mesh(parallel_rank, rendezvous, open_store(rendezvous), torch.device("cpu"), TIMEOUT_WITH_WATCHDOG)

    with ThreadPoolExecutor() as pool:
        meshes = list(pool.map(init_rank, range(2)))
    yield meshes
    for mesh in meshes:
        mesh.close()


def test_a_collective_waits_for_a_slow_rank(meshes):
    with ThreadPoolExecutor() as pool:
        first_rank = pool.submit(meshes[0].world_group.all_reduce, torch.tensor([1.0]))
        wait_until(heartbeat.is_waiting_for_ranks)
        with pytest.raises(TimeoutError):
            first_rank.result(timeout=0.1)
        assert meshes[1].world_group.all_reduce(torch.tensor([2.0])).item() == 3
        assert first_rank.result().item() == 3


def test_a_barrier_waits_for_every_rank(meshes):
    with ThreadPoolExecutor() as pool:
        first_rank = pool.submit(meshes[0].barrier)
        wait_until(heartbeat.is_waiting_for_ranks)
        assert not first_rank.done()
        meshes[1].barrier()
        first_rank.result()


def test_an_absent_rank_blocks_neither_an_aborted_collective_nor_close(meshes):
    threading.Timer(0.05, meshes[0].abort).start()
    with pytest.raises(RuntimeError, match="aborted"):
        meshes[0].world_group.all_reduce(torch.tensor([1.0]))
    meshes[0].close()
    assert meshes[0].world_group.backend is None


def test_a_collective_fails_when_another_rank_has_closed(meshes):
    meshes[1].close()
    with pytest.raises(RuntimeError, match=r"closed|reset|pipe"):
        meshes[0].world_group.all_reduce(torch.tensor([1.0]))


@pytest.mark.parametrize(("backend_name", "is_nccl"), [("gloo", False), ("nccl", True), ("nccl2", True)])
def test_nccl_is_recognized_by_both_of_its_names(backend_name, is_nccl):
    backend = Mock()
    backend.name.return_value = backend_name
    world_group = Group(rank=0, size=2, backend=backend)
    mesh = Mesh(tp_group=world_group, world_group=world_group)
    assert mesh.uses_nccl == is_nccl

    # Only NCCL has an abort, and a group with two roles is aborted once.
    mesh.abort()
    assert backend.abort.call_count == (1 if is_nccl else 0)
