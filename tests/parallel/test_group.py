"""How a group waits for its collectives, and gives them up."""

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
    """Two gloo ranks in this process."""
    monkeypatch.setattr(group, "_POLL_INTERVAL", timedelta(milliseconds=5))

    def join(rank):
        venue = Rendezvous(rank, 2, rank, 2, str(tmp_path / "store"))
        return init_mesh(
            ParallelRank(tp=Shard(rank, 2)), venue, open_store(venue), torch.device("cpu"), TIMEOUT_WITH_WATCHDOG
        )

    with ThreadPoolExecutor() as pool:
        meshes = list(pool.map(join, range(2)))
    yield meshes
    for mesh in meshes:
        mesh.close()


def test_a_collective_waits_for_a_slow_rank(meshes):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(meshes[0].world_group.all_reduce, torch.tensor([1.0]))
        wait_until(heartbeat.is_waiting_for_ranks)
        with pytest.raises(TimeoutError):
            first.result(0.1)
        assert meshes[1].world_group.all_reduce(torch.tensor([2.0])).item() == 3
        assert first.result().item() == 3


def test_a_rank_that_never_comes_blocks_neither_the_step_nor_close(meshes):
    threading.Timer(0.05, meshes[0].abort).start()
    with pytest.raises(RuntimeError, match="aborted"):
        meshes[0].world_group.all_reduce(torch.tensor([1.0]))
    meshes[0].close()
    assert meshes[0].world_group.backend is None


def test_the_error_of_a_collective_is_raised(meshes):
    meshes[1].close()
    with pytest.raises(RuntimeError, match=r"closed|reset|pipe"):
        meshes[0].world_group.all_reduce(torch.tensor([1.0]))


@pytest.mark.parametrize(("name", "is_nccl"), [("gloo", False), ("nccl", True), ("nccl2", True)])
def test_nccl_is_known_by_either_name(name, is_nccl):
    backend = Mock()
    backend.name.return_value = name
    world = Group(0, 2, backend)
    mesh = Mesh(tp_group=world, world_group=world)
    assert mesh.uses_nccl == is_nccl
    mesh.abort()
    assert backend.abort.call_count == is_nccl
