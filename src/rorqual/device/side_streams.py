"""Runs independent parts of a small step on separate CUDA streams, since each alone leaves most of the GPU idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Generic, TypeVar

import torch

_MAX_TOKENS = 512  # Larger steps run on one stream.
_NUM_STREAMS = 6  # A layer has at most five tasks in flight, and Engram has one that spans layers.

T = TypeVar("T")

# This is None outside `enable_side_streams`.
_idle_streams: ContextVar[list[torch.cuda.Stream] | None] = ContextVar("idle_streams", default=None)


@cache
def _get_side_streams(device_idx: int) -> tuple[torch.cuda.Stream, ...]:
    """Returns a device's side streams, which are created once because torch caches free memory for each stream.

    They have high priority, so that their short kernels do not queue behind a long one on the main stream.
    """
    return tuple(torch.cuda.Stream(device_idx, priority=-1) for _ in range(_NUM_STREAMS))


@contextmanager
def enable_side_streams() -> Iterator[None]:
    """Lets the `SideStreamTask`s inside the block use side streams.

    Use it only to capture CUDA graphs. In an eager step, switching streams costs the host more than the GPU gains.
    """
    streams = _get_side_streams(torch.cuda.current_device())
    reset_token = _idle_streams.set(list(streams))
    try:
        yield
    finally:
        _idle_streams.reset(reset_token)


class SideStreamTask(Generic[T]):
    """Launches `work` on a side stream, where it overlaps whatever the current stream runs until `join`.

    The work runs on the current stream instead if it is `inline`, if the step has many tokens, or if no side stream is
    idle. Work that communicates with other ranks must be `inline`.
    """

    def __init__(self, work: Callable[[], T], num_tokens: int, inline: bool = False) -> None:
        # Holding the closure keeps its inputs' memory from being reused while the side stream reads it.
        self._work: object = work
        self._idle_streams = _idle_streams.get()
        self._stream: torch.cuda.Stream | None = None

        if inline or num_tokens > _MAX_TOKENS or not self._idle_streams:
            self._result = work()
            self._work = None
            return

        self._stream = self._idle_streams.pop()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._result = work()

    def join(self) -> T:
        """Makes the current stream wait for the work, and returns its result. It may be called more than once."""
        if self._stream is not None and self._idle_streams is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._idle_streams.append(self._stream)
            self._stream = None
        return self._result
