"""Turns a result file of any kind into cases: figures, the facts of their run, and kernels."""

import math
import os
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from typing import Any

from msgspec import ValidationError, convert

from rorqual.bench.compare import formats
from rorqual.bench.compare.noise import estimate_noise
from rorqual.bench.compare.records import DamagedLines, read_records
from rorqual.bench.quoting import quote
from rorqual.bench.results import FORMAT_VERSION
from rorqual.bench.saving import find_earlier_versions
from rorqual.errors import BenchError
from rorqual.escaping import escape
from rorqual.files import read_json

_TOP_KERNELS = 10  # a forward result lists no more
_FACTS = (
    *("gpu", "sampling_params", "backend", "num_prompts", "request_rate", "burstiness", "max_concurrency"),
    *("total_input_tokens", "total_output_tokens", "num_requests", "total_num_tokens"),
    "total_cached_tokens",  # A second run with the same seed is faster only because it hits the prefix cache.
)
# These say where results go, or repeat another fact.
_UNCOMPARED_OPTIONS = {
    *("output_json", "profile_dir", "plot", "result_dir", "result_filename", "save_result", "append_result"),
    *("label", "log_level", "case", "shapes", "sweep", "model", "served", *_FACTS),
}


@dataclass(frozen=True)
class Metric:
    value: float
    unit: str  # a time, or a rate ending in "/s"
    noise: float | None = None
    is_judged: bool = True  # the limit on a single case applies


@dataclass(frozen=True)
class KernelTimes:
    rows: list[formats.Kernel]
    is_complete: bool  # a kernel that is absent did not run


@dataclass
class CaseResult:
    name: str
    metrics: dict[str, Metric]  # the first is the case's speed
    run_info: dict[str, Any] = field(default_factory=dict)
    kernels: dict[int, KernelTimes] = field(default_factory=dict)  # by rank
    failed_fraction: float = 0
    warning: str | None = None
    unfinished_cases: list[str] = field(default_factory=list)  # the cases of its run that failed or were never reached


@dataclass(frozen=True)
class SkippedRecord:
    """A part of a file that gave no case."""

    description: str  # names the file, the place and the cause; fit to print
    failed_case: str | None = None  # the name of a whole record whose figures are invalid


def read_results(path: Path, skipped: list[SkippedRecord] | None = None) -> tuple[str, list[CaseResult]]:
    """The file's kind, and its cases. What cannot be read is added to `skipped`, or without that list is an error."""
    try:
        results, problems = _read_all(path)
        if problems and (skipped is None or not results):
            raise BenchError(problems[0].description)
        if len(kinds := sorted({kind for kind, _ in results})) != 1:
            raise BenchError(f"{path} mixes {' and '.join(kinds)} results" if kinds else f"{path} holds no results")
    except BenchError as error:
        raise BenchError(escape(str(error), 500)) from None
    if skipped is not None:
        skipped += problems
    return kinds[0], [case for _, case in results]


def _read_all(path: Path) -> tuple[list[tuple[str, CaseResult]], list[SkippedRecord]]:
    results: list[tuple[str, CaseResult]] = []
    problems: list[SkippedRecord] = []
    for number, record in enumerate(read_records(path), 1):
        if isinstance(record, DamagedLines):
            first, last, reason = record
            place = f"line {first}" if first == last else f"lines {first} to {last}"
            problems.append(SkippedRecord(escape(f"{path}: {place}: {reason}", 500)))
            continue
        keys = record.value if isinstance(record.value, dict) else {}
        if isinstance(version := keys.get("format_version"), int) and version > FORMAT_VERSION:
            raise BenchError(f"{path}: format_version {quote(version)} is above {FORMAT_VERSION}: upgrade rorqual")
        try:
            results.append(_read(record.value, path))
        except (ValidationError, BenchError) as error:
            name = keys.get("case")
            place = f"case {quote(name)}" if isinstance(name, str) else f"result {number}"
            place = place if record.line is None else f"line {record.line}"
            if keys.get("completed") == 0:
                name = keys.get("label") or "serve"
            description = escape(f"{path}: {place}: {error}", 500)
            problems.append(SkippedRecord(description, name if isinstance(name, str) else None))
    return results, problems


def _read(result: Any, path: Path) -> tuple[str, CaseResult]:
    run = convert(result, formats.Provenance)
    if "case" in result or "median_us" in result:
        kind, case = "forward", _forward(convert(result, formats.Forward), path, run.options.get("profile_dir"))
    elif "output_throughput" in result:
        kind, case = "serve", _serve(result)
    elif "tokens_per_second" in result:
        kind, case = "throughput", _throughput(convert(result, formats.Throughput))
    elif "avg_latency" in result:
        kind, case = "latency", _latency(convert(result, formats.Latency))
    elif "kernels" in result:
        kind, case = "profile", _profile(convert(result, formats.Profile))
    else:
        raise BenchError("it has none of median_us, output_throughput, tokens_per_second, avg_latency and kernels")
    if model := result.get("model") or result.get("model_id"):
        case.run_info["model"] = model
    case.run_info |= {key: result[key] for key in _FACTS if key in result}
    if run.format_version:
        options = {key: value for key, value in run.options.items() if key not in _UNCOMPARED_OPTIONS}
        case.run_info |= {"options": options, "versions": run.versions}
    return kind, case


def _forward(result: formats.Forward, path: Path, profile_dir: object) -> CaseResult:
    first = result.ranks[0] if result.ranks else formats.Rank()  # each replay's time is already the slowest rank's
    doubt = estimate_noise(first.latency_us.samples_us, median)
    if doubt is not None:  # the run's own samples may be shorter than our blocks, and show drift that those hide
        doubt = max(doubt, first.latency_us.sample_spread_pct / 100 / 2)
    case = CaseResult(
        result.case, {"step": Metric(result.median_us, "us", doubt)}, unfinished_cases=result.unfinished_cases
    )
    case.run_info = {
        "requests": ",".join(_item(request, len(list(run))) for request, run in groupby(result.requests)),
        "served": result.served,
        "ranks": len(result.ranks),
        "timer": first.latency_us.timer,
        "timing_scope": first.timing_scope,
        "routing": first.routing,
    }
    folders = [path.parent]
    if isinstance(profile_dir, str):  # relative to where the run started, which is not recorded
        folders += [Path(profile_dir), path.parent / profile_dir, path.parent / Path(profile_dir).name]
    case.kernels = {index: _kernels(rank.profile, folders) for index, rank in enumerate(result.ranks) if rank.profile}
    if not all(rank.finite for rank in result.ranks):
        case.warning = "its outputs hold NaN or infinity"
    return case


def _item(request: formats.Request, count: int) -> str:
    drafts = f":{request.num_draft_tokens}" if request.num_draft_tokens else ""
    return f"{count}*{request.query_len}@{request.kv_len}{'c' * request.chunked}{drafts}"


def _kernels(summary: formats.ProfileSummary, folders: list[Path]) -> KernelTimes:
    """A later run of the same case moves the profile to a numbered name. Its span tells which one is this run's."""
    candidates = []
    for folder in folders:
        path = folder / Path(summary.summary).name
        candidates += [path, *(version for _, version in sorted(find_earlier_versions(path).items(), reverse=True))]
    for path in filter(os.path.isfile, dict.fromkeys(candidates)):
        try:
            profile = convert(read_json(path, BenchError), formats.Profile)
        except (ValidationError, BenchError):
            continue  # the report says when no full profile is found
        if summary.span_us is None or math.isclose(profile.span_us, summary.span_us, abs_tol=0.05):
            return KernelTimes(profile.kernels, is_complete=True)
    return KernelTimes(summary.top_kernels, is_complete=len(summary.top_kernels) < _TOP_KERNELS)


def _serve(raw: dict[str, Any]) -> CaseResult:
    if raw.get("completed") == 0:
        raise BenchError("no request completed")
    result = convert(raw, formats.Serve)
    case = CaseResult(result.label or "serve", {"output": Metric(result.output_throughput, "tok/s")})
    samples = {"median_ttft": result.ttfts, "median_e2el": result.latencies}
    for name in (
        f"{kind}_{metric}" for metric in ("ttft", "tpot", "itl", "e2el") for kind in ("median", "mean", "p99")
    ):
        if (value := raw.get(f"{name}_ms")) in (None, 0):  # an output of one token has no TPOT or ITL
            continue
        try:
            value = convert(value, formats.Positive)
        except ValidationError as error:
            raise BenchError(f"{name}_ms: {error}") from None
        doubt = estimate_noise([time for time in samples.get(name) or () if time], median)  # a failed request's is 0
        # Below saturation the load sets the throughput, and a slower server shows only in these.
        case.metrics[name] = Metric(value, "ms", doubt, is_judged=name in ("median_ttft", "median_tpot"))
    completed = result.completed or result.num_prompts
    unfinished = max(0, result.num_prompts - completed)
    if failed := unfinished if result.failed is None or result.interrupted else result.failed:
        fate = "failed or were interrupted" if result.interrupted else "failed"
        case.failed_fraction = failed / (failed + completed)
        case.warning = f"{failed:,} of {failed + completed:,} requests {fate}, and its figures cover only the rest"
    return case


def _throughput(result: formats.Throughput) -> CaseResult:
    case = CaseResult("throughput", {"tokens": Metric(result.tokens_per_second, "tok/s")})
    if result.requests_per_second:
        case.metrics["requests"] = Metric(result.requests_per_second, "req/s", is_judged=False)
    return case


def _latency(result: formats.Latency) -> CaseResult:
    return CaseResult(
        "latency", {"mean": Metric(result.avg_latency * 1e3, "ms", estimate_noise(result.latencies, fmean))}
    )


def _profile(result: formats.Profile) -> CaseResult:
    case = CaseResult(
        "profile", {"span": Metric(result.span_us, "us")}, kernels={0: KernelTimes(result.kernels, is_complete=True)}
    )
    if result.busy_us:
        case.metrics["busy"] = Metric(result.busy_us, "us", is_judged=False)
    return case
