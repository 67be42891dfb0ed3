"""What this process is doing, and whether that work advances. `engine/watchdog.py` reads it from another thread.

Progress is a finished piece of work, such as an operation, a tile of tokens or a slice of table rows. Using the CPU is
not progress, since a stuck step may spin. A loop that can run for many seconds must therefore call `beat` as it goes,
and a loop that only waits must not.
"""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAGE_FAULTS_PER_PROGRESS = 16  # A stray page fault on another thread must not hide a hang.

_progress_count = 0
_assumed_progress_deadlines: list[float] = []
_rank_waits: list[None] = []
_startup_stage = "starting the engine"


def record_progress() -> None:
    """Records that a piece of work is done. Threads may race here, since readers only look for a change."""
    global _progress_count
    _progress_count += 1


def get_progress_count() -> int:
    """A number that keeps changing while work advances.

    Pages read from disk count too, so a step that waits for a mapped file or for swap is slow and not hung.
    """
    now = time.monotonic()
    if any(now < deadline for deadline in tuple(_assumed_progress_deadlines)):
        record_progress()
    return _progress_count + count_major_page_faults() // _PAGE_FAULTS_PER_PROGRESS


def count_major_page_faults() -> int:
    """The page faults of this process that have had to read a disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@contextmanager
def assume_progress(seconds: float) -> Iterator[None]:
    """Counts the first `seconds` of the block as progress. It is for one long call that cannot beat by itself."""
    deadline = time.monotonic() + seconds
    _assumed_progress_deadlines.append(deadline)
    try:
        yield
    finally:
        _assumed_progress_deadlines.remove(deadline)


@contextmanager
def waiting_for_ranks() -> Iterator[None]:
    """Marks a wait for other ranks. It is not progress, but it shows that a hang is not this rank's fault."""
    _rank_waits.append(None)
    try:
        yield
    finally:
        _rank_waits.pop()


def is_waiting_for_ranks() -> bool:
    return bool(_rank_waits)


def set_startup_stage(name: str) -> None:
    """Names the stage of start-up, such as "loading weights", for the 503s that a server gives meanwhile."""
    global _startup_stage
    _startup_stage = name


def get_startup_stage() -> str:
    return _startup_stage
