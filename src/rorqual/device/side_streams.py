"""Runs independent parts of a small step side by side. One of its kernels alone leaves most of a GPU idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Generic, TypeVar

import torch

_MAX_TOKENS = 512
_NUM_STREAMS = 4  # as many as a layer has branches at once

T = TypeVar("T")

_idle_streams: ContextVar[list[torch.cuda.Stream] | None] = ContextVar("idle", default=None)


@cache
def _get_side_streams(device: int) -> tuple[torch.cuda.Stream, ...]:
    """Made once, since cuBLAS keeps scratch for each. They go first, or short kernels would queue behind a long one."""
    return tuple(torch.cuda.Stream(device, priority=-1) for _ in range(_NUM_STREAMS))


@contextmanager
def enable_side_streams() -> Iterator[None]:
    """For graphs. Outside one, switching streams costs the host more than the GPU gains."""
    token = _idle_streams.set(list(_get_side_streams(torch.cuda.current_device())))
    try:
        yield
    finally:
        _idle_streams.reset(token)


class SideStreamTask(Generic[T]):
    """Work that runs beside whatever is launched until `join`. It must not talk to other ranks, unless `in_line`."""

    def __init__(self, work: Callable[[], T], tokens: int, inline: bool = False) -> None:
        self._work: object = work  # keeps its inputs' memory from being used again
        self._idle_streams = _idle_streams.get()
        self._stream = self._idle_streams.pop() if self._idle_streams and tokens <= _MAX_TOKENS and not inline else None
        if self._stream is None:
            self._result, self._work = work(), None
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._result = work()

    def join(self) -> T:
        if self._stream is not None and self._idle_streams is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._idle_streams.append(self._stream)
            self._stream = None
        return self._result
