"""Starts and stops the worker process."""

import asyncio
import logging
import os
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
from rorqual.engine import frames
from rorqual.engine.link import SILENCE_S
from rorqual.errors import EngineError

# A service manager may signal every process at once, and the worker must still finish the requests in flight.
_WORKER = (
    "import runpy, signal; [signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)]; "
    "runpy.run_module('rorqual.engine.worker', run_name='__main__')"
)


class WorkerProcess:
    """The model starts loading at once, so the caller can do its own start-up before `wait_until_ready`."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        level = logging.getLogger("rorqual").getEffectiveLevel()
        start = frames.frame(frames.Start(asdict(config), os.fsencode(folder), level))
        self.stage = "loading the model"  # until it is ready: what it is doing, in words for a user
        self._has_ranks = config.ranks > 1
        self._silent_ticks = 0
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
        try:
            report = frames.REPORTS.decode(frames.receive(self.channel))
        except (EOFError, OSError):
            raise EngineError(f"the engine died while loading: {self.cause_of_death()}") from None
        if isinstance(report, frames.Failed):
            raise EngineError(report.reason)
        assert isinstance(report, frames.Ready)
        return report

    def heard(self, report: frames.Report) -> None:
        self._silent_ticks = 0

    async def watch(self) -> None:
        """Kills a worker that has hung, which closes its socket."""
        if not self._has_ranks:
            return
        while self._silent_ticks <= SILENCE_S:
            await asyncio.sleep(1)
            self._silent_ticks += 1
        self.kill()

    def cause_of_death(self) -> str:
        """For a worker whose socket has closed."""
        if self._silent_ticks > SILENCE_S:
            return "rank 0 has hung"
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        match self._process.returncode:
            case None:
                return "its process closed the connection"
            case status if status >= 0:
                return f"its process exited with status {status}"
            case status if status == -signal.SIGKILL:
                return "its process was killed, perhaps because the machine ran out of memory"
            case status:
                return f"its process got signal {-status} ({signal.strsignal(-status)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        self.kill()
        self._process.wait()
        self._scratch.cleanup()

    def kill(self) -> None:
        """Its ranks too, even stopped ones."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
