"""Pairs each operation's torch twin with its Triton launcher."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from rorqual.device import progress_events as milestones
from rorqual.heartbeat import record_progress

P = ParamSpec("P")
R = TypeVar("R")


def operation(twin: Callable[P, R]) -> Callable[P, R]:
    """The decorated function is the CPU path, and the oracle of its namesake in `ops.kernels`.

    Its first argument is a tensor, whose device alone decides which of the two runs.
    """

    @wraps(twin)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        record_progress()
        if not first.is_cpu:
            milestones.count_operation()
        return select_implementation(twin, first)(*args, **kwargs)

    return call


def select_implementation(twin: Callable[P, R], first: Any) -> Callable[P, R]:
    return twin if first.is_cpu else find_launcher(twin)


@cache
def find_launcher(twin: Callable[..., Any]) -> Any:
    """Imported on first use, so that the CPU path needs no Triton."""
    return getattr(import_module(twin.__module__.replace(".reference", ".kernels")), twin.__name__)
