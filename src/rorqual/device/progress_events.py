"""CUDA events between a step's operations, which show how far the device has come.

The host queues about a thousand kernels ahead of the device, and then waits for all of them at once. In a very long
step that wait could pass for a hang. Graphs hold no such events, so a replayed step pays nothing for them.
"""

from collections import deque
from itertools import count

import torch

_OPERATIONS_PER_EVENT = 32

_operation_counter = count(1)
_events: deque[torch.cuda.Event] = deque(maxlen=128)  # These span more kernels than the launch queue holds.


def count_operation() -> None:
    """Call it before queueing an operation on the current stream. It never waits for the device."""
    if next(_operation_counter) % _OPERATIONS_PER_EVENT or not torch.cuda.is_initialized():  # Meta tensors need no GPU.
        return
    if not torch.cuda.is_current_stream_capturing():
        _events.append(torch.cuda.current_stream().record_event())


def count_pending_events() -> int:
    """The number of recent events that the device has yet to reach. Any thread may ask."""
    return sum(not event.query() for event in _events.copy())
