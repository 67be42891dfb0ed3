"""Defines a benchmark case, and compares rorqual with the peers on it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.timing import time_cuda_graph_us
from rorqual.bench.forward.peak_rates import PeakRates


class Work(NamedTuple):
    """The least that any implementation of a case must move and compute."""

    moved_bytes: float
    bf16_flops: float = 0
    fp8_flops: float = 0

    def compute_floor_us(self, rates: PeakRates) -> float:
        memory_s = self.moved_bytes / rates.bytes_per_s
        compute_s = self.bf16_flops / rates.flops_per_s + self.fp8_flops / rates.fp8_flops_per_s
        return max(memory_s, compute_s) * 1e6


class Implementation(NamedTuple):
    """One library's way to run a case."""

    calls: Sequence[Callable[[], Any]]  # These do the same work, each on its own data.
    compute_error: Callable[[Any], float]  # It takes the first call's result.
    max_error: float


class Case(NamedTuple):
    """One shape of one operation. Every implementation gets the same input values."""

    operation: str
    shape: str
    work: Work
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
    work: Work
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
        work=case.work,
        fastest_peers=fastest_peers,
        measurements=measurements,
    )


def _measure(implementation: Implementation) -> Measurement:
    error = implementation.compute_error(implementation.calls[0]())
    time_us = time_cuda_graph_us(implementation.calls)
    return Measurement(time_us, error, is_correct=error <= implementation.max_error)
