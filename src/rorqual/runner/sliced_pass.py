"""Runs an eager step's forward pass a few layers at a time, so that other steps can run in between.

While it is paused, the pass keeps only its own activations. The workspace and the expert cache's staging buffers are
free for the other steps.
"""

import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import BatchDescriptor
from rorqual.offload.experts.cache import ExpertCache
from rorqual.runner.inputs import ForwardInputs, SamplingInputs
from rorqual.runner.step import Step
from rorqual.scheduler.output import LayerSlice, SliceTiming


class Timestamp:
    """The time at which the device finishes the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_time_s = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """Waits until the device has reached this timestamp, and returns the time since an earlier one."""
        if self._event is None or earlier._event is None:
            return self._host_time_s - earlier._host_time_s
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class SliceTimestamps(NamedTuple):
    """The timestamps of one slice, which the device may not have reached yet."""

    layer_bounds: list[Timestamp]  # The slice's start, followed by the end of each of its layers.
    previous_layer_end: Timestamp | None  # It is None if no earlier slice had a layer.

    def read(self) -> SliceTiming:
        """Waits for the slice, and returns its timing."""
        layer_times_s = [end.seconds_since(start) for start, end in pairwise(self.layer_bounds)]
        if self.previous_layer_end is None:
            return SliceTiming(layer_times_s)
        return SliceTiming(layer_times_s, pause_s=self.layer_bounds[0].seconds_since(self.previous_layer_end))


class SlicedPass:
    """The forward pass of a sliced prefill. `engram_rows` gives its rows on the host, if the model has Engram."""

    def __init__(
        self,
        *,
        step: Step,
        forward_inputs: ForwardInputs[Tensor],
        sampling_inputs: SamplingInputs[Tensor],
        descriptor: BatchDescriptor,
        engram_rows: Future[Tensor] | None,
        expert_cache: ExpertCache | None,
    ) -> None:
        self.sampling_inputs = sampling_inputs
        self.hidden_states: Tensor | None = None  # The result of `Step.forward`, once the last layer has been launched.
        self._device = step.seq_states.device
        self._engram_rows = engram_rows
        self._expert_cache = expert_cache
        self._layers = _iter_layers(step, forward_inputs, descriptor, engram_rows)
        self._deferred_prefetches: list[Callable[[], None]] = []
        self._previous_layer_end: Timestamp | None = None

    @property
    def is_ready(self) -> bool:
        """Whether the host can launch the layers without waiting for their inputs."""
        return self._engram_rows is None or self._engram_rows.done()

    def run(self, layer_slice: LayerSlice) -> SliceTimestamps:
        """Launches the slice's layers, which must follow those of the previous call."""
        if layer_slice.start < layer_slice.end and self._engram_rows:
            self._engram_rows.result()  # The wait for the rows is not part of a layer's time.
        timestamps = SliceTimestamps([Timestamp(self._device)], self._previous_layer_end)

        cache = self._expert_cache
        earlier_prefetches = self._deferred_prefetches
        with ExitStack() as stack:
            if cache:
                self._deferred_prefetches = stack.enter_context(cache.defer_prefetches(layer_slice.end))
            for prefetch in earlier_prefetches:
                prefetch()
            for _ in range(layer_slice.start, layer_slice.end):
                self._run_next_layer()
                self._previous_layer_end = Timestamp(self._device)
                timestamps.layer_bounds.append(self._previous_layer_end)
        return timestamps

    def _run_next_layer(self) -> None:
        # V4.1's pass ends early if its decoder skips every token.
        if self.hidden_states is not None:
            return
        try:
            next(self._layers)
        except StopIteration as stop:
            self.hidden_states = stop.value


def _iter_layers(
    step: Step, inputs: ForwardInputs[Tensor], descriptor: BatchDescriptor, host_rows: Future[Tensor] | None
) -> Generator[None, None, Tensor]:
    """Does what `Step.iter_forward` does, and copies the Engram rows to the device just before the first layer."""
    engram_rows = host_rows.result().to(step.seq_states.device, non_blocking=True) if host_rows else None
    return (yield from step.iter_forward(inputs, descriptor, engram_rows))
