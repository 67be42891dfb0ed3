"""A case is one shape of one operation. Its entrants get the same inputs, and are checked before they are timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

BYTES_PER_S, BF16_FLOPS, FP8_FLOPS = 3.0e12, 800e12, 1500e12  # an H100's measured ceilings


class Entrant(NamedTuple):
    calls: Sequence[Callable[[], Any]]  # alike but for their data
    error: Callable[[Any], float]  # of the first call's result
    limit: float


class Case(NamedTuple):
    operation: str
    shape: str
    floor_s: float
    stages: Sequence[dict[str, Entrant]]  # by peer. The peers' time is the sum of each stage's best
    ours: Entrant


def microseconds(calls: Sequence[Callable[[], Any]], replays: int = 15) -> float:
    """For one call: the median over replays of a graph of them all. Each replay starts with a cold L2."""
    graph, eraser = torch.cuda.CUDAGraph(), torch.ones(64 << 20)
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    time.sleep(0.1)  # or the last entrant's power draw would lower this one's clock
    stamps = []
    for _ in range(2 + replays):
        stamps.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        eraser.sum()
        stamps[-1][0].record()
        graph.replay()
        stamps[-1][1].record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in stamps[2:]) * 1e3 / len(calls)


def measure(entrant: Entrant) -> dict[str, Any]:
    error = entrant.error(entrant.calls[0]())
    return {"us": microseconds(entrant.calls), "error": error, "right": error <= entrant.limit}
