"""Start-up turns symmetric memory on for all ranks or for none, and says why not.

The ranks are threads that communicate through gloo, and ordinary memory stands in for the GPUs' mapped buffers.
"""

import logging
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from rorqual.errors import EngineError
from rorqual.ops.collectives import all_reduce
from rorqual.parallel import symmetric_memory
from rorqual.parallel.symmetric_memory import BUFFER_BYTES, FLAG_BYTES
from tests.support.ranks import let_interpreted_ranks_run_in_threads, open_meshes, run_in_threads

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

TRIAL_BYTES = (64, 256)
current = threading.local()  # It holds each thread's rank.


@pytest.fixture
def startup(kernels, monkeypatch, caplog):
    """The module under test, on a machine where everything works and symmetric memory is the faster."""
    from rorqual.ops.collectives import startup

    let_interpreted_ranks_run_in_threads(monkeypatch)
    caplog.set_level(logging.INFO, startup.logger.name)
    buffers_by_rank = {}

    def allocate_buffer(device):
        buffers_by_rank[current.rank] = torch.empty(BUFFER_BYTES, dtype=torch.uint8)
        buffers_by_rank[current.rank][:FLAG_BYTES] = 0
        return buffers_by_rank[current.rank]

    def map_buffers(own_buffer, store, rank, num_ranks):
        return [buffers_by_rank[current.rank - rank + peer] for peer in range(num_ranks)]

    monkeypatch.setattr(symmetric_memory, "allocate_buffer", allocate_buffer)
    monkeypatch.setattr(symmetric_memory, "map_buffers", map_buffers)
    monkeypatch.setattr(startup, "query_gpu_uuid", lambda device: f"gpu-{current.rank}")
    monkeypatch.setattr(startup, "can_access_gpu", lambda device, gpu_uuid: True)
    monkeypatch.setattr(startup, "_TRIAL_BYTES", TRIAL_BYTES)
    monkeypatch.setattr(startup, "_NUM_CHECKED_SUMS", 2)
    monkeypatch.setattr(startup, "_NUM_TIMED_SUMS", 1)
    monkeypatch.setattr(startup, "_NUM_TIMINGS", 1)
    set_speed(monkeypatch, startup, max_fast_bytes=TRIAL_BYTES[-1])
    return startup


def set_speed(monkeypatch, startup, max_fast_bytes):
    """Makes symmetric memory seem faster than the backend up to a size, and slower above it on rank 1."""

    def run_through_backend(x, group):
        current.clock += -1e-3 if x.nbytes > max_fast_bytes and current.rank == 1 else 1e-3

    def read_clock():
        current.clock += 1e-2 if current.rank == 1 else 0
        return current.clock

    monkeypatch.setattr(startup, "all_reduce_through_backend", run_through_backend)
    monkeypatch.setattr(startup, "time", SimpleNamespace(perf_counter=read_clock))


def start_ranks(startup, meshes):
    def start_rank(mesh):
        current.rank = mesh.rendezvous.rank
        current.clock = 0
        startup.enable_symmetric_memory(mesh, torch.device("cpu"), torch.bfloat16)

    run_in_threads(start_rank, meshes)


def assert_falls_back(startup, folder, caplog, reason):
    with open_meshes(folder, tp_size=2) as meshes:
        start_ranks(startup, meshes)
        assert [mesh.world_group.symmetric_buffers for mesh in meshes] == [None, None]
        assert len([message for message in caplog.messages if "go through NCCL" in message and reason in message]) == 2
        results = run_in_threads(lambda mesh: all_reduce(torch.ones(1, 16), mesh.world_group), meshes)
        assert all(result.eq(2).all() for result in results)


def replace_on_rank_1(monkeypatch, owner, name, replacement):
    """Replaces a function for rank 1 alone. The replacement also gets the original, as its first argument."""
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args: replacement(original, *args) if current.rank == 1 else original(*args)
    )


def test_sums_use_symmetric_memory_up_to_the_size_where_it_is_faster(startup, monkeypatch, tmp_path):
    set_speed(monkeypatch, startup, max_fast_bytes=64)
    with open_meshes(tmp_path, tp_size=2) as meshes:
        start_ranks(startup, meshes)
        buffers = meshes[0].world_group.symmetric_buffers
        assert buffers.timeout_ms == meshes[0].world_group.timeout.total_seconds() * 1000

        for width, num_symmetric_sums in [(16, 1), (32, 0), (15, 0)]:
            epoch = int(buffers.epochs[0])
            results = run_in_threads(lambda mesh, x: all_reduce(x, mesh.world_group), meshes, torch.ones(2, 1, width))
            assert all(result.eq(2).all() for result in results)
            assert buffers.epochs[0] - epoch == num_symmetric_sums

        meshes[0].check_health()
        meshes[0].abort()
        with pytest.raises(EngineError, match="aborted"):
            meshes[0].check_health()


def test_a_group_within_one_machine_may_use_it_although_the_world_cannot(startup, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(startup, "socket", SimpleNamespace(gethostname=lambda: f"host-{current.rank // 2}"))
    with open_meshes(tmp_path, tp_size=2, cp_size=2) as meshes:
        start_ranks(startup, meshes)
        assert all(mesh.world_group.symmetric_buffers is None for mesh in meshes)
        assert all(mesh.tp_group.symmetric_buffers is not None for mesh in meshes)
    assert "the group spans several machines" in caplog.text


def test_a_gpu_without_peer_access_turns_it_off(startup, monkeypatch, tmp_path, caplog):
    replace_on_rank_1(monkeypatch, startup, "can_access_gpu", lambda _, device, gpu_uuid: gpu_uuid != "gpu-0")
    assert_falls_back(startup, tmp_path, caplog, "on rank 1, GPU gpu-0 is not visible, or allows no peer access")


@pytest.mark.parametrize("function_name", ["allocate_buffer", "map_buffers"])
def test_an_error_of_torch_on_one_rank_turns_it_off(startup, monkeypatch, tmp_path, caplog, function_name):
    def fail(*_):
        raise RuntimeError("CUDA driver error: invalid device ordinal\nand a long C++ stack")

    replace_on_rank_1(monkeypatch, symmetric_memory, function_name, fail)
    assert_falls_back(startup, tmp_path, caplog, "on rank 1, CUDA driver error: invalid device ordinal")


def test_a_wrong_sum_on_one_rank_turns_it_off(startup, monkeypatch, tmp_path, caplog):
    def sum_wrongly(all_reduce_in_place, x, buffers):
        all_reduce_in_place(x, buffers)
        x.view(torch.int16)[-1] ^= 1

    replace_on_rank_1(monkeypatch, startup, "all_reduce_in_place", sum_wrongly)
    assert_falls_back(startup, tmp_path, caplog, "on rank 1, a sum of 64 bytes differed from NCCL's")


def test_writes_that_never_arrive_turn_it_off(startup, monkeypatch, tmp_path, caplog):
    def map_other_memory(map_buffers, *args):
        _, own_buffer = map_buffers(*args)
        return [torch.empty_like(own_buffer), own_buffer]

    monkeypatch.setattr(startup, "_TRIAL_TIMEOUT", timedelta(seconds=0.1))
    replace_on_rank_1(monkeypatch, symmetric_memory, "map_buffers", map_other_memory)
    assert_falls_back(startup, tmp_path, caplog, "on rank 0, a sum across ranks waited 0.1 s")


def test_a_slow_link_turns_it_off(startup, monkeypatch, tmp_path, caplog):
    set_speed(monkeypatch, startup, max_fast_bytes=0)
    assert_falls_back(startup, tmp_path, caplog, "a small sum took 10000 us, against NCCL's 9000")
