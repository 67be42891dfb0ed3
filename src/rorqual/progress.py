"""Progress bars. They draw on standard error when that is a terminal or a notebook; elsewhere long work is logged."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress

logger = logging.getLogger(__name__)

_LOGGED_EVERY_S = 15
_REFRESH_S = 0.1


@contextmanager
def progress_bar(description: str, total: int, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    console = Console(stderr=True)
    visible = enabled and (console.is_terminal or console.is_jupyter)
    bar = Progress(console=console, auto_refresh=False, disable=not visible, transient=True, redirect_stdout=False)
    with bar, _refreshing(bar) if visible else nullcontext():
        task = bar.add_task(description, total=total)
        logged = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal logged
            bar.advance(task, amount)
            if enabled and not visible and time.monotonic() - logged >= _LOGGED_EVERY_S:
                logger.info("%s: %.0f%%", description, bar.tasks[0].percentage)
                logged = time.monotonic()

        yield advance


@contextmanager
def _refreshing(bar: Progress) -> Iterator[None]:
    """Redraws the bar from a thread that has ended when the block has. rich would not wait for its own."""
    stop = threading.Event()

    def refresh() -> None:
        while not stop.wait(_REFRESH_S):
            bar.refresh()

    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def restore_cursor() -> None:
    """For a process that must exit at once, perhaps while a bar hides the cursor."""
    Console(stderr=True).show_cursor()
