"""Runs independent parts of a small step side by side. One of its kernels alone leaves most of a GPU idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Generic, TypeVar

import torch

_MOST_TOKENS = 512
_STREAMS = 4  # as many as a layer has branches at once

T = TypeVar("T")

_idle: ContextVar[list[torch.cuda.Stream] | None] = ContextVar("idle", default=None)


@cache
def _streams(device: int) -> tuple[torch.cuda.Stream, ...]:
    """Made once, since cuBLAS keeps scratch for each. They go first, or short kernels would queue behind a long one."""
    return tuple(torch.cuda.Stream(device, priority=-1) for _ in range(_STREAMS))


@contextmanager
def branching() -> Iterator[None]:
    """For graphs. Outside one, switching streams costs the host more than the GPU gains."""
    token = _idle.set(list(_streams(torch.cuda.current_device())))
    try:
        yield
    finally:
        _idle.reset(token)


class Branch(Generic[T]):
    """Work that runs beside whatever is launched until `join`. It must not talk to other ranks, unless `in_line`."""

    def __init__(self, work: Callable[[], T], tokens: int, in_line: bool = False) -> None:
        self._work: object = work  # keeps its inputs' memory from being used again
        self._idle = _idle.get()
        self._stream = self._idle.pop() if self._idle and tokens <= _MOST_TOKENS and not in_line else None
        if self._stream is None:
            self._result, self._work = work(), None
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._result = work()

    def join(self) -> T:
        if self._stream is not None and self._idle is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._idle.append(self._stream)
            self._stream = None
        return self._result
