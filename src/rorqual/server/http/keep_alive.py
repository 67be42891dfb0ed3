"""Tells a stream when it has been silent for so long that it must send a keep-alive."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

# Clients and proxies give up on a silent stream, and the prefill of a long prompt can take minutes.
KEEP_ALIVE_INTERVAL_S = 15.0


class KeepAliveTimer:
    """Sets `is_due` and calls `on_due` whenever a whole interval passes without a call of `restart`.

    A stream restarts the timer after every write, so `restart` only notes the time. The event loop's own timer is
    moved when it expires.
    """

    def __init__(self, on_due: Callable[[], None]) -> None:
        self._on_due = on_due
        self.restart()

    def __enter__(self) -> Self:
        self._schedule(KEEP_ALIVE_INTERVAL_S)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._handle.cancel()

    def restart(self) -> None:
        self.is_due = False
        self._start_time = time.monotonic()

    def _schedule(self, delay_s: float) -> None:
        self._handle = asyncio.get_running_loop().call_later(delay_s, self._check)

    def _check(self) -> None:
        remaining_s = self._start_time + KEEP_ALIVE_INTERVAL_S - time.monotonic()
        if remaining_s > 0:
            self._schedule(remaining_s)
            return
        self.is_due = True
        self._on_due()
        self._schedule(KEEP_ALIVE_INTERVAL_S)
