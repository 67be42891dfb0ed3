"""Progress bars. They draw on standard error, and only when that is a terminal or a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(description: str, total: int, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    console = Console(stderr=True)
    visible = enabled and (console.is_terminal or console.is_jupyter)
    with Progress(console=console, disable=not visible, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def restore_cursor() -> None:
    """For a process that must exit at once, perhaps while a bar hides the cursor."""
    Console(stderr=True).show_cursor()
