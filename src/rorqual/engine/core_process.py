"""Starts and stops the worker process."""

import asyncio
import logging
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.engine.children import EXIT_S, describe_exit, is_stopped, wait_for_group, wait_for_processes
from rorqual.engine.watchdog import HANG_S, TICK_S, Stopwatch
from rorqual.errors import EngineError

# A service manager may signal every process at once, and the worker must still finish the requests in flight.
_WORKER = (
    "import runpy, signal; [signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)]; "
    "runpy.run_module('rorqual.engine.core_main', run_name='__main__')"
)


class WorkerProcess:
    """The model starts loading at once, so the caller can do its own start-up before `wait_until_ready`."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        level = logging.getLogger("rorqual").getEffectiveLevel()
        start = frames.frame(frames.Start(asdict(config), os.fsencode(folder), level))
        self.stage = "starting the engine"  # until it is ready: what it is doing, in words for a user
        self._silence = Stopwatch()
        self._hang: str | None = None  # why it was killed, if it hung
        self._scratch = TemporaryDirectory(ignore_cleanup_errors=True)  # the worker leaves without tidying up
        self.channel, theirs = socket.socketpair()
        with theirs:
            # -P keeps the current folder, which may be a model's, off the import path. A session of its own makes
            # the worker and its ranks one group, to be killed together.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"TMPDIR": self._scratch.name},
            )
        self.channel.sendall(start)

    def wait_until_ready(self) -> frames.Ready:
        """Keeps `stage` up to date meanwhile. Another thread may end the wait with `kill`."""
        try:
            while isinstance(report := self._receive_while_loading(), frames.Alive):
                self.stage = report.stage or self.stage
        except (EOFError, OSError, ValueError):  # A socket that another thread has closed gives a ValueError.
            raise EngineError(f"the engine died while loading: {self.cause_of_death()}") from None
        if isinstance(report, frames.Failed):
            raise EngineError(report.reason)
        assert isinstance(report, frames.Ready)
        return report

    def _receive_while_loading(self) -> frames.Report:
        """An import may hold the GIL for minutes, so here silence is a hang only while the process is stopped."""
        incoming, stopped = select.poll(), Stopwatch()
        incoming.register(self.channel, select.POLLIN)
        while not incoming.poll(TICK_S * 1000):
            if not is_stopped(self._process.pid):
                stopped.reset()
            elif stopped.tick() > HANG_S:
                self._end_hang(f"its process has been stopped for {HANG_S:g} s")
        return frames.REPORTS.decode(frames.receive(self.channel))

    def heard(self, report: frames.Report) -> None:
        self._silence.reset()

    async def watch(self) -> None:
        """Kills a worker that has fallen silent, and ends its socket. One whose step is stuck reports that itself."""
        unread = select.poll()
        unread.register(self.channel, select.POLLIN)
        self._silence.reset()
        while self._silence.tick() <= HANG_S:
            await asyncio.sleep(TICK_S)
            if unread.poll(0):  # A busy event loop may take long over one large report, and pulses wait behind it.
                self._silence.reset()
        self._end_hang(f"its process has hung: it has not answered for {HANG_S:g} s")

    def _end_hang(self, cause: str) -> None:
        self._hang = cause
        self.kill()

    def cause_of_death(self) -> str:
        """For a worker whose socket has closed."""
        if self._hang:
            return self._hang
        wait_for_processes([self._process], EXIT_S)
        status = self._process.returncode
        return "its process closed the connection" if status is None else describe_exit(status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._hang_up()
        self.channel.close()
        if not self._hang:
            wait_for_processes([self._process], EXIT_S)
        self.kill()
        wait_for_group(self._process.pid, EXIT_S)
        wait_for_processes([self._process], TICK_S)
        self._scratch.cleanup()

    def kill(self) -> None:
        """Its ranks too, even stopped ones."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._hang_up()

    def _hang_up(self) -> None:
        """Wakes the socket's readers. A killed process keeps its end open for as long as it waits for a dead disk."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
