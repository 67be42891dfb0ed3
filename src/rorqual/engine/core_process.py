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
from rorqual.engine.subprocesses import (
    EXIT_TIMEOUT_S,
    describe_exit,
    is_stopped,
    wait_for_process_group,
    wait_for_processes,
)
from rorqual.engine.watchdog import HANG_TIMEOUT_S, TICK_S, Stopwatch
from rorqual.errors import EngineError

# A service manager may signal every process at once, and the worker must still finish the requests in flight.
_ENGINE_CORE_BOOTSTRAP = (
    "import runpy, signal; [signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)]; "
    "runpy.run_module('rorqual.engine.core_main', run_name='__main__')"
)


class EngineCoreProcess:
    """The model starts loading at once, so the caller can do its own start-up before `wait_until_ready`."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        level = logging.getLogger("rorqual").getEffectiveLevel()
        start = frames.encode_frame(frames.StartEngine(asdict(config), os.fsencode(folder), level))
        self.startup_stage = "starting the engine"  # until it is ready: what it is doing, in words for a user
        self._silence = Stopwatch()
        self._hang_reason: str | None = None  # why it was killed, if it hung
        self._temp_dir = TemporaryDirectory(ignore_cleanup_errors=True)  # the worker leaves without tidying up
        self.channel, theirs = socket.socketpair()
        with theirs:
            # -P keeps the current folder, which may be a model's, off the import path. A session of its own makes
            # the worker and its ranks one group, to be killed together.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENGINE_CORE_BOOTSTRAP, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"TMPDIR": self._temp_dir.name},
            )
        self.channel.sendall(start)

    def wait_until_ready(self) -> frames.EngineReady:
        """Keeps `stage` up to date meanwhile. Another thread may end the wait with `kill`."""
        try:
            while isinstance(report := self._receive_while_loading(), frames.Heartbeat):
                self.startup_stage = report.startup_stage or self.startup_stage
        except (EOFError, OSError, ValueError):  # A socket that another thread has closed gives a ValueError.
            raise EngineError(f"the engine died while loading: {self.describe_failure()}") from None
        if isinstance(report, frames.ProcessFailed):
            raise EngineError(report.reason)
        assert isinstance(report, frames.EngineReady)
        return report

    def _receive_while_loading(self) -> frames.EngineCoreReport:
        """An import may hold the GIL for minutes, so here silence is a hang only while the process is stopped."""
        incoming, stopped = select.poll(), Stopwatch()
        incoming.register(self.channel, select.POLLIN)
        while not incoming.poll(TICK_S * 1000):
            if not is_stopped(self._process.pid):
                stopped.reset()
            elif stopped.tick() > HANG_TIMEOUT_S:
                self._kill_after_hang(f"its process has been stopped for {HANG_TIMEOUT_S:g} s")
        return frames.REPORT_DECODER.decode(frames.receive_frame(self.channel))

    def record_report(self, report: frames.EngineCoreReport) -> None:
        self._silence.reset()

    async def watch_for_hang(self) -> None:
        """Kills a worker that has fallen silent, and ends its socket. One whose step is stuck reports that itself."""
        unread = select.poll()
        unread.register(self.channel, select.POLLIN)
        self._silence.reset()
        while self._silence.tick() <= HANG_TIMEOUT_S:
            await asyncio.sleep(TICK_S)
            if unread.poll(0):  # A busy event loop may take long over one large report, and pulses wait behind it.
                self._silence.reset()
        self._kill_after_hang(f"its process has hung: it has not answered for {HANG_TIMEOUT_S:g} s")

    def _kill_after_hang(self, cause: str) -> None:
        self._hang_reason = cause
        self.kill()

    def describe_failure(self) -> str:
        """For a worker whose socket has closed."""
        if self._hang_reason:
            return self._hang_reason
        wait_for_processes([self._process], EXIT_TIMEOUT_S)
        status = self._process.returncode
        return "its process closed the connection" if status is None else describe_exit(status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._shut_down_channel()
        self.channel.close()
        if not self._hang_reason:
            wait_for_processes([self._process], EXIT_TIMEOUT_S)
        self.kill()
        wait_for_process_group(self._process.pid, EXIT_TIMEOUT_S)
        wait_for_processes([self._process], TICK_S)
        self._temp_dir.cleanup()

    def kill(self) -> None:
        """Its ranks too, even stopped ones."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._shut_down_channel()

    def _shut_down_channel(self) -> None:
        """Wakes the socket's readers. A killed process keeps its end open for as long as it waits for a dead disk."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
