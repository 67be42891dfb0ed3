"""Tells a stuck step from a slow one.

A hang is found in one of two ways. A process that is stopped, or stuck while it holds the GIL, stops sending its pulse,
and whoever listens to it notices the silence. A process whose threads still run reports its `heartbeat.progress` in
each pulse, and rank 0's `Watchdog` notices that some rank is busy while none advances.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from rorqual import heartbeat
from rorqual.engine import messages as frames
from rorqual.engine.subprocesses import wait_for_thread

logger = logging.getLogger(__name__)

HANG_TIMEOUT_S = 20.0  # This leaves a server time to report the hang and exit within 30 s.
TICK_S = 0.5
_MAX_TICK_S = 2.0


class Stopwatch:
    """Measures time by frequent ticks. A long gap between two counts for little, as this process was suspended."""

    def __init__(self) -> None:
        self._elapsed_s = 0.0
        self._last_tick = time.monotonic()

    def reset(self) -> None:
        self._elapsed_s = 0.0
        self._last_tick = time.monotonic()

    def tick(self) -> float:
        """Returns the seconds since the last reset."""
        now = time.monotonic()
        self._elapsed_s += min(now - self._last_tick, _MAX_TICK_S)
        self._last_tick = now
        return self._elapsed_s


class ActivityTracker:
    """A context manager that marks a rank as busy, which means that it must make progress. Blocks may nest."""

    def __init__(self) -> None:
        self.has_backlog: Callable[[], bool] = lambda: False  # Work that waits for the rank makes it busy too.
        self._depth = 0
        self._thread_id = threading.get_ident()

    def __enter__(self) -> None:
        heartbeat.record_progress()
        self._thread_id = threading.get_ident()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1

    @property
    def is_busy(self) -> bool:
        return self._depth > 0 or self.has_backlog()

    def make_heartbeat(self) -> frames.Heartbeat:
        return frames.Heartbeat(
            progress_count=heartbeat.get_progress_count(),
            is_busy=self.is_busy,
            is_waiting_for_ranks=heartbeat.is_waiting_for_ranks(),
        )

    def format_stack(self) -> str:
        """Where the thread that was busy last is now."""
        frame = sys._current_frames().get(self._thread_id)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else "a thread that has ended"


class PeriodicThread:
    """A thread that calls `check` every tick until it is closed."""

    def __init__(self, name: str, check: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(check,), name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        wait_for_thread(self._thread)

    def _run(self, check: Callable[[], None]) -> None:
        while not self._closed.wait(TICK_S):
            check()


class Watchdog:
    """Calls `fail` once, when some rank has been busy for `HANG_S` and no rank has made progress.

    A rank that waits in a collective for a slower one is therefore fine. `others` gives the last pulses of ranks 1 and
    up. With `names_rank`, every wait for another rank is marked, so the one that is not waiting must be the cause.
    """

    def __init__(
        self,
        activity: ActivityTracker,
        others: Callable[[], list[frames.Heartbeat]],
        fail: Callable[[str], None],
        names_rank: bool,
    ) -> None:
        self._activity = activity
        self._get_worker_heartbeats = others
        self._on_hang = fail
        self._can_identify_rank = names_rank
        self._last_progress_counts: list[int] = []
        self._stall_timer = Stopwatch()
        self._has_failed = False

    def check(self) -> None:
        pulses = [self._activity.make_heartbeat(), *self._get_worker_heartbeats()]
        progress = [pulse.progress_count for pulse in pulses]
        seconds = self._stall_timer.tick()
        if progress != self._last_progress_counts or not any(pulse.is_busy for pulse in pulses):
            self._last_progress_counts = progress
            self._stall_timer.reset()
        elif seconds >= HANG_TIMEOUT_S and not self._has_failed:
            self._has_failed = True
            self._report_hang(pulses)

    def _report_hang(self, pulses: list[frames.Heartbeat]) -> None:
        stuck = [rank for rank, pulse in enumerate(pulses) if pulse.is_busy and not pulse.is_waiting_for_ranks]
        reason = f"a step has hung: it made no progress for {HANG_TIMEOUT_S:g} s"
        if self._can_identify_rank and stuck:
            reason += f" on rank {stuck[0]}"
        # The log comes second, since the stuck thread may hold its lock.
        self._on_hang(reason)
        if 0 in stuck:
            logger.error("The step that hung is at:\n%s", self._activity.format_stack())


class DeviceProbe:
    """Counts a GPU's own progress while the host only waits for it.

    `read` returns a value that changes as the device works. It is called only after a whole tick in which some rank was
    busy and this one made no progress, so steps of ordinary length never pay for it. It may block if the device has
    hung, so `check` must not share the watchdog's thread.
    """

    def __init__(self, read: Callable[[], object], busy: Callable[[], bool]) -> None:
        self._read_device_state = read
        self._is_busy = busy
        self._last_progress_count: int | None = None
        self._last_device_state: object = None

    def check(self) -> None:
        if heartbeat.get_progress_count() != self._last_progress_count or not self._is_busy():
            self._last_device_state = None
        else:
            with suppress(RuntimeError):  # The step meets the same CUDA error, and reports it.
                previous, self._last_device_state = self._last_device_state, self._read_device_state()
                if previous is not None and previous != self._last_device_state:
                    heartbeat.record_progress()
        self._last_progress_count = heartbeat.get_progress_count()
