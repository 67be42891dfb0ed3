"""Defines a benchmark case, and compares rorqual with the peers on it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.timing import time_cuda_graph_us

# The floors assume these rates, which were measured on an H100.
BYTES_PER_S = 3.0e12
BF16_FLOPS = 800e12
FP8_FLOPS = 1500e12


class Implementation(NamedTuple):
    """One library's way to run a case."""

    calls: Sequence[Callable[[], Any]]  # These do the same work, each on its own data.
    compute_error: Callable[[Any], float]  # It takes the first call's result.
    max_error: float


class Case(NamedTuple):
    """One shape of one operation. Every implementation gets the same input values."""

    operation: str
    shape: str
    floor_s: float
    # The peers may need several kernels in a row. Each stage maps a peer's name to its kernel for that stage.
    peer_stages: Sequence[dict[str, Implementation]]
    ours: Implementation


class Measurement(NamedTuple):
    time_us: float
    error: float
    is_correct: bool


class Comparison(NamedTuple):
    """The result of one case."""

    operation: str
    shape: str
    floor_us: float
    fastest_peers: list[str]  # There is one name for each stage.
    measurements: dict[str, Measurement]  # The keys are the peers' names and "rorqual".

    @property
    def peers_us(self) -> float:
        return sum(self.measurements[name].time_us for name in self.fastest_peers)

    @property
    def ratio(self) -> float:
        """rorqual's time divided by the peers' time."""
        return self.measurements["rorqual"].time_us / self.peers_us


def compare(case: Case) -> Comparison:
    measurements = {}
    fastest_peers = []
    for stage in case.peer_stages:
        for name, implementation in stage.items():
            measurements[name] = _measure(implementation)
        fastest_peers.append(min(stage, key=lambda name: measurements[name].time_us))
    measurements["rorqual"] = _measure(case.ours)
    return Comparison(
        operation=case.operation,
        shape=case.shape,
        floor_us=case.floor_s * 1e6,
        fastest_peers=fastest_peers,
        measurements=measurements,
    )


def _measure(implementation: Implementation) -> Measurement:
    error = implementation.compute_error(implementation.calls[0]())
    time_us = time_cuda_graph_us(implementation.calls)
    return Measurement(time_us, error, is_correct=error <= implementation.max_error)
