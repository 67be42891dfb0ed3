"""Tests what counts as progress, and when the watchdog reports a hang. Most of the tests simulate time."""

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
from rorqual.device import progress_events
from rorqual.engine import core_process, watchdog
from rorqual.engine.executor import connection
from rorqual.engine.messages import Heartbeat
from rorqual.engine.watchdog import HANG_TIMEOUT_S, TICK_S, ActivityTracker, DeviceProbe, Watchdog
from rorqual.errors import ConfigError
from rorqual.models.deepseek_v41 import engram_tables
from rorqual.ops.linear import LinearWeight
from rorqual.ops.linear.reference import linear
from rorqual.scheduler.output import ScheduledChunk
from tests.support.driving import generate, random_prompt, start_engine


class SimulatedRank:
    """Rank 0 with a watchdog, on a simulated clock. A test sets the workers' heartbeats and the page faults itself."""

    def __init__(self, clock):
        self.clock = clock
        self.activity = ActivityTracker()
        self.worker_heartbeats = []
        self.reported_hangs = []
        self._watchdog = Watchdog(
            activity=self.activity,
            get_worker_heartbeats=lambda: self.worker_heartbeats,
            on_hang=self.reported_hangs.append,
            can_identify_rank=True,
        )

    def wait(self, seconds, on_tick=lambda: None):
        """Advances the clock. On each tick, it calls `on_tick` and then lets the watchdog check for a hang."""
        for _ in range(round(seconds / TICK_S)):
            self.clock.now += TICK_S
            on_tick()
            self._watchdog.check()


@pytest.fixture
def rank(monkeypatch):
    clock = SimpleNamespace(now=0.0, num_page_faults=0)
    for module in (heartbeat, watchdog, engram_tables):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(heartbeat, "count_major_page_faults", lambda: clock.num_page_faults)
    return SimulatedRank(clock)


def test_a_busy_rank_without_progress_has_hung_and_an_idle_one_has_not(rank, caplog):
    rank.wait(10 * HANG_TIMEOUT_S)
    with rank.activity:
        rank.wait(HANG_TIMEOUT_S - 1)
        assert not rank.reported_hangs
        rank.wait(3)
    assert rank.reported_hangs == ["a step has hung: it made no progress for 20 s on rank 0"]
    # The log has the stack of the busy thread, which is this one.
    assert "test_a_busy_rank_without_progress" in caplog.text


def test_a_backlog_that_is_never_started_is_a_hang(rank):
    rank.activity.has_backlog = lambda: True
    rank.wait(HANG_TIMEOUT_S + 2)
    assert rank.reported_hangs


def test_recorded_progress_and_page_faults_each_prevent_a_hang(rank):
    def add_page_fault():
        rank.clock.num_page_faults += 1

    with rank.activity:
        rank.wait(10 * HANG_TIMEOUT_S, on_tick=heartbeat.record_progress)
        rank.wait(10 * HANG_TIMEOUT_S, on_tick=add_page_fault)
    assert not rank.reported_hangs


def test_a_suspension_is_not_a_hang(rank):
    with rank.activity:
        rank.wait(5)
        rank.clock.now += 3600
        rank.wait(5)
    assert not rank.reported_hangs


def test_assumed_progress_ends_at_its_deadline(rank):
    with rank.activity, heartbeat.assume_progress(100):
        rank.wait(100)
        assert not rank.reported_hangs
        rank.wait(HANG_TIMEOUT_S + 2)
    assert rank.reported_hangs


def test_ranks_may_wait_for_a_slow_rank_until_it_stops_making_progress(rank):
    def advance_rank_2():
        rank.worker_heartbeats = [
            Heartbeat(is_busy=True, is_waiting_for_ranks=True),
            Heartbeat(is_busy=True, progress_count=int(rank.clock.now)),
        ]

    with rank.activity, heartbeat.waiting_for_ranks():
        rank.wait(10 * HANG_TIMEOUT_S, on_tick=advance_rank_2)
        assert not rank.reported_hangs
        rank.wait(HANG_TIMEOUT_S + 2)
    assert rank.reported_hangs == ["a step has hung: it made no progress for 20 s on rank 2"]


def test_an_idle_rank_0_detects_a_worker_that_hangs_after_the_last_collective(rank):
    rank.worker_heartbeats = [Heartbeat(is_busy=True)]
    rank.wait(HANG_TIMEOUT_S + 2)
    assert "on rank 1" in rank.reported_hangs[0]


def test_the_device_is_read_only_while_the_host_makes_no_progress(rank):
    device = SimpleNamespace(speed=1, position=0, num_reads=0)

    def read_device_state():
        device.num_reads += 1
        device.position += device.speed
        return device.position

    probe = DeviceProbe(read_device_state, is_busy=lambda: rank.activity.is_busy)

    def record_progress_and_probe():
        heartbeat.record_progress()
        probe.check()

    rank.wait(HANG_TIMEOUT_S, on_tick=probe.check)
    with rank.activity:
        rank.wait(HANG_TIMEOUT_S, on_tick=record_progress_and_probe)
        assert device.num_reads == 0

        rank.wait(10 * HANG_TIMEOUT_S, on_tick=probe.check)
        assert not rank.reported_hangs

        device.speed = 0
        rank.wait(HANG_TIMEOUT_S + 2, on_tick=probe.check)
    assert rank.reported_hangs


@pytest.mark.gpu
def test_pending_events_show_how_far_the_device_has_come():
    torch.cuda.synchronize()
    num_cycles = 2 * 10**9
    torch.cuda._sleep(num_cycles)
    for _ in range(3 * progress_events._OPERATIONS_PER_EVENT):
        progress_events.count_operation()
    assert progress_events.count_pending_events() == 3
    torch.cuda.synchronize()
    assert progress_events.count_pending_events() == 0


@pytest.mark.gpu
def test_capturing_a_cuda_graph_records_no_events():
    x = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    earlier_events = list(progress_events._events)
    with torch.cuda.graph(graph):
        x += 1
        for _ in range(progress_events._OPERATIONS_PER_EVENT):
            progress_events.count_operation()
    assert list(progress_events._events) == earlier_events


def test_engram_records_progress_while_it_reads_a_slow_disk(rank, monkeypatch):
    real_gather = engram_tables._gather

    def slow_gather(table, rows, out):
        rank.wait(rows.size / 10)
        real_gather(table, rows, out)

    monkeypatch.setattr(engram_tables, "_gather", slow_gather)
    rng = np.random.default_rng(0)
    table = rng.integers(0, 256, (1000, 8), np.uint8)
    rows = rng.integers(0, 1000, (101, 24))
    out = np.zeros((101, 24 * 8), np.uint8)
    mapped_table = engram_tables.MappedTable(table, torch.uint8, byte_range=slice(None))
    with rank.activity:
        engram_tables._gather_in_slices([mapped_table], rows, out, is_cold=True)

    assert rank.clock.now > 10 * HANG_TIMEOUT_S
    assert not rank.reported_hangs
    assert (out == table[rows].reshape(out.shape)).all()


@pytest.mark.parametrize(("num_tokens", "is_hang"), [(8, True), (8192, False)])
def test_only_a_large_cpu_matmul_may_take_longer_than_the_timeout(rank, monkeypatch, num_tokens, is_hang):
    monkeypatch.setattr(torch, "mm", lambda *_: rank.wait(5 * HANG_TIMEOUT_S))
    x = torch.zeros(1).expand(num_tokens, 8192)
    weight = LinearWeight(torch.zeros(1).expand(8192, 8192))
    with rank.activity:
        linear(x, weight)
    assert bool(rank.reported_hangs) == is_hang


def test_a_longer_prefill_records_progress_more_often(family):
    core = start_engine(family, device="cpu", enable_prefix_caching=False)

    def count_progress(prompt_len):
        earlier_count = heartbeat._progress_count
        generate(core, [random_prompt(prompt_len)])
        return heartbeat._progress_count - earlier_count

    # The longer prompt has seven more tiles of tokens, and each records progress at least once.
    short_prefill_count = count_progress(64)
    assert count_progress(512) >= short_prefill_count + 7


def test_a_silent_worker_is_lost_only_after_startup(monkeypatch):
    monkeypatch.setattr(connection, "TICK_S", 0.005)
    monkeypatch.setattr(connection, "SILENCE_TIMEOUT_S", 0.02)
    channel, silent_channel = socket.socketpair()
    causes = []
    with silent_channel:
        worker_connection = connection.WorkerConnection(
            channel,
            on_lost=causes.append,
            make_heartbeat=Heartbeat,
            should_count_silence=lambda: False,
            silence_timeout_s=0.02,
        )
        assert not worker_connection._closed.wait(0.1)
        worker_connection.finish_startup()
        assert worker_connection.inbox.get() is None
    worker_connection.join()
    assert causes == ["has not answered for 0.02 s"]


def test_a_silent_engine_core_is_killed_only_after_all_its_reports_have_been_read(llama, monkeypatch):
    """A busy event loop may take long over a large report, while the heartbeats wait behind it."""
    monkeypatch.setattr(core_process, "HANG_TIMEOUT_S", 0.02)
    monkeypatch.setattr(core_process, "TICK_S", 0.005)

    async def read_late(engine_core):
        watch_task = asyncio.create_task(engine_core.watch_for_hang())
        await asyncio.sleep(0.1)
        assert not watch_task.done()
        reader, writer = await asyncio.open_unix_connection(sock=engine_core.channel)
        await reader.read()  # This returns when the socket ends.
        writer.close()

    with core_process.EngineCoreProcess(EngineConfig(model=str(llama), device="cpu"), llama) as engine_core:
        engine_core.channel.recv(1, socket.MSG_PEEK)  # This waits for a first report, and leaves it unread.
        child = psutil.Process(engine_core._process.pid)
        child.send_signal(signal.SIGSTOP)
        asyncio.run(read_late(engine_core))
        assert "has hung" in engine_core.describe_failure()
    assert not child.is_running()


def start_engram_threads(runner):
    long_prompt = ScheduledChunk(seq_idx=0, end=8192, token_ids=[1] * 8192)
    runner.prefetcher.fetch_in_background([long_prompt]).result()


def test_closing_ends_the_engram_threads(v41):
    earlier_threads = set(threading.enumerate())
    core = start_engine(v41)
    runner = core.runner  # This reference keeps the garbage collector from ending the threads.
    start_engram_threads(runner)
    assert set(threading.enumerate()) - earlier_threads

    core.close()
    assert set(threading.enumerate()) <= earlier_threads


def test_a_failed_warm_up_ends_the_engram_threads(v41, monkeypatch):
    runners = []  # This reference keeps the garbage collector from ending the threads.

    def failing_warm_up(runner):
        runners.append(runner)
        start_engram_threads(runner)
        raise ConfigError("the GPU is full")

    earlier_threads = set(threading.enumerate())
    monkeypatch.setattr("rorqual.engine.core.warm_up_runner", failing_warm_up)
    with pytest.raises(ConfigError, match="the GPU is full"):
        start_engine(v41)
    assert set(threading.enumerate()) <= earlier_threads
