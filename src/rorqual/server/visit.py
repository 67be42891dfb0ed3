"""What is known of the HTTP request that a task works for, and the threads that its size earns it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

_LARGE_BYTES = 1 << 18

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class Visit:
    arrived: float  # in `time.monotonic` seconds
    body_bytes: int = 0
    key_index: int = 0  # of its API key, among the server's


VISIT: ContextVar[Visit] = ContextVar("visit")


def key_index() -> int:
    visit = VISIT.get(None)
    return visit.key_index if visit else 0


def is_large() -> bool:
    return (visit := VISIT.get(None)) is not None and visit.body_bytes > _LARGE_BYTES


class Lanes(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`.

    Large bodies queue for two threads of their own. So they never hold up a small one, and few are tokenised at once,
    which takes far more memory than their text. The other threads are many, as a small body may hold a costly grammar.
    """

    def __init__(self) -> None:
        super().__init__(256)
        self._large = ThreadPoolExecutor(2)

    def submit(
        self, work: Callable[_Arguments, _Result], /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> Future[_Result]:
        return (self._large.submit if is_large() else super().submit)(work, *arguments, **keywords)
