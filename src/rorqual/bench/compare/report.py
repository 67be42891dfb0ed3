"""A comparison as plain text."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rorqual.bench.compare.changes import CasePair, Comparison, SpeedChange
from rorqual.bench.compare.reading import KernelTimes, Metric
from rorqual.escaping import escape


def format_report(comparison: Comparison, regressions: Sequence[str], top: int) -> str:
    sections = [_speeds(comparison)]
    for pair in comparison.pairs if top else ():
        for rank, a in pair.a.kernels.items():
            if b := pair.b.kernels.get(rank):
                sections.append(_kernels(pair.name + (f", rank {rank}" if len(pair.a.kernels) > 1 else ""), a, b, top))
    sections.append(list(_notes(comparison)))
    sections.append([f"Skipped {each.description}" for each in comparison.skipped])
    sections.append([f"Regression: {line}" for line in regressions] or ["No regression"])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _speeds(comparison: Comparison) -> list[str]:
    rows = [["case", "figure", "A", "B", "speed", "noise", ""]]
    for pair in comparison.pairs:
        for name, change in pair.changes.items():
            a, b = pair.a.metrics[name], pair.b.metrics[name]
            rows.append([pair.name, name, _figure(a), _figure(b), *_change(change, [pair], a.is_judged)])
    if len(comparison.pairs) > 1:
        rows.append(["geometric mean", "", "", "", *_change(comparison.mean_change, comparison.pairs, judged=True)])
    return _table(rows, "<<>>>><")


def _figure(figure: Metric) -> str:
    return f"{figure.value:{',.1f' if figure.value >= 100 else '.4g'}} {figure.unit}"


def _change(change: SpeedChange, pairs: Sequence[CasePair], judged: bool) -> list[str]:
    remarks = {
        "requests failed": any(pair.a.failed_fraction or pair.b.failed_fraction for pair in pairs),
        "within noise": change.is_within_noise,
        "not judged": not judged,
    }
    noise = "unknown" if change.noise is None else f"{change.noise * change.ratio:.1%}"
    return [f"{change.percent:+z.1f}%", noise, ", ".join(remark for remark, holds in remarks.items() if holds)]


def _kernels(title: str, a: KernelTimes, b: KernelTimes, top: int) -> list[str]:
    names = list(dict.fromkeys(row.name for row in a.rows + b.rows))
    before, after = _totals(a, names), _totals(b, names)
    changes = {name: after[name][0] - before[name][0] for name in names if name in before and name in after}
    order = sorted(names, key=lambda name: -abs(changes.get(name, 0)))
    # A kernel that enters or leaves a short list has no known change, and may be the cause: it is always shown.
    shown = [name for name in order if name in changes][:top] + [name for name in names if name not in changes]
    rows = [["A us", "B us", "B - A", "A calls", "B calls", "kernel"]]
    for name in shown:
        times = [f"{side[name][0]:,.1f}" if name in side else "?" for side in (before, after)]
        calls = [f"{side[name][1]:g}" if name in side else "?" for side in (before, after)]
        rows.append([*times, f"{changes[name]:+z,.1f}" if name in changes else "?", *calls, escape(name, 100)])
    heading = f"Kernels of {title}: {len(shown)} of {len(names)}, noise unknown"
    if partial := [label for label, side in (("A", a), ("B", b)) if not side.is_complete]:
        heading += f"; only the top kernels of {' and '.join(partial)}, whose full profile was not found"
    return [heading, *_table(rows, ">>>>><")]


def _totals(kernels: KernelTimes, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Time and calls, for the names where they are known."""
    totals = dict.fromkeys(names if kernels.is_complete else (), (0.0, 0.0))
    for row in kernels.rows:
        time, calls = totals.get(row.name, (0, 0))
        totals[row.name] = time + row.us, calls + row.calls
    return totals


def _notes(comparison: Comparison) -> Iterator[str]:
    cases: dict[str, list[str]] = defaultdict(list)
    for pair in comparison.pairs:
        for note in _differences(pair):
            cases[note].append(pair.name)
    for note, names in cases.items():
        yield f"Note: {note}" + (f" ({', '.join(names)})" if len(names) < len(comparison.pairs) else "")
    for label, names in ("A", comparison.only_in_a), ("B", comparison.only_in_b):
        if names:
            yield f"Only in {label}: {', '.join(names)}"


def _differences(pair: CasePair) -> Iterator[str]:
    for label, case, other in ("A", pair.a, pair.b), ("B", pair.b, pair.a):
        if case.warning:
            yield f"in {label}, {case.warning}"
        unknown = [key for key in other.run_info if key not in case.run_info]
        unknown += [key for key, figure in other.metrics.items() if figure.is_judged and key not in case.metrics]
        if unknown := unknown + ["kernels"] * bool(other.kernels and not case.kernels):
            yield f"{label} does not record {', '.join(unknown)}"
    for key in pair.a.run_info:
        if key in pair.b.run_info:
            yield from _differing(key, pair.a.run_info[key], pair.b.run_info[key])


def _differing(name: str, a: Any, b: Any) -> Iterator[str]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _differing(f"{name}.{key}", a.get(key), b.get(key))
    elif a != b:
        before, after = (escape(json.dumps(value, ensure_ascii=False), 80) for value in (a, b))
        yield f"{escape(name, 80)}: {before} in A, {after} in B"


def _table(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    specs = [f"{side}{max(map(len, column))}" for side, column in zip(sides, zip(*rows, strict=True), strict=True)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]
