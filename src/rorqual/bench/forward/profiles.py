"""Per-kernel profiles, in vLLM's format. On a CPU, torch's operations stand in for kernels."""

import gzip
import hashlib
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import torch
from torch.profiler import ProfilerActivity

from rorqual.bench.results import save_results
from rorqual.bench.saving import ResultFile
from rorqual.errors import BenchError

_REPLAYS = 3
_MARGIN_S = 0.005  # around a replay, since the host's clock and the GPU's differ a little
_GENERIC_LAUNCHERS = "device_kernel", "Kernel", "Kernel2"
_GPU_ACTIVITIES = "kernel", "gpu_memcpy", "gpu_memset"


class _Event(msgspec.Struct):
    """Of a Chrome trace, in microseconds."""

    name: str = ""
    cat: str = ""
    ts: float = 0
    dur: float = 0

    @property
    def end(self) -> float:
        return self.ts + self.dur


class _Trace(msgspec.Struct, rename={"events": "traceEvents"}):
    events: list[_Event]


class Profiler:
    """Without a folder it only marks the replays, for Nsight Systems."""

    def __init__(self, folder: Path | None, rank: int, on_gpu: bool) -> None:
        self.folder, self.rank, self.on_gpu = folder, rank, on_gpu
        self._stems: set[str] = set()

    def __call__(self, name: str, prepare: Callable[[], None], run: Callable[[], None]) -> dict[str, Any] | None:
        label = "forward/" + re.sub(r"[^\w@=,*:.+-]", "_", name, flags=re.ASCII)  # torch does not escape it
        if self.folder is None:
            if self.on_gpu:
                torch.cuda.profiler.start()
                self._replay(lambda: torch.cuda.nvtx.range(label), prepare, run)
                torch.cuda.profiler.stop()
            return None
        stem = self._stem(name)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces itself in the middle of the table
        with torch.profiler.profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self.on_gpu]) as trace:
            self._replay(lambda: torch.profiler.record_function(label), prepare, run)
        trace_name, summary_name = (f"{stem}.rank{self.rank}.{end}" for end in ("trace.json.gz", "kernels.json"))
        data = chrome_trace(trace)
        ResultFile(self.folder / trace_name).write(gzip.compress(data, 1))
        events = msgspec.json.decode(data, type=_Trace).events
        summary: dict[str, Any] = {"trace": trace_name, "replays": _REPLAYS} | self._summarise(events, label)
        save_results(self.folder / summary_name, summary)
        brief = {key: summary[key] for key in ("span_us", "busy_us", "activities")}
        return {"summary": summary_name, **brief, "top_kernels": summary["kernels"][:10]}

    def _replay(self, mark: Callable[[], Any], prepare: Callable[[], None], run: Callable[[], None]) -> None:
        for _ in range(_REPLAYS):
            prepare()
            self._settle()
            with mark():
                self._settle()
                run()
                self._settle()
            self._settle()

    def _settle(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
            time.sleep(_MARGIN_S)

    def _summarise(self, events: list[_Event], label: str) -> dict[str, Any]:
        windows = [event for event in events if event.name == label and event.cat == "user_annotation"]
        activities = [event for event in events if event.cat in _GPU_ACTIVITIES] if self.on_gpu else _outermost(events)
        replays = [[event for event in activities if window.ts <= event.ts <= window.end] for window in windows]
        if len(replays) != _REPLAYS or not all(replays) or (self.on_gpu and len(set(map(len, replays))) > 1):
            raise BenchError(f"the profiler lost events: it has {list(map(len, replays))} for {_REPLAYS} replays")
        by_name = defaultdict(list)
        for event in (event for replay in replays for event in replay):
            by_name[kernel_name(event.name) if self.on_gpu else event.name].append(event)
        total = sum(map(_busy, replays))
        kernels = [
            {"name": name, "us": round(_busy(own) / _REPLAYS, 2), "calls": round(len(own) / _REPLAYS)}
            | {"pct": round(100 * _busy(own) / total, 2), "example": own[0].name[:300]}
            for name, own in sorted(by_name.items(), key=lambda item: -_busy(item[1]))
        ]
        spans = (max(event.end for event in own) - min(event.ts for event in own) for own in replays)
        times = {"span_us": round(median(spans), 2), "busy_us": round(median(map(_busy, replays)), 2)}
        return times | {"pre_forward_us": 0.0, "activities": len(replays[0]), "kernels": kernels}

    def _stem(self, name: str) -> str:
        """A file name that no other case has, even where letter case is ignored."""
        stem = re.sub(r"[^\w@=,+-]", "_", name).encode()[:100].decode(errors="ignore")
        if stem != name:
            stem += "-" + hashlib.sha256(name.encode()).hexdigest()[:6]
        unique, repeats = stem, 1
        while unique.casefold() in self._stems:
            unique = f"{stem}.{(repeats := repeats + 1)}"
        self._stems.add(unique.casefold())
        return unique


def chrome_trace(profile: torch.profiler.profile) -> bytes:
    """torch exports only to a path, which it would overwrite."""
    with tempfile.TemporaryDirectory() as scratch:
        profile.export_chrome_trace(f"{scratch}/trace.json")
        return Path(scratch, "trace.json").read_bytes()


def _outermost(events: list[_Event]) -> list[_Event]:
    kept: list[_Event] = []
    for event in sorted((event for event in events if event.cat == "cpu_op"), key=lambda event: (event.ts, -event.dur)):
        if not kept or event.ts >= kept[-1].end:
            kept.append(event)
    return kept


def _busy(events: list[_Event]) -> float:
    return sum(event.dur for event in events)


def kernel_name(signature: str) -> str:
    """Without its return type, template arguments and parameters. A generic launcher keeps the first of those."""
    if signature.startswith(("Memcpy", "Memset")):
        return signature.split(" (")[0]
    name, *arguments = re.split(r"[<(,>]", signature.removeprefix("void ").replace("(anonymous namespace)::", ""))
    return f"{name}<{arguments[0]}>" if arguments and name.split("::")[-1] in _GENERIC_LAUNCHERS else name
