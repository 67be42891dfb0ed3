"""Starts the worker ranks, broadcasts each step to them, and stops all of them if one fails."""

import logging
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from rorqual.config import EngineConfig
from rorqual.engine import messages
from rorqual.engine.executor import torchrun
from rorqual.engine.executor.connection import PEER_DIED, REMOTE_STARTUP_TIMEOUT_S, SILENCE_TIMEOUT_S, WorkerConnection
from rorqual.engine.executor.launch import RankLauncher
from rorqual.engine.subprocesses import EXIT_TIMEOUT_S, describe_exit, is_stopped, wait_for_processes
from rorqual.engine.watchdog import ActivityTracker, PeriodicThread, Watchdog
from rorqual.errors import EngineError, OutOfMemoryError, RorqualError, describe_error
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import TIMEOUT_WITH_WATCHDOG, Mesh, init_mesh, open_store
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.resolved_config import find_device

logger = logging.getLogger(__name__)

# The program that a worker process runs. Ctrl-C reaches every process of the terminal, and only rank 0 may act on it.
_WORKER_BOOTSTRAP = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from rorqual.engine.executor.worker import main; main()"
)
# After a collective has failed, rank 0 waits this long for a worker's connection to report the cause.
_FAILURE_REPORT_TIMEOUT_S = 1
# After a worker's socket has closed, rank 0 waits this long for its exit status.
_EXIT_STATUS_TIMEOUT_S = 0.25


class Executor:
    """Controls the workers from rank 0. The workers decide nothing: each executes the steps that it is sent.

    If one rank fails or hangs, all ranks end. A single rank has no workers, and gets a watchdog only with
    `watch_single_rank`. That option suits a caller that can act on a hang from another thread, as the server's engine
    core process does.
    """

    def __init__(self, watch_single_rank: bool = False) -> None:
        self.mesh = Mesh()
        self.failure: str | None = None  # The reason for the first failure of any rank.
        self.activity = ActivityTracker()  # Tracks whether rank 0 is busy.
        self._watch_single_rank = watch_single_rank
        self._failure_lock = threading.Lock()
        self._failed = threading.Event()
        self._num_threads = 0  # The number of torch threads on each rank.
        self._watchdog: PeriodicThread | None = None
        self._launcher: RankLauncher | None = None  # There is no launcher with a single rank, or under torchrun.
        self._connections: dict[int, WorkerConnection] = {}  # The key is the worker's rank.

    def start_workers(self, config: EngineConfig, folder: Path, loader: ModelLoader) -> None:
        """Starts the workers unless torchrun has, sends them the configuration, and creates the process groups."""
        self._num_threads = torch.get_num_threads()
        rendezvous = Rendezvous.from_torchrun(config)
        if rendezvous is None:
            self._launcher = RankLauncher(config.world_size, self._num_threads)
            rendezvous = self._launcher.rendezvous
            self._num_threads = self._launcher.num_threads
        device = find_device(config.device, loader.architecture, rendezvous)
        store = open_store(rendezvous)

        start = messages.StartEngine(
            config=asdict(config),
            folder=os.fsencode(folder),
            log_level=logging.getLogger("rorqual").getEffectiveLevel(),
            num_threads=self._num_threads,
        )
        channels = _spawn_workers(self._launcher) if self._launcher else torchrun.accept_workers(store, rendezvous)
        for rank, channel in channels:
            self._connections[rank] = self._open_connection(rank, channel)
            self._connections[rank].send(messages.encode_frame(start))

        for _ in range(messages.NUM_ROLL_CALLS):
            self._roll_call()
        self.mesh = init_mesh(loader.parallel_rank, rendezvous, store, device, TIMEOUT_WITH_WATCHDOG)
        self.check_health()

    @property
    def has_watchdog(self) -> bool:
        return self._watchdog is not None

    def start_watchdog(self) -> None:
        """Ends start-up. From here on, a silent rank or a step that makes no progress is a failure."""
        for connection in self._connections.values():
            connection.finish_startup()
        if self._connections or self._watch_single_rank:
            watchdog = Watchdog(
                activity=self.activity,
                get_worker_heartbeats=self._get_worker_heartbeats,
                on_hang=self._fail,
                # With NCCL, ranks wait for each other on the GPU, so their heartbeats do not show which is stuck.
                can_identify_rank=bool(self._connections) and not self.mesh.uses_nccl,
            )
            self._watchdog = PeriodicThread("rorqual-watchdog", watchdog.check)

    def is_busy(self) -> bool:
        """Returns whether any rank is in a step."""
        return self.activity.is_busy or any(heartbeat.is_busy for heartbeat in self._get_worker_heartbeats())

    def wait_for_failure(self) -> str:
        """Blocks until a rank fails or hangs, and returns the reason."""
        self._failed.wait()
        assert self.failure is not None
        return self.failure

    def broadcast(self, message: messages.ExecuteModel | messages.SampleTokens) -> None:
        """Sends a message to every worker. Raises `EngineError` if a rank has failed."""
        self.check_health()
        if not self._connections:
            return
        frame = messages.encode_frame(message)
        for connection in self._connections.values():
            connection.send(frame)

    def check_health(self) -> None:
        """Raises `EngineError` if a rank has failed."""
        if self.failure:
            raise EngineError(self.failure)

    @contextmanager
    def supervise(self) -> Iterator[None]:
        """Marks rank 0 as busy, and turns an error in the `with` block into a failure of the whole engine.

        All work that involves the workers must run inside it. A collective raises an error when any rank fails, but
        only that rank's connection knows the cause, so the cause replaces the collective's error.
        """
        if not self._connections:
            yield
            return

        # Every rank must compute the same bits, and the rounding of a CPU matmul depends on the number of threads.
        previous_num_threads = torch.get_num_threads()
        torch.set_num_threads(self._num_threads)
        try:
            with self.activity:
                yield
        except OutOfMemoryError as error:
            self._fail(f"rank 0 failed: {error}")
            raise
        except RorqualError:
            raise
        except Exception as error:
            if not self._failed.wait(_FAILURE_REPORT_TIMEOUT_S):
                logger.exception("Rank 0 failed")
            self._fail(f"rank 0 failed: {describe_error(error)}")
            raise EngineError(self.failure) from error
        finally:
            torch.set_num_threads(previous_num_threads)
        self.check_health()

    def close(self) -> None:
        """Stops the workers, and returns when their processes and the executor's threads have ended."""
        if self._watchdog:
            self._watchdog.close()
        for connection in self._connections.values():
            if not self.failure:
                connection.send(messages.encode_frame(messages.StopWorker()))
            connection.close()
        if self._launcher:
            self._launcher.stop(grace_period_s=EXIT_TIMEOUT_S)

        for connection in self._connections.values():
            connection.join()
        self.mesh.close()
        if self._launcher:
            self._launcher.close()

    def _roll_call(self) -> None:
        """Waits until every worker has answered a `RollCall`."""
        for connection in self._connections.values():
            connection.send(messages.encode_frame(messages.RollCall()))
        for connection in self._connections.values():
            connection.inbox.get()
            self.check_health()

    def _open_connection(self, rank: int, channel: socket.socket) -> WorkerConnection:
        """Opens the connection to a worker that is still starting, and may therefore be silent for a long time.

        A child process counts as silent only while a signal has stopped it. Rank 0 cannot see the state of a worker
        that torchrun started, so such a worker gets a timeout of several minutes instead.
        """
        process = self._get_process(rank)
        return WorkerConnection(
            channel,
            on_lost=partial(self._handle_lost_worker, rank),
            make_heartbeat=self.activity.make_heartbeat,
            should_count_silence=lambda: process is None or is_stopped(process.pid),
            silence_timeout_s=SILENCE_TIMEOUT_S if process else REMOTE_STARTUP_TIMEOUT_S,
        )

    def _get_process(self, rank: int) -> subprocess.Popen[bytes] | None:
        """Returns a worker's process, or None if torchrun started it."""
        return self._launcher.processes.get(rank) if self._launcher else None

    def _get_worker_heartbeats(self) -> list[messages.Heartbeat]:
        """Returns the latest heartbeat of each worker, in rank order."""
        return [self._connections[rank].last_heartbeat for rank in sorted(self._connections)]

    def _handle_lost_worker(self, rank: int, cause: str) -> None:
        process = self._get_process(rank)
        if cause == PEER_DIED and process:
            wait_for_processes([process], _EXIT_STATUS_TIMEOUT_S)
            if process.returncode is not None:
                cause += f": {describe_exit(process.returncode)}"
        self._fail(f"rank {rank} {cause}")

    def _fail(self, reason: str) -> None:
        """Records the first failure, kills the workers and aborts the collectives. Any thread may call it."""
        with self._failure_lock:
            if self.failure:
                return
            self.failure = reason
        self._failed.set()

        if self._launcher:
            self._launcher.kill()
        # The loop runs over a copy, because workers may still be connecting.
        for connection in list(self._connections.values()):
            connection.close()
        self.mesh.abort()


def _spawn_workers(launcher: RankLauncher) -> Iterator[tuple[int, socket.socket]]:
    """Starts each worker as a child process, and yields its rank and rank 0's end of its socket."""
    for rank in range(1, launcher.rendezvous.world_size):
        channel, worker_channel = socket.socketpair()
        with worker_channel:
            worker_fd = worker_channel.fileno()
            entry_point = ["-c", _WORKER_BOOTSTRAP, str(worker_fd)]
            launcher.spawn(rank, entry_point, stdin=subprocess.DEVNULL, pass_fds=[worker_fd])
        yield rank, channel
