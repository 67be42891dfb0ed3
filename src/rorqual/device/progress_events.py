"""Records CUDA events between a step's operations, so that the watchdog can see the device make progress.

The host queues about a thousand kernels ahead of the device, and then waits for all of them at once. In a very long
step, that wait could be mistaken for a hang. No event is recorded in a CUDA graph, so a replay pays nothing for them.
"""

from collections import deque
from itertools import count

import torch

_OPERATIONS_PER_EVENT = 32

_operation_counter = count(1)
_events: deque[torch.cuda.Event] = deque(maxlen=128)  # The events span more kernels than CUDA's queue holds.


def count_operation() -> None:
    """Counts an operation that is about to be queued on the current stream, and records an event at intervals.

    It never waits for the device.
    """
    if next(_operation_counter) % _OPERATIONS_PER_EVENT != 0:
        return
    if not torch.cuda.is_initialized():  # Operations on meta tensors need no GPU.
        return
    if not torch.cuda.is_current_stream_capturing():
        _events.append(torch.cuda.current_stream().record_event())


def count_pending_events() -> int:
    """Returns the number of recent events that the device has yet to reach. Any thread may call it."""
    return sum(not event.query() for event in _events.copy())
