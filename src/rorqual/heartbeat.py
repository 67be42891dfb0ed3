"""Records what this process is doing and whether that work advances, for the heartbeats that it sends.

`engine/watchdog.py` reads this state from another thread, in order to detect hangs.

Progress is a finished piece of work, such as an operation, a tile of tokens or a slice of table rows. Using the CPU is
not progress, because a stuck step may spin. A loop that can run for many seconds must therefore call `record_progress`
as it goes, and a loop that only waits must not.
"""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Several page faults make one unit of progress, so that a stray fault on another thread cannot hide a hang.
_PAGE_FAULTS_PER_PROGRESS = 16

_progress_count = 0
_startup_stage = "starting the engine"
# These lists have one item for each open `assume_progress` or `waiting_for_ranks` block. Unlike updating a counter,
# adding or removing an item is atomic.
_assumed_progress_deadlines: list[float] = []
_rank_waits: list[None] = []


def record_progress() -> None:
    """Records that a piece of work is done. Threads may race here, because readers only look for a change."""
    global _progress_count
    _progress_count += 1


def get_progress_count() -> int:
    """Returns a number that keeps changing while work advances.

    Page faults that read a disk count too, so a step that waits for a mapped file or for swap is slow and not hung.
    """
    now = time.monotonic()
    if any(now < deadline for deadline in tuple(_assumed_progress_deadlines)):
        record_progress()
    return _progress_count + count_major_page_faults() // _PAGE_FAULTS_PER_PROGRESS


def count_major_page_faults() -> int:
    """Returns the number of this process's page faults that had to read a disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@contextmanager
def assume_progress(seconds: float) -> Iterator[None]:
    """Counts the first `seconds` of the block as progress. Use it around one long call that cannot record its own."""
    deadline = time.monotonic() + seconds
    _assumed_progress_deadlines.append(deadline)
    try:
        yield
    finally:
        _assumed_progress_deadlines.remove(deadline)


@contextmanager
def waiting_for_ranks() -> Iterator[None]:
    """Marks a wait for other ranks. The wait is not progress, but it shows that this rank did not cause a hang."""
    _rank_waits.append(None)
    try:
        yield
    finally:
        _rank_waits.pop()


def is_waiting_for_ranks() -> bool:
    return bool(_rank_waits)


def set_startup_stage(name: str) -> None:
    """Names the current stage of start-up, such as "loading weights", for the server's 503 responses."""
    global _startup_stage
    _startup_stage = name


def get_startup_stage() -> str:
    return _startup_stage
