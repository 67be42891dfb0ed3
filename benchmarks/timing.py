"""The clocks that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_L2_FLUSH_VALUES = 64 << 20  # In float32 this is 256 MiB, several times any GPU's L2 cache.
_NUM_WARM_UP_REPLAYS = 2
_COOL_DOWN_S = 0.1


def time_call(call: Callable[[], T], clock: Callable[[], float] = time.perf_counter) -> tuple[T, float]:
    """Returns the call's result and its duration in seconds. Pass `time.thread_time` as the clock for CPU time."""
    start = clock()
    result = call()
    return result, clock() - start


def time_cuda_graph_us(calls: Sequence[Callable[[], Any]], num_replays: int = 15) -> float:
    """Returns the GPU time of one call in microseconds.

    The calls are captured in one CUDA graph. The result is its median replay, divided by the number of calls. Each
    replay starts with a cold L2 cache.
    """
    import torch  # The jobs that time only the host run without it.

    l2_flush_buffer = torch.ones(_L2_FLUSH_VALUES, device="cuda")
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    # Without a pause, the power drawn by the previous measurement would lower the GPU's clock for this one.
    time.sleep(_COOL_DOWN_S)
    events = []
    for _ in range(_NUM_WARM_UP_REPLAYS + num_replays):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        l2_flush_buffer.sum()
        start.record()
        graph.replay()
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()

    replay_ms = statistics.median(start.elapsed_time(end) for start, end in events[_NUM_WARM_UP_REPLAYS:])
    return replay_ms * 1e3 / len(calls)
