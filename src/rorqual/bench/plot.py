"""Draws the sweeps of a forward result."""

import io
import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rorqual.bench.saving import ResultFile
from rorqual.errors import BenchError, summarize_error
from rorqual.escaping import escape

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Entry = Mapping[str, Any]  # one case of a result file

# The metadata leaves out the date, so that the same results give the same file.
_FORMATS: dict[str, dict[str, Any]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_STYLE = {
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "svg.hashsalt": "rorqual",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.3,
    "lines.markersize": 3,
}


def check_plot_path(path: str | Path) -> None:
    """Call it before the benchmark runs."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise BenchError(f"{escape(str(path), 200)}: a plot's name must end in one of {', '.join(_FORMATS)}")
    try:
        import_module("matplotlib")
    except ImportError as error:
        raise BenchError(f"a plot needs matplotlib: pip install 'rorqual[plot]' ({summarize_error(error)})") from None
    ResultFile(Path(path)).check_writable()


def plot_sweeps(path: str | Path, entries: Sequence[Entry]) -> None:
    """Cases that belong to no sweep are left out."""
    check_plot_path(path)
    from matplotlib import style

    image, suffix = io.BytesIO(), Path(path).suffix.lower()
    with style.context(["default", _STYLE]):
        draw_sweeps(entries).savefig(image, format=suffix[1:], dpi=150, metadata=_FORMATS[suffix])
    ResultFile(Path(path)).write(image.getvalue())


def draw_sweeps(entries: Sequence[Entry]) -> "Figure":
    """A row for each sweep: step time, and tokens per second."""
    from matplotlib.figure import Figure  # unlike pyplot, it needs no display

    if not (sweeps := _sweeps(entries)):
        raise BenchError("there is nothing to plot: no case belongs to a sweep")
    figure = Figure(figsize=(11, 0.4 + 3.6 * len(sweeps)), layout="constrained")
    first = sweeps[0][0]
    mode = "as served, with host time" if first["served"] else "exact shapes"
    figure.suptitle(f"{escape(first['model'], 60)} on {escape(first['gpu'] or 'CPU', 40)}, {mode}")
    for points, (left, right) in zip(sweeps, figure.subplots(len(sweeps), 2, squeeze=False), strict=True):
        floors = [(point.get("floor_us") or math.nan) / 1e3 for point in points]
        _curve(left, points, "step time", "ms", [point["median_us"] / 1e3 for point in points], floors)
        rates = [point["num_tokens"] / point["median_us"] * 1e6 for point in points]
        _curve(right, points, "throughput", "tokens per second", rates, floors=[])
    return figure


def _sweeps(entries: Sequence[Entry]) -> list[list[Entry]]:
    sweeps: list[dict[int, Entry]] = []
    previous = None
    for entry in entries:
        if sweep := entry.get("sweep"):
            if (sweep["name"], sweep["quantity"]) != previous or sweep["value"] in sweeps[-1]:  # names may repeat
                sweeps.append({})
            sweeps[-1][sweep["value"]] = entry
            previous = sweep["name"], sweep["quantity"]
    return [[points[value] for value in sorted(points)] for points in sweeps]


def _curve(
    axes: "Axes", points: Sequence[Entry], title: str, unit: str, heights: Sequence[float], floors: Sequence[float]
) -> None:
    sweep, values = points[0]["sweep"], [point["sweep"]["value"] for point in points]
    axes.plot(values, heights, "o-", label="measured")
    if not all(map(math.isnan, floors)):
        axes.plot(values, floors, "--", color="gray", label="floor from bytes and FLOPs")
    if cliffs := [(x, y) for x, y, point in zip(values, heights, points, strict=True) if point["sweep"]["cliff"]]:
        axes.plot(*zip(*cliffs, strict=True), "o", color="tab:red", markersize=9, fillstyle="none", label="cliff")
    if len(axes.lines) > 1:
        axes.legend()
    if values[0] > 0 and 8 * values[len(values) // 2] <= values[-1]:  # most points would crowd at the left
        axes.set_xscale("log", base=2)
    else:
        axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set(title=f"{escape(sweep['name'], 40)}: {title}", xlabel=sweep["quantity"], ylabel=unit)
    axes.set_ylim(0, 1.08 * max(height for height in (*heights, *floors) if not math.isnan(height)))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:,.10g}")
