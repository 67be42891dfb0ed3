"""Shows the progress of long work, as a bar on standard error in a terminal or a notebook, and otherwise in the log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 15
_REFRESH_INTERVAL_S = 0.1


@contextmanager
def progress_bar(description: str, total: int, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the progress by a given amount, out of `total`."""
    console = Console(stderr=True)
    is_visible = enabled and (console.is_terminal or console.is_jupyter)
    bar = Progress(console=console, auto_refresh=False, disable=not is_visible, transient=True, redirect_stdout=False)
    refresher = _refresh_in_background(bar) if is_visible else nullcontext()

    with bar, refresher:
        task = bar.add_task(description, total=total)
        last_log_time = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal last_log_time
            bar.advance(task, amount)
            if enabled and not is_visible and time.monotonic() - last_log_time >= _LOG_INTERVAL_S:
                logger.info("%s: %.0f%%", description, bar.tasks[0].percentage)
                last_log_time = time.monotonic()

        yield advance


@contextmanager
def _refresh_in_background(bar: Progress) -> Iterator[None]:
    """Redraws the bar from a thread that is joined when the block ends. rich does not join its own refresh thread."""
    stop = threading.Event()

    def refresh() -> None:
        while not stop.wait(_REFRESH_INTERVAL_S):
            bar.refresh()

    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def restore_cursor() -> None:
    """Shows the terminal's cursor, which a bar may have hidden. Call it before exiting without unwinding the stack."""
    Console(stderr=True).show_cursor()
