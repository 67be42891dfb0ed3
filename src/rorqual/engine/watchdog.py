"""Detects hangs, and tells a stuck step from a slow one.

There are two kinds of hang. A process that is stopped, or stuck while it holds the GIL, stops sending heartbeats, and
the other end of its socket notices the silence. A process whose threads still run keeps sending heartbeats, each with
its progress count, and rank 0's `Watchdog` notices that some rank is busy while no rank's count changes.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from rorqual import heartbeat
from rorqual.engine.messages import Heartbeat
from rorqual.engine.subprocesses import wait_for_thread

logger = logging.getLogger(__name__)

# The time without progress that counts as a hang. It leaves a server time to report the hang and exit within 30 s.
HANG_TIMEOUT_S = 20.0
# The interval between two heartbeats, and between two checks for a hang.
TICK_S = 0.5
# A longer gap between two ticks means that this process was suspended.
_MAX_TICK_S = 2.0


class Stopwatch:
    """Measures elapsed time, leaving out most of the time for which this process was suspended.

    `tick` must be called often, because the gap between two calls counts for at most `_MAX_TICK_S`.
    """

    def __init__(self) -> None:
        self._elapsed_s = 0.0
        self._last_tick_time = time.monotonic()

    def reset(self) -> None:
        self._elapsed_s = 0.0
        self._last_tick_time = time.monotonic()

    def tick(self) -> float:
        """Returns the seconds since the last reset."""
        now = time.monotonic()
        self._elapsed_s += min(now - self._last_tick_time, _MAX_TICK_S)
        self._last_tick_time = now
        return self._elapsed_s


class ActivityTracker:
    """A reentrant context manager that marks this rank as busy, which means that it must make progress."""

    def __init__(self) -> None:
        # A rank also counts as busy while work is queued for it. Its main loop sets this function to report that.
        self.has_backlog: Callable[[], bool] = lambda: False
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

    def make_heartbeat(self) -> Heartbeat:
        return Heartbeat(
            progress_count=heartbeat.get_progress_count(),
            is_busy=self.is_busy,
            is_waiting_for_ranks=heartbeat.is_waiting_for_ranks(),
        )

    def format_stack(self) -> str:
        """Returns the current call stack of the thread that was busy most recently."""
        frame = sys._current_frames().get(self._thread_id)
        if frame is None:
            return "a thread that has ended"
        return "".join(traceback.format_stack(frame)).rstrip()


class PeriodicThread:
    """A thread that calls `callback` every `TICK_S` until it is closed."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(callback,), name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        wait_for_thread(self._thread)

    def _run(self, callback: Callable[[], None]) -> None:
        while not self._closed.wait(TICK_S):
            callback()


class Watchdog:
    """Calls `on_hang` once, when some rank has been busy for `HANG_TIMEOUT_S` and no rank has made progress.

    A rank may therefore wait in a collective for as long as a slower rank keeps working.

    `activity` is rank 0's tracker, and `get_worker_heartbeats` returns the latest heartbeats of ranks 1 and up.
    Set `can_identify_rank` if the heartbeats show every wait for another rank. A busy rank that is not waiting must
    then be the cause, and the message passed to `on_hang` names that rank.
    """

    def __init__(
        self,
        activity: ActivityTracker,
        get_worker_heartbeats: Callable[[], list[Heartbeat]],
        on_hang: Callable[[str], None],
        can_identify_rank: bool,
    ) -> None:
        self._activity = activity
        self._get_worker_heartbeats = get_worker_heartbeats
        self._on_hang = on_hang
        self._can_identify_rank = can_identify_rank
        self._last_progress_counts: list[int] = []
        self._stall_timer = Stopwatch()
        self._has_reported = False

    def check(self) -> None:
        """Compares each rank's progress with that of the previous call. Call it every tick."""
        heartbeats = [self._activity.make_heartbeat(), *self._get_worker_heartbeats()]
        progress_counts = [message.progress_count for message in heartbeats]
        is_any_rank_busy = any(message.is_busy for message in heartbeats)
        stalled_s = self._stall_timer.tick()

        if progress_counts != self._last_progress_counts or not is_any_rank_busy:
            self._last_progress_counts = progress_counts
            self._stall_timer.reset()
        elif stalled_s >= HANG_TIMEOUT_S and not self._has_reported:
            self._has_reported = True
            self._report_hang(heartbeats)

    def _report_hang(self, heartbeats: list[Heartbeat]) -> None:
        stuck_ranks = [
            rank for rank, message in enumerate(heartbeats) if message.is_busy and not message.is_waiting_for_ranks
        ]
        reason = f"a step has hung: it made no progress for {HANG_TIMEOUT_S:g} s"
        if self._can_identify_rank and stuck_ranks:
            reason += f" on rank {stuck_ranks[0]}"

        # The hang is reported before anything is logged, because the stuck thread may hold the logger's lock.
        self._on_hang(reason)
        if 0 in stuck_ranks:
            logger.error("The step that hung is at:\n%s", self._activity.format_stack())


class DeviceProbe:
    """Records a GPU's progress while the host only waits for it.

    `read_device_state` returns a value that changes as the device works. It is called only after a whole tick in which
    some rank was busy and this rank made no progress, so it costs nothing in steps of ordinary length. It may block if
    the device has hung, so `check` must not run on the watchdog's thread.
    """

    def __init__(self, read_device_state: Callable[[], object], is_busy: Callable[[], bool]) -> None:
        self._read_device_state = read_device_state
        self._is_busy = is_busy
        self._last_progress_count: int | None = None
        self._last_device_state: object = None

    def check(self) -> None:
        """Records progress if the host is stalled but the device's state has changed. Call it every tick."""
        is_host_stalled = heartbeat.get_progress_count() == self._last_progress_count and self._is_busy()
        if is_host_stalled:
            # A CUDA error is ignored here, because the step runs into the same error and reports it.
            with suppress(RuntimeError):
                device_state = self._read_device_state()
                if self._last_device_state is not None and device_state != self._last_device_state:
                    heartbeat.record_progress()
                self._last_device_state = device_state
        else:
            self._last_device_state = None
        self._last_progress_count = heartbeat.get_progress_count()
