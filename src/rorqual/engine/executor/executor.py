"""Rank 0's hold on the other ranks. They decide nothing: each carries out the plans that it is sent."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.engine.executor.connection import PEER_DIED, REMOTE_STARTUP_TIMEOUT_S, SILENCE_TIMEOUT_S, WorkerConnection
from rorqual.engine.subprocesses import EXIT_TIMEOUT_S, describe_exit, is_stopped, wait_for_processes
from rorqual.engine.watchdog import ActivityTracker, PeriodicThread, Watchdog
from rorqual.errors import ConfigError, EngineError, OutOfMemoryError, RorqualError, describe_error
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import TIMEOUT_WITH_WATCHDOG, Mesh, init_mesh, open_store
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.resolved_config import find_device

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 300  # torchrun starts the ranks together, so this covers only their imports
_KILLED_EXIT_TIMEOUT_S = 60  # Freeing hundreds of GiB takes a while, but a rank that waits for a dead disk never ends.
# Ctrl-C reaches every process of the terminal, and only rank 0 may act on it.
_WORKER_BOOTSTRAP = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from rorqual.engine.executor.worker import main; main()"
)


class Executor:
    """If one rank fails or hangs, all end.

    `watches_one_rank` is for a caller that can act on a hang from another thread, as the server's worker does.
    """

    def __init__(self, watch_single_rank: bool = False) -> None:
        self.mesh = Mesh()
        self.failure: str | None = None
        self.activity = ActivityTracker()  # of rank 0
        self._watch_single_rank = watch_single_rank
        self._failure_lock = threading.Lock()
        self._failed = threading.Event()
        self._cleanup = ExitStack()
        self._num_threads = 0  # that each rank computes with
        self._watchdog: PeriodicThread | None = None
        self._connections: dict[int, WorkerConnection] = {}  # by rank
        self._processes: list[subprocess.Popen[bytes]] = []

    def start_workers(self, config: EngineConfig, folder: Path, loader: ModelLoader) -> None:
        """Starts the other ranks, unless torchrun has."""
        venue, count = Rendezvous.from_torchrun(config), config.world_size
        self._num_threads = torch.get_num_threads() if venue else max(torch.get_num_threads() // count, 1)
        venue = venue or Rendezvous(0, count, 0, count, f"{self._cleanup.enter_context(TemporaryDirectory())}/store")
        device, store = find_device(config.device, loader.architecture, venue), open_store(venue)
        level = logging.getLogger("rorqual").getEffectiveLevel()
        start = frames.StartEngine(asdict(config), os.fsencode(folder), level, self._num_threads)
        for rank, channel in self._spawn_workers(count) if venue.store_path else _accept_torchrun_workers(store, venue):
            link = self._connections[rank] = self._open_connection(rank, channel)
            link.send(frames.encode_frame(frames.InitWorker(start, venue._replace(rank=rank, local_rank=rank))))
        for _ in range(frames.NUM_ROLL_CALLS):
            self._roll_call()
        self.mesh = init_mesh(loader.parallel_rank, venue, store, device, TIMEOUT_WITH_WATCHDOG)
        self.check_health()

    @property
    def has_watchdog(self) -> bool:
        return self._watchdog is not None

    def start_watchdog(self) -> None:
        """Ends start-up. From now on, a silent rank or a step without progress is a failure."""
        for link in self._connections.values():
            link.finish_startup()
        if self._connections or self._watch_single_rank:
            # With NCCL it is the devices that wait for each other, so every host looks alike.
            names_rank = bool(self._connections) and not self.mesh.uses_nccl
            watchdog = Watchdog(self.activity, self._get_worker_heartbeats, self._fail, names_rank)
            self._watchdog = PeriodicThread("rorqual-watchdog", watchdog.check)

    def is_busy(self) -> bool:
        """Whether any rank is in a step."""
        return self.activity.is_busy or any(pulse.is_busy for pulse in self._get_worker_heartbeats())

    def wait_for_failure(self) -> str:
        self._failed.wait()
        assert self.failure is not None
        return self.failure

    def broadcast(self, order: frames.ExecuteModel | frames.SampleTokens) -> None:
        self.check_health()
        frame = frames.encode_frame(order) if self._connections else b""
        for link in self._connections.values():
            link.send(frame)

    def check_health(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @contextmanager
    def supervise(self) -> Iterator[None]:
        """Around all work with the ranks. A collective fails when one does, but only its link says why."""
        if not self._connections:
            yield
            return
        threads = torch.get_num_threads()
        torch.set_num_threads(self._num_threads)  # ranks must get the same bits, and a CPU's products round by this
        try:
            with self.activity:
                yield
        except OutOfMemoryError as error:
            self._fail(f"rank 0 failed: {error}")
            raise
        except RorqualError:
            raise
        except Exception as error:
            if not self._failed.wait(1):
                logger.exception("Rank 0 failed")
            self._fail(f"rank 0 failed: {describe_error(error)}")
            raise EngineError(self.failure) from error
        finally:
            torch.set_num_threads(threads)
        self.check_health()

    def close(self) -> None:
        """Returns when the ranks' processes and this one's threads have ended."""
        if self._watchdog:
            self._watchdog.close()
        for link in self._connections.values():
            if not self.failure:
                link.send(frames.encode_frame(frames.StopWorker()))
            link.close()
        wait_for_processes(self._processes, EXIT_TIMEOUT_S)
        for process in self._processes:
            process.kill()
        wait_for_processes(self._processes, _KILLED_EXIT_TIMEOUT_S)
        for link in self._connections.values():
            link.join()
        self.mesh.close()
        self._cleanup.close()

    def _spawn_workers(self, count: int) -> Iterator[tuple[int, socket.socket]]:
        for rank in range(1, count):
            ours, theirs = socket.socketpair()
            with theirs:  # -P keeps the current folder, which may be a model's, off the import path
                command = [sys.executable, "-P", "-c", _WORKER_BOOTSTRAP, str(theirs.fileno())]
                self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]))
            yield rank, ours

    def _roll_call(self) -> None:
        for link in self._connections.values():
            link.send(frames.encode_frame(frames.RollCall()))
        for link in self._connections.values():
            link.inbox.get()
            self.check_health()

    def _open_connection(self, rank: int, channel: socket.socket) -> WorkerConnection:
        """While ranks start, one of this process's own is given up once it is stopped, and any other after minutes."""
        lost, pulse = partial(self._handle_lost_worker, rank), self.activity.make_heartbeat
        if self._processes:
            return WorkerConnection(
                channel, lost, pulse, partial(is_stopped, self._processes[rank - 1].pid), SILENCE_TIMEOUT_S
            )
        return WorkerConnection(channel, lost, pulse, lambda: True, REMOTE_STARTUP_TIMEOUT_S)

    def _get_worker_heartbeats(self) -> list[frames.Heartbeat]:
        return [self._connections[rank].last_heartbeat for rank in sorted(self._connections)]

    def _handle_lost_worker(self, rank: int, cause: str) -> None:
        if cause == PEER_DIED and self._processes:
            process = self._processes[rank - 1]
            wait_for_processes([process], 0.25)
            if process.returncode is not None:
                cause += f": {describe_exit(process.returncode)}"
        self._fail(f"rank {rank} {cause}")

    def _fail(self, reason: str) -> None:
        with self._failure_lock:
            if self.failure:
                return
            self.failure = reason
        self._failed.set()
        for process in self._processes:
            process.kill()
        for link in list(self._connections.values()):  # Ranks may still be arriving.
            link.close()
        self.mesh.abort()


def _accept_torchrun_workers(store: Any, venue: Rendezvous) -> Iterator[tuple[int, socket.socket]]:
    """It listens only until every rank has shown the secret that torchrun's store holds."""
    if store.add("engines", 1) > 1:
        raise ConfigError("under torchrun, the ranks serve one engine and end with it")
    secret, awaited = secrets.token_hex(16), set(range(1, venue.world_size))
    with socket.create_server(("127.0.0.1" if venue.is_single_node else "", 0)) as listener:
        store.set("leader", f"{listener.getsockname()[1]} {secret}")
        listener.settimeout(_CONNECT_TIMEOUT_S)
        while awaited:
            try:
                channel, _ = listener.accept()
            except TimeoutError:
                raise EngineError(f"rank {min(awaited)} did not connect within {_CONNECT_TIMEOUT_S} s") from None
            channel.settimeout(5)
            with suppress(OSError, ValueError):
                shown, rank = channel.recv(len(secret) + 9, socket.MSG_WAITALL).split()
                if secrets.compare_digest(shown, secret.encode()) and int(rank) in awaited:
                    channel.settimeout(None)
                    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    awaited.remove(int(rank))
                    yield int(rank), channel
                    continue
            channel.close()
