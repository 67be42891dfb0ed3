"""What this process is doing, and whether that work advances. `engine/watchdog.py` reads it from another thread.

Progress is a finished piece of work, such as an operation, a tile of tokens or a slice of table rows. Using the CPU is
not progress, since a stuck step may spin. A loop that can run for many seconds must therefore call `beat` as it goes,
and a loop that only waits must not.
"""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAGE_READS_PER_BEAT = 16  # A stray page fault on another thread must not hide a hang.

_beats = 0
_deadlines: list[float] = []
_waits: list[None] = []
_stage = "starting the engine"


def beat() -> None:
    """Records that a piece of work is done. Threads may race here, since readers only look for a change."""
    global _beats
    _beats += 1


def progress() -> int:
    """A number that keeps changing while work advances.

    Pages read from disk count too, so a step that waits for a mapped file or for swap is slow and not hung.
    """
    now = time.monotonic()
    if any(now < deadline for deadline in tuple(_deadlines)):
        beat()
    return _beats + page_reads() // _PAGE_READS_PER_BEAT


def page_reads() -> int:
    """The page faults of this process that have had to read a disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@contextmanager
def allowance(seconds: float) -> Iterator[None]:
    """Counts the first `seconds` of the block as progress. It is for one long call that cannot beat by itself."""
    deadline = time.monotonic() + seconds
    _deadlines.append(deadline)
    try:
        yield
    finally:
        _deadlines.remove(deadline)


@contextmanager
def waiting_for_ranks() -> Iterator[None]:
    """Marks a wait for other ranks. It is not progress, but it shows that a hang is not this rank's fault."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


def is_waiting_for_ranks() -> bool:
    return bool(_waits)


def enter_stage(name: str) -> None:
    """Names the stage of start-up, such as "loading weights", for the 503s that a server gives meanwhile."""
    global _stage
    _stage = name


def stage() -> str:
    return _stage
