"""Profiles a step's kernels, and saves the profile in vLLM's format. On a CPU, torch's operators count as kernels."""

import gzip
import hashlib
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import torch
from torch.profiler import ProfilerActivity

from rorqual.bench.results import MAX_TOP_KERNELS, save_results
from rorqual.bench.saving import ResultFile
from rorqual.errors import BenchError

_NUM_REPLAYS = 3
_MAX_SIGNATURE_LEN = 300
_MAX_STEM_BYTES = 100
# The host's clock and the GPU's differ a little, so each replay gets this much idle time on either side.
_IDLE_MARGIN_S = 0.005
# Libraries such as CUTLASS launch many kernels under these names, with the real kernel as a template argument.
_GENERIC_KERNEL_NAMES = ("device_kernel", "Kernel", "Kernel2")
_GPU_EVENT_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")


class _TraceEvent(msgspec.Struct):
    """An event in a Chrome trace."""

    name: str = ""
    category: str = msgspec.field(default="", name="cat")
    start_us: float = msgspec.field(default=0, name="ts")
    duration_us: float = msgspec.field(default=0, name="dur")

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


class _Trace(msgspec.Struct):
    events: list[_TraceEvent] = msgspec.field(name="traceEvents")


class StepProfiler:
    """Replays steps under torch's profiler. Without a folder, it only marks the replays for Nsight Systems."""

    def __init__(self, folder: Path | None, rank: int, on_gpu: bool) -> None:
        self.folder = folder
        self.rank = rank
        self.on_gpu = on_gpu
        self._used_stems: set[str] = set()

    def profile(self, case_name: str, prepare: Callable[[], None], run: Callable[[], None]) -> dict[str, Any] | None:
        """Saves a trace and a summary of `run`, and returns the result file's `profile` object if there is a folder.

        `prepare` is called before each replay, and its work is left out of the summary.
        """
        # torch writes the label into the trace's JSON without escaping it.
        label = "forward/" + re.sub(r"[^\w@=,*:.+-]", "_", case_name, flags=re.ASCII)
        if self.folder is None:
            if self.on_gpu:
                torch.cuda.profiler.start()
                self._replay(partial(torch.cuda.nvtx.range, label), prepare, run)
                torch.cuda.profiler.stop()
            return None

        # At its default log level, the profiler would print in the middle of the table of results.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self.on_gpu else [ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities) as profiler:
            self._replay(partial(torch.profiler.record_function, label), prepare, run)

        stem = f"{self._choose_file_stem(case_name)}.rank{self.rank}"
        trace_name = f"{stem}.trace.json.gz"
        summary_name = f"{stem}.kernels.json"
        trace = export_chrome_trace(profiler)
        ResultFile(self.folder / trace_name).write(gzip.compress(trace, compresslevel=1))

        events = msgspec.json.decode(trace, type=_Trace).events
        summary = {"trace": trace_name, "replays": _NUM_REPLAYS, **self._summarize(events, label)}
        save_results(self.folder / summary_name, summary)
        return {
            "summary": summary_name,
            "span_us": summary["span_us"],
            "busy_us": summary["busy_us"],
            "activities": summary["activities"],
            "top_kernels": summary["kernels"][:MAX_TOP_KERNELS],
        }

    def _replay(
        self, annotate: Callable[[], AbstractContextManager[Any]], prepare: Callable[[], None], run: Callable[[], None]
    ) -> None:
        """Runs each replay inside its own annotation, which no other GPU work overlaps."""
        for _ in range(_NUM_REPLAYS):
            prepare()
            self._wait_until_idle()
            with annotate():
                self._wait_until_idle()
                run()
                self._wait_until_idle()
            self._wait_until_idle()

    def _wait_until_idle(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
            time.sleep(_IDLE_MARGIN_S)

    def _summarize(self, events: list[_TraceEvent], label: str) -> dict[str, Any]:
        """Returns the keys of a `*.kernels.json` file. Its figures are per replay, with the slowest kernel first."""
        replays = self._group_by_replay(events, label)
        events_by_kernel = defaultdict(list)
        for event in chain.from_iterable(replays):
            name = shorten_kernel_name(event.name) if self.on_gpu else event.name
            events_by_kernel[name].append(event)

        total_us = sum(_sum_durations(replay) for replay in replays)
        kernels = []
        for name, launches in sorted(events_by_kernel.items(), key=lambda item: -_sum_durations(item[1])):
            kernel_us = _sum_durations(launches)
            kernels.append(
                {
                    "name": name,
                    "us": round(kernel_us / _NUM_REPLAYS, 2),
                    "calls": round(len(launches) / _NUM_REPLAYS),
                    "pct": round(100 * kernel_us / total_us, 2),
                    "example": launches[0].name[:_MAX_SIGNATURE_LEN],
                }
            )
        return {
            "span_us": round(median(_measure_span(replay) for replay in replays), 2),
            "busy_us": round(median(_sum_durations(replay) for replay in replays), 2),
            "pre_forward_us": 0.0,  # vLLM's format has this key, but no work here precedes the step function.
            "activities": len(replays[0]),
            "kernels": kernels,
        }

    def _group_by_replay(self, events: list[_TraceEvent], label: str) -> list[list[_TraceEvent]]:
        """Returns the kernels of each replay, and raises `BenchError` if the profiler has dropped any."""
        if self.on_gpu:
            kernels = [event for event in events if event.category in _GPU_EVENT_CATEGORIES]
        else:
            kernels = _find_top_level_operators(events)

        replays = []
        for annotation in events:
            if annotation.name == label and annotation.category == "user_annotation":
                replays.append(
                    [event for event in kernels if annotation.start_us <= event.start_us <= annotation.end_us]
                )

        # On a GPU, every replay launches the same kernels.
        counts = [len(replay) for replay in replays]
        has_unequal_counts = self.on_gpu and len(set(counts)) > 1
        if len(counts) != _NUM_REPLAYS or 0 in counts or has_unequal_counts:
            raise BenchError(f"the profiler lost events: it has {counts} for {_NUM_REPLAYS} replays")
        return replays

    def _choose_file_stem(self, case_name: str) -> str:
        """Returns a safe file name that no other case has, even on a file system that ignores letter case."""
        safe_name = re.sub(r"[^\w@=,+-]", "_", case_name)
        stem = safe_name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        if stem != case_name:
            stem += "-" + hashlib.sha256(case_name.encode()).hexdigest()[:6]

        unique_stem = stem
        suffix = 1
        while unique_stem.casefold() in self._used_stems:
            suffix += 1
            unique_stem = f"{stem}.{suffix}"
        self._used_stems.add(unique_stem.casefold())
        return unique_stem


def export_chrome_trace(profiler: torch.profiler.profile) -> bytes:
    """Returns a profile as a Chrome trace. torch can export only to a path, and would overwrite a file there."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(path))
        return path.read_bytes()


def shorten_kernel_name(signature: str) -> str:
    """Removes the return type, the template arguments and the parameters from a C++ kernel's signature."""
    if signature.startswith(("Memcpy", "Memset")):
        return signature.split(" (")[0]
    signature = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    name, *arguments = re.split(r"[<(,>]", signature)
    if arguments and name.split("::")[-1] in _GENERIC_KERNEL_NAMES:
        return f"{name}<{arguments[0]}>"
    return name


def _find_top_level_operators(events: list[_TraceEvent]) -> list[_TraceEvent]:
    """Returns the CPU operators that no other operator called, so that no time is counted twice."""
    operators = [event for event in events if event.category == "cpu_op"]
    operators.sort(key=lambda event: (event.start_us, -event.duration_us))
    top_level: list[_TraceEvent] = []
    for event in operators:
        if not top_level or event.start_us >= top_level[-1].end_us:
            top_level.append(event)
    return top_level


def _sum_durations(events: list[_TraceEvent]) -> float:
    return sum(event.duration_us for event in events)


def _measure_span(events: list[_TraceEvent]) -> float:
    """Returns the microseconds from the first start to the last end, including the gaps between events."""
    return max(event.end_us for event in events) - min(event.start_us for event in events)
