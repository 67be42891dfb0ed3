"""Formats a comparison as plain text: the speeds, the kernels that changed, notes, and the verdict."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rorqual.bench.compare.changes import CasePair, Comparison, SpeedChange
from rorqual.bench.compare.reading import CaseResult, KernelTimes, Metric
from rorqual.escaping import escape

_MAX_KERNEL_NAME_LEN = 100
_MAX_NOTE_PART_LEN = 80


class _KernelTotal(NamedTuple):
    time_us: float = 0.0
    num_calls: float = 0.0


def format_report(comparison: Comparison, regressions: Sequence[str], max_kernels: int) -> str:
    """Returns the whole report. Each profile shows its `max_kernels` largest changes, and 0 hides the profiles."""
    sections = [_format_speed_table(comparison)]
    if max_kernels:
        for pair in comparison.pairs:
            sections += _format_kernel_sections(pair, max_kernels)
    sections.append(_format_notes(comparison))
    sections.append([f"Skipped {record.description}" for record in comparison.skipped])
    sections.append([f"Regression: {regression}" for regression in regressions] or ["No regression"])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_speed_table(comparison: Comparison) -> list[str]:
    rows = [["case", "figure", "A", "B", "speed", "noise", ""]]
    for pair in comparison.pairs:
        for name, change in pair.changes.items():
            metric_a = pair.a.metrics[name]
            metric_b = pair.b.metrics[name]
            change_cells = _format_change(change, [pair], is_judged=metric_a.is_judged)
            rows.append([pair.name, name, _format_metric(metric_a), _format_metric(metric_b), *change_cells])
    if len(comparison.pairs) > 1:
        change_cells = _format_change(comparison.mean_change, comparison.pairs, is_judged=True)
        rows.append(["geometric mean", "", "", "", *change_cells])
    return _align_columns(rows, alignments="<<>>>><")


def _format_metric(metric: Metric) -> str:
    number_format = ",.1f" if metric.value >= 100 else ".4g"
    return f"{metric.value:{number_format}} {metric.unit}"


def _format_change(change: SpeedChange, pairs: Sequence[CasePair], is_judged: bool) -> list[str]:
    """Returns the cells for the change in speed, its noise, and any remarks. `pairs` are the cases that it covers."""
    remarks = []
    if any(pair.a.failed_fraction or pair.b.failed_fraction for pair in pairs):
        remarks.append("requests failed")
    if change.is_within_noise:
        remarks.append("within noise")
    if not is_judged:
        remarks.append("not judged")
    noise = "unknown" if change.noise is None else f"{change.noise * change.ratio:.1%}"
    return [f"{change.percent:+z.1f}%", noise, ", ".join(remarks)]


def _format_kernel_sections(pair: CasePair, max_kernels: int) -> list[list[str]]:
    """Returns one table for each rank that has a profile in both files."""
    sections = []
    for rank, kernels_a in pair.a.kernels.items():
        if rank in pair.b.kernels:
            title = f"{pair.name}, rank {rank}" if len(pair.a.kernels) > 1 else pair.name
            sections.append(_format_kernel_table(title, kernels_a, pair.b.kernels[rank], max_kernels))
    return sections


def _format_kernel_table(title: str, a: KernelTimes, b: KernelTimes, max_kernels: int) -> list[str]:
    names = list(dict.fromkeys(row.name for row in a.rows + b.rows))
    totals_a = _sum_kernels_by_name(a, names)
    totals_b = _sum_kernels_by_name(b, names)
    changes_us = {
        name: totals_b[name].time_us - totals_a[name].time_us for name in names if name in totals_a and name in totals_b
    }
    largest_changes = sorted(changes_us, key=lambda name: -abs(changes_us[name]))[:max_kernels]
    # A kernel that enters or leaves an incomplete list has no known change. It may be the cause, so it is always shown.
    shown_names = largest_changes + [name for name in names if name not in changes_us]

    rows = [["A us", "B us", "B - A", "A calls", "B calls", "kernel"]]
    for name in shown_names:
        time_a, calls_a = _format_kernel_total(totals_a.get(name))
        time_b, calls_b = _format_kernel_total(totals_b.get(name))
        change = f"{changes_us[name]:+z,.1f}" if name in changes_us else "?"
        rows.append([time_a, time_b, change, calls_a, calls_b, escape(name, _MAX_KERNEL_NAME_LEN)])

    heading = f"Kernels of {title}: {len(shown_names)} of {len(names)}, noise unknown"
    incomplete_sides = [side for side, kernels in {"A": a, "B": b}.items() if not kernels.is_complete]
    if incomplete_sides:
        heading += f"; only the top kernels of {' and '.join(incomplete_sides)}, whose full profile was not found"
    return [heading, *_align_columns(rows, alignments=">>>>><")]


def _sum_kernels_by_name(kernels: KernelTimes, names: Sequence[str]) -> dict[str, _KernelTotal]:
    """Returns the totals that are known. A name that a complete list lacks has a total of zero."""
    totals = dict.fromkeys(names, _KernelTotal()) if kernels.is_complete else {}
    for row in kernels.rows:
        total = totals.get(row.name, _KernelTotal())
        totals[row.name] = _KernelTotal(total.time_us + row.us, total.num_calls + row.calls)
    return totals


def _format_kernel_total(total: _KernelTotal | None) -> tuple[str, str]:
    if total is None:
        return "?", "?"
    return f"{total.time_us:,.1f}", f"{total.num_calls:g}"


def _format_notes(comparison: Comparison) -> list[str]:
    """Returns a line for each way in which the runs differ. It names the cases, unless it applies to all of them."""
    case_names_by_note: dict[str, list[str]] = defaultdict(list)
    for pair in comparison.pairs:
        for note in _find_notes(pair):
            case_names_by_note[note].append(pair.name)

    lines = []
    for note, case_names in case_names_by_note.items():
        suffix = f" ({', '.join(case_names)})" if len(case_names) < len(comparison.pairs) else ""
        lines.append(f"Note: {note}{suffix}")
    if comparison.only_in_a:
        lines.append(f"Only in A: {', '.join(comparison.only_in_a)}")
    if comparison.only_in_b:
        lines.append(f"Only in B: {', '.join(comparison.only_in_b)}")
    return lines


def _find_notes(pair: CasePair) -> Iterator[str]:
    yield from _find_side_notes("A", pair.a, other=pair.b)
    yield from _find_side_notes("B", pair.b, other=pair.a)
    for key, value_a in pair.a.run_info.items():
        if key in pair.b.run_info:
            yield from _describe_differences(key, value_a, pair.b.run_info[key])


def _find_side_notes(side: str, case: CaseResult, other: CaseResult) -> Iterator[str]:
    """Yields one file's warning for a case, and what only the other file records."""
    if case.warning:
        yield f"in {side}, {case.warning}"
    unrecorded = [key for key in other.run_info if key not in case.run_info]
    unrecorded += [name for name, metric in other.metrics.items() if metric.is_judged and name not in case.metrics]
    if other.kernels and not case.kernels:
        unrecorded.append("kernels")
    if unrecorded:
        yield f"{side} does not record {', '.join(unrecorded)}"


def _describe_differences(name: str, a: Any, b: Any) -> Iterator[str]:
    """Yields a note for each difference between two JSON values, naming nested keys with dots."""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _describe_differences(f"{name}.{key}", a.get(key), b.get(key))
    elif a != b:
        yield f"{escape(name, _MAX_NOTE_PART_LEN)}: {_format_json(a)} in A, {_format_json(b)} in B"


def _format_json(value: Any) -> str:
    return escape(json.dumps(value, ensure_ascii=False), _MAX_NOTE_PART_LEN)


def _align_columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Pads cells into columns. `alignments` has a `<` or `>` for each column, as in a format specification."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines
