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
from rorqual.engine.children import EXIT_S, describe_exit, is_stopped, wait_for_processes
from rorqual.engine.executor.connection import DIED, REMOTE_START_SILENCE_S, SILENCE_S, Link
from rorqual.engine.watchdog import Activity, Ticker, Watchdog
from rorqual.errors import ConfigError, EngineError, OutOfMemoryError, RorqualError, describe
from rorqual.models.loader import Loader
from rorqual.parallel.mesh import WATCHED_PATIENCE, Mesh, connect, open_store
from rorqual.parallel.rendezvous import Venue
from rorqual.runner.resolved_config import find_device

logger = logging.getLogger(__name__)

_ARRIVAL_S = 300  # torchrun starts the ranks together, so this covers only their imports
_KILLED_EXIT_S = 60  # Freeing hundreds of GiB takes a while, but a rank that waits for a dead disk never ends.
# Ctrl-C reaches every process of the terminal, and only rank 0 may act on it.
_FOLLOWER = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from rorqual.engine.executor.worker import main; main()"
)


class Crew:
    """If one rank fails or hangs, all end.

    `watches_one_rank` is for a caller that can act on a hang from another thread, as the server's worker does.
    """

    def __init__(self, watches_one_rank: bool = False) -> None:
        self.mesh = Mesh()
        self.failure: str | None = None
        self.activity = Activity()  # of rank 0
        self._watches_one_rank = watches_one_rank
        self._failing = threading.Lock()
        self._failed = threading.Event()
        self._cleanup = ExitStack()
        self._threads = 0  # that each rank computes with
        self._watchdog: Ticker | None = None
        self._links: dict[int, Link] = {}  # by rank
        self._processes: list[subprocess.Popen[bytes]] = []

    def assemble(self, config: EngineConfig, folder: Path, loader: Loader) -> None:
        """Starts the other ranks, unless torchrun has."""
        venue, count = Venue.from_torchrun(config), config.ranks
        self._threads = torch.get_num_threads() if venue else max(torch.get_num_threads() // count, 1)
        venue = venue or Venue(0, count, 0, count, f"{self._cleanup.enter_context(TemporaryDirectory())}/store")
        device, store = find_device(config.device, loader.architecture, venue), open_store(venue)
        level = logging.getLogger("rorqual").getEffectiveLevel()
        start = frames.Start(asdict(config), os.fsencode(folder), level, self._threads)
        for rank, channel in self._spawn(count) if venue.store else _accept(store, venue):
            link = self._links[rank] = self._link(rank, channel)
            link.send(frames.frame(frames.Join(start, venue._replace(rank=rank, local_rank=rank))))
        for _ in range(frames.ROLL_CALLS):
            self._roll_call()
        self.mesh = connect(loader.place, venue, store, device, WATCHED_PATIENCE)
        self.check()

    @property
    def is_watched(self) -> bool:
        return self._watchdog is not None

    def watch(self) -> None:
        """Ends start-up. From now on, a silent rank or a step without progress is a failure."""
        for link in self._links.values():
            link.watch()
        if self._links or self._watches_one_rank:
            # With NCCL it is the devices that wait for each other, so every host looks alike.
            names_rank = bool(self._links) and not self.mesh.uses_nccl
            watchdog = Watchdog(self.activity, self._pulses, self._fail, names_rank)
            self._watchdog = Ticker("rorqual-watchdog", watchdog.check)

    def is_busy(self) -> bool:
        """Whether any rank is in a step."""
        return self.activity.busy or any(pulse.busy for pulse in self._pulses())

    def wait_for_failure(self) -> str:
        self._failed.wait()
        assert self.failure is not None
        return self.failure

    def send(self, order: frames.Run | frames.Conclude) -> None:
        self.check()
        frame = frames.frame(order) if self._links else b""
        for link in self._links.values():
            link.send(frame)

    def check(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Around all work with the ranks. A collective fails when one does, but only its link says why."""
        if not self._links:
            yield
            return
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)  # ranks must get the same bits, and a CPU's products round by this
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
            self._fail(f"rank 0 failed: {describe(error)}")
            raise EngineError(self.failure) from error
        finally:
            torch.set_num_threads(threads)
        self.check()

    def close(self) -> None:
        """Returns when the ranks' processes and this one's threads have ended."""
        if self._watchdog:
            self._watchdog.close()
        for link in self._links.values():
            if not self.failure:
                link.send(frames.frame(frames.Stop()))
            link.close()
        wait_for_processes(self._processes, EXIT_S)
        for process in self._processes:
            process.kill()
        wait_for_processes(self._processes, _KILLED_EXIT_S)
        for link in self._links.values():
            link.join()
        self.mesh.close()
        self._cleanup.close()

    def _spawn(self, count: int) -> Iterator[tuple[int, socket.socket]]:
        for rank in range(1, count):
            ours, theirs = socket.socketpair()
            with theirs:  # -P keeps the current folder, which may be a model's, off the import path
                command = [sys.executable, "-P", "-c", _FOLLOWER, str(theirs.fileno())]
                self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]))
            yield rank, ours

    def _roll_call(self) -> None:
        for link in self._links.values():
            link.send(frames.frame(frames.Joining()))
        for link in self._links.values():
            link.inbox.get()
            self.check()

    def _link(self, rank: int, channel: socket.socket) -> Link:
        """While ranks start, one of this process's own is given up once it is stopped, and any other after minutes."""
        lost, pulse = partial(self._lose, rank), self.activity.pulse
        if self._processes:
            return Link(channel, lost, pulse, partial(is_stopped, self._processes[rank - 1].pid), SILENCE_S)
        return Link(channel, lost, pulse, lambda: True, REMOTE_START_SILENCE_S)

    def _pulses(self) -> list[frames.Alive]:
        return [self._links[rank].last_pulse for rank in sorted(self._links)]

    def _lose(self, rank: int, cause: str) -> None:
        if cause == DIED and self._processes:
            process = self._processes[rank - 1]
            wait_for_processes([process], 0.25)
            if process.returncode is not None:
                cause += f": {describe_exit(process.returncode)}"
        self._fail(f"rank {rank} {cause}")

    def _fail(self, reason: str) -> None:
        with self._failing:
            if self.failure:
                return
            self.failure = reason
        self._failed.set()
        for process in self._processes:
            process.kill()
        for link in list(self._links.values()):  # Ranks may still be arriving.
            link.close()
        self.mesh.abort()


def _accept(store: Any, venue: Venue) -> Iterator[tuple[int, socket.socket]]:
    """It listens only until every rank has shown the secret that torchrun's store holds."""
    if store.add("engines", 1) > 1:
        raise ConfigError("under torchrun, the ranks serve one engine and end with it")
    secret, awaited = secrets.token_hex(16), set(range(1, venue.size))
    with socket.create_server(("127.0.0.1" if venue.on_one_machine else "", 0)) as listener:
        store.set("leader", f"{listener.getsockname()[1]} {secret}")
        listener.settimeout(_ARRIVAL_S)
        while awaited:
            try:
                channel, _ = listener.accept()
            except TimeoutError:
                raise EngineError(f"rank {min(awaited)} did not connect within {_ARRIVAL_S} s") from None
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
