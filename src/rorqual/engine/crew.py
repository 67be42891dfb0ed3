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
from rorqual.engine import frames
from rorqual.engine.link import Link
from rorqual.errors import EngineError, RorqualError, one_line
from rorqual.models.loader import Loader
from rorqual.parallel.mesh import STEP_PATIENCE_S, Mesh, open_store
from rorqual.parallel.place import Venue
from rorqual.runner.startup import join_ranks
from rorqual.scheduler.plan import Plan

# Ctrl-C reaches every process of the terminal, and only rank 0 may act on it.
_FOLLOWER = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from rorqual.engine.follower import main; main()"
)


class Crew:
    """If one rank fails, all end."""

    def __init__(self) -> None:
        self.mesh = Mesh()
        self.failure: str | None = None
        self._failed, self._cleanup = threading.Event(), ExitStack()
        self._links: list[Link] = []
        self._processes: list[subprocess.Popen[bytes]] = []

    def assemble(self, config: EngineConfig, folder: Path, loader: Loader) -> None:
        """Starts the other ranks, unless torchrun has."""
        venue, count = Venue.from_torchrun(config), config.ranks
        if venue is None:
            venue = Venue(0, count, 0, count, f"{self._cleanup.enter_context(TemporaryDirectory())}/store")
            # Ranks must compute the same bits, and a CPU's products round by their number of threads.
            self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(torch.get_num_threads() // count, 1))
        store, level = open_store(venue), logging.getLogger("rorqual").getEffectiveLevel()
        start = frames.Start(asdict(config), os.fsencode(folder), level, torch.get_num_threads())
        for rank, channel in self._spawn(count) if venue.store else _accept(store, venue):
            self._links.append(link := Link(channel, partial(self._lose, rank)))
            link.send(frames.frame(frames.Join(start, venue._replace(rank=rank, local_rank=rank))))
        for link in self._links:  # a rank that fails before it joins would otherwise be waited for
            link.inbox.get()
            self.check()
        self.mesh = join_ranks(config, loader, venue, store)

    def watch(self) -> None:
        for link in self._links:
            link.watched = True

    def send(self, plan: Plan) -> None:
        self.check()
        frame = frames.frame(frames.Run(plan)) if self._links else b""
        for link in self._links:
            link.send(frame)

    def check(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """A collective fails when a rank does, but does not say why. Its link does, a moment later."""
        try:
            yield
        except Exception as error:
            if self._links and not isinstance(error, RorqualError):
                self._failed.wait(1)
                self._fail(f"a rank failed or hung: {one_line(error)}")
                raise EngineError(self.failure) from error
            raise
        self.check()

    def wait(self, done: torch.cuda.Event | None) -> None:
        """A GPU would wait for a hung rank for ever."""
        if done is None or not self._links or done.query():
            return
        timer = threading.Timer(STEP_PATIENCE_S, self._fail, [f"a step took over {STEP_PATIENCE_S} s: a rank has hung"])
        timer.start()
        try:
            done.synchronize()
        finally:
            timer.cancel()

    def close(self) -> None:
        for link in self._links:
            if not self.failure:
                link.send(frames.frame(frames.Stop()))
            link.close()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=2)
            process.kill()
            process.wait()
        self.mesh.abort()
        self.mesh = Mesh()
        self._cleanup.close()

    def _spawn(self, count: int) -> Iterator[tuple[int, socket.socket]]:
        for rank in range(1, count):
            ours, theirs = socket.socketpair()
            with theirs:  # -P keeps the current folder, which may be a model's, off the import path
                command = [sys.executable, "-P", "-c", _FOLLOWER, str(theirs.fileno())]
                self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]))
            yield rank, ours

    def _lose(self, rank: int, cause: str) -> None:
        self._fail(f"rank {rank} {cause}")

    def _fail(self, reason: str) -> None:
        if self.failure:
            return
        self.failure = reason
        self._failed.set()
        for process in self._processes:
            process.kill()
        for link in self._links:
            link.close()
        self.mesh.abort()


def _accept(store: Any, venue: Venue) -> Iterator[tuple[int, socket.socket]]:
    """It listens only until every rank has shown the secret that torchrun's store holds."""
    secret, awaited = secrets.token_hex(16), set(range(1, venue.size))
    with socket.create_server(("127.0.0.1" if venue.on_one_machine else "", 0)) as listener:
        store.set("leader", f"{listener.getsockname()[1]} {secret}")
        while awaited:
            channel, _ = listener.accept()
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
