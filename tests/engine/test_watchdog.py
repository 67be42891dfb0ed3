"""What counts as progress, and what the watchdog makes of it. Time is simulated."""

import asyncio
import signal
import socket
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from rorqual import heartbeat
from rorqual.config import EngineConfig
from rorqual.device import progress_events as milestones
from rorqual.engine import core as core_module
from rorqual.engine import core_process as process
from rorqual.engine import watchdog
from rorqual.engine.executor import connection as link
from rorqual.engine.messages import Heartbeat
from rorqual.engine.watchdog import HANG_TIMEOUT_S, TICK_S, ActivityTracker, DeviceProbe, Watchdog
from rorqual.errors import ConfigError
from rorqual.models.deepseek_v41 import engram
from rorqual.ops.linear import LinearWeight
from rorqual.ops.linear import reference as linear
from rorqual.runner.startup import start_runner
from tests.support.driving import generate, random_prompt, start_engine


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, page_reads=0)
    for module in heartbeat, watchdog, engram:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(heartbeat, "count_major_page_faults", lambda: clock.page_reads)
    return clock


class Watched:
    """Rank 0 with a watchdog, and the last pulses of the other ranks."""

    def __init__(self, clock):
        self.clock = clock
        self.activity = ActivityTracker()
        self.others = []
        self.failures = []
        self.watchdog = Watchdog(self.activity, lambda: self.others, self.failures.append, names_rank=True)

    def wait(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds / TICK_S)):
            self.clock.now += TICK_S
            each_tick()
            self.watchdog.check()


@pytest.fixture
def watched(clock):
    return Watched(clock)


def test_a_busy_rank_without_progress_has_hung_and_an_idle_one_has_not(watched, caplog):
    watched.wait(10 * HANG_TIMEOUT_S)
    with watched.activity:
        watched.wait(HANG_TIMEOUT_S - 1)
        assert not watched.failures
        watched.wait(3)
    assert watched.failures == ["a step has hung: it made no progress for 20 s on rank 0"]
    assert "test_a_busy_rank_without_progress" in caplog.text


def test_work_that_is_never_taken_up_is_a_hang(watched):
    watched.activity.has_backlog = lambda: True
    watched.wait(HANG_TIMEOUT_S + 2)
    assert watched.failures


def test_beats_and_page_reads_are_progress(watched, clock):
    def read_a_page():
        clock.page_reads += 1

    with watched.activity:
        watched.wait(10 * HANG_TIMEOUT_S, heartbeat.record_progress)
        watched.wait(10 * HANG_TIMEOUT_S, read_a_page)
    assert not watched.failures


def test_a_suspension_is_no_hang(watched, clock):
    with watched.activity:
        watched.wait(5)
        clock.now += 3600
        watched.wait(5)
    assert not watched.failures


def test_an_allowance_runs_out(watched):
    with watched.activity, heartbeat.assume_progress(100):
        watched.wait(100)
        assert not watched.failures
        watched.wait(HANG_TIMEOUT_S + 2)
    assert watched.failures


def test_ranks_may_wait_for_one_that_advances_until_it_hangs(watched):
    def advance():
        watched.others = [
            Heartbeat(is_busy=True, is_waiting_for_ranks=True),
            Heartbeat(progress_count=int(watched.clock.now), is_busy=True),
        ]

    with watched.activity, heartbeat.waiting_for_ranks():
        watched.wait(10 * HANG_TIMEOUT_S, advance)
        assert not watched.failures
        watched.wait(HANG_TIMEOUT_S + 2)
    assert watched.failures == ["a step has hung: it made no progress for 20 s on rank 2"]


def test_a_rank_that_hangs_after_the_last_collective_is_noticed_by_an_idle_one(watched):
    watched.others = [Heartbeat(is_busy=True)]
    watched.wait(HANG_TIMEOUT_S + 2)
    assert "on rank 1" in watched.failures[0]


def test_the_device_is_read_only_while_the_host_stalls(watched):
    readings, device = [], SimpleNamespace(speed=1, position=0)

    def read():
        device.position += device.speed
        readings.append(device.position)
        return device.position

    probe = DeviceProbe(read, lambda: watched.activity.is_busy)
    watched.wait(HANG_TIMEOUT_S, probe.check)
    with watched.activity:
        watched.wait(HANG_TIMEOUT_S, lambda: (heartbeat.record_progress(), probe.check()))
        assert not readings
        watched.wait(10 * HANG_TIMEOUT_S, probe.check)
        assert not watched.failures
        device.speed = 0
        watched.wait(HANG_TIMEOUT_S + 2, probe.check)
    assert watched.failures


@pytest.mark.gpu
def test_events_show_how_far_the_device_has_come():
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # cycles
    for _ in range(3 * milestones._OPERATIONS_PER_EVENT):
        milestones.count_operation()
    assert milestones.count_pending_events() == 3
    torch.cuda.synchronize()
    assert milestones.count_pending_events() == 0


@pytest.mark.gpu
def test_graphs_hold_no_events():
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    before = list(milestones._events)
    with torch.cuda.graph(graph):
        x += 1
        for _ in range(milestones._OPERATIONS_PER_EVENT):
            milestones.count_operation()
    assert list(milestones._events) == before


def test_engram_reports_progress_while_it_reads_a_slow_disk(watched, monkeypatch):
    def slow_gather(table, rows, out, gather=engram._gather):
        watched.wait(rows.size / 10)
        gather(table, rows, out)

    rng = np.random.default_rng(0)
    table, rows = rng.integers(0, 256, (1000, 8), np.uint8), rng.integers(0, 1000, (101, 24))
    out = np.zeros((101, 24 * 8), np.uint8)
    monkeypatch.setattr(engram, "_gather", slow_gather)
    with watched.activity:
        engram._gather_in_slices(table, rows, out)
    assert watched.clock.now > 10 * HANG_TIMEOUT_S
    assert not watched.failures
    assert (out == table[rows].reshape(out.shape)).all()


@pytest.mark.parametrize(("tokens", "hangs"), [(8, True), (8192, False)])
def test_only_a_large_product_on_a_cpu_is_given_more_time(watched, monkeypatch, tokens, hangs):
    monkeypatch.setattr(torch, "mm", lambda *_: watched.wait(5 * HANG_TIMEOUT_S))
    with watched.activity:
        linear.linear(torch.zeros(1).expand(tokens, 8192), LinearWeight(torch.zeros(1).expand(8192, 8192)))
    assert bool(watched.failures) == hangs


def test_a_longer_prefill_reports_progress_more_often(family):
    core, beats = start_engine(family, device="cpu", enable_prefix_caching=False), []
    for length in 64, 512:
        before = heartbeat._progress_count
        generate(core, [random_prompt(length)])
        beats.append(heartbeat._progress_count - before)
    assert beats[1] >= beats[0] + 7  # at least one for each further tile


def test_a_silent_rank_is_lost_only_once_it_is_watched(monkeypatch):
    monkeypatch.setattr(link, "TICK_S", 0.005)
    monkeypatch.setattr(link, "SILENCE_TIMEOUT_S", 0.02)
    ours, theirs = socket.socketpair()
    causes = []
    with theirs:
        end = link.WorkerConnection(ours, causes.append, Heartbeat, lambda: False, 0.02)
        assert not end._closed.wait(0.1)
        end.finish_startup()
        assert end.inbox.get() is None
    end.join()
    assert causes == ["has not answered for 0.02 s"]


def test_a_silent_worker_is_killed_once_all_that_it_sent_has_been_read(llama, monkeypatch):
    """A busy event loop takes long over a large report, and the pulses wait behind it."""
    monkeypatch.setattr(process, "HANG_TIMEOUT_S", 0.02)
    monkeypatch.setattr(process, "TICK_S", 0.005)

    async def read_late(worker):
        watch = asyncio.create_task(worker.watch_for_hang())
        await asyncio.sleep(0.1)
        assert not watch.done()
        reader, writer = await asyncio.open_unix_connection(sock=worker.channel)
        await reader.read()  # It returns when the socket ends.
        writer.close()

    with process.EngineCoreProcess(EngineConfig(model=str(llama), device="cpu"), llama) as worker:
        worker.channel.recv(1, socket.MSG_PEEK)
        (child := psutil.Process(worker._process.pid)).send_signal(signal.SIGSTOP)
        asyncio.run(read_late(worker))
        assert "has hung" in worker.describe_failure()
    assert not child.is_running()


def gather_on_threads(runner):
    tables = runner.prefetcher.host_embedding
    tables._is_cold = True
    tables(np.ones((4, 1 + tables.history_len), np.int64), np.zeros((4, tables.bytes_per_token), np.uint8))


def test_closing_ends_the_threads_of_engram(v41):
    before = set(threading.enumerate())
    core = start_engine(v41)
    gather_on_threads(runner := core.runner)  # The reference keeps the garbage collector from doing it.
    assert set(threading.enumerate()) - before
    core.close()
    assert set(threading.enumerate()) <= before
    del runner


def test_a_failed_start_ends_the_threads_of_engram(v41, monkeypatch):
    def fail(*arguments):
        runner = start_runner(*arguments)
        gather_on_threads(runner)
        raise ConfigError("the GPU is full")

    before = set(threading.enumerate())
    monkeypatch.setattr(core_module, "start_runner", fail)
    with pytest.raises(ConfigError) as caught:  # Its traceback holds the runner.
        start_engine(v41)
    assert set(threading.enumerate()) <= before
    del caught
