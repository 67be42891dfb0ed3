"""Plots the sweeps of a `rorqual bench forward` result. matplotlib is optional, so it is imported only when used."""

import io
import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rorqual.bench.quoting import MAX_NAME_LEN, format_path
from rorqual.bench.results import ResultEntry
from rorqual.bench.saving import ResultFile
from rorqual.errors import BenchError, summarize_error
from rorqual.escaping import escape

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The metadata leaves out the date, so that the same results give the same file.
_METADATA_BY_SUFFIX: dict[str, dict[str, Any]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_STYLE = {
    "text.parse_math": False,  # A `$` in a name is just a dollar sign.
    "svg.hashsalt": "rorqual",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.3,
    "lines.markersize": 3,
}
_MAX_LABEL_LEN = 40
# The x axis is logarithmic if the largest value is this many times the median, so that the points are spread out.
_LOG_SCALE_RATIO = 8


def check_plot_path(path: str | Path) -> None:
    """Raises `BenchError` unless a plot can be saved at `path`. Call it before the benchmark runs."""
    if Path(path).suffix.lower() not in _METADATA_BY_SUFFIX:
        raise BenchError(f"{format_path(path)}: a plot's name must end in one of {', '.join(_METADATA_BY_SUFFIX)}")
    try:
        import_module("matplotlib")
    except ImportError as error:
        raise BenchError(f"a plot needs matplotlib: pip install 'rorqual[plot]' ({summarize_error(error)})") from None
    ResultFile(Path(path)).check_writable()


def plot_sweeps(path: str | Path, entries: Sequence[ResultEntry]) -> None:
    """Saves the plot in the format that the path's suffix names. Cases that belong to no sweep are left out."""
    check_plot_path(path)
    from matplotlib import style

    suffix = Path(path).suffix.lower()
    image = io.BytesIO()
    with style.context(["default", _STYLE]):
        figure = draw_sweeps(entries)
        figure.savefig(image, format=suffix.removeprefix("."), dpi=150, metadata=_METADATA_BY_SUFFIX[suffix])
    ResultFile(Path(path)).write(image.getvalue())


def draw_sweeps(entries: Sequence[ResultEntry]) -> "Figure":
    """Draws one row for each sweep, with step time on the left and tokens per second on the right."""
    from matplotlib.figure import Figure  # Unlike pyplot, this needs no display.

    sweeps = _group_into_sweeps(entries)
    if not sweeps:
        raise BenchError("there is nothing to plot: no case belongs to a sweep")

    figure = Figure(figsize=(11, 0.4 + 3.6 * len(sweeps)), layout="constrained")
    first_entry = sweeps[0][0]
    model = escape(first_entry["model"], MAX_NAME_LEN)
    gpu = escape(first_entry["gpu"] or "CPU", _MAX_LABEL_LEN)
    mode = "as served, with host time" if first_entry["served"] else "exact shapes"
    figure.suptitle(f"{model} on {gpu}, {mode}")

    axes_rows = figure.subplots(len(sweeps), 2, squeeze=False)
    for points, (time_axes, rate_axes) in zip(sweeps, axes_rows, strict=True):
        times_ms = [point["median_us"] / 1e3 for point in points]
        floors_ms = [(point.get("floor_us") or math.nan) / 1e3 for point in points]
        tokens_per_s = [point["num_tokens"] / point["median_us"] * 1e6 for point in points]
        _draw_curve(time_axes, points, times_ms, title="step time", unit="ms", floors=floors_ms)
        _draw_curve(rate_axes, points, tokens_per_s, title="throughput", unit="tokens per second")
    return figure


def _group_into_sweeps(entries: Sequence[ResultEntry]) -> list[list[ResultEntry]]:
    """Returns the entries of each sweep, in ascending order of the swept value."""
    sweeps: list[dict[int, ResultEntry]] = []
    previous_key = None
    for entry in entries:
        sweep = entry.get("sweep")
        if not sweep:
            continue
        key = (sweep["name"], sweep["quantity"])
        # Two sweeps may have the same name, so a repeated value also starts a new one.
        if key != previous_key or sweep["value"] in sweeps[-1]:
            sweeps.append({})
        sweeps[-1][sweep["value"]] = entry
        previous_key = key
    return [[entry_by_value[value] for value in sorted(entry_by_value)] for entry_by_value in sweeps]


def _draw_curve(
    axes: "Axes",
    points: Sequence[ResultEntry],
    y_values: Sequence[float],
    title: str,
    unit: str,
    floors: Sequence[float] = (),
) -> None:
    """Draws one quantity over a sweep, and circles its cliffs. A floor is the roofline's time, or NaN if unknown."""
    x_values = [point["sweep"]["value"] for point in points]
    known_floors = [floor for floor in floors if not math.isnan(floor)]
    cliff_indices = [i for i, point in enumerate(points) if point["sweep"]["cliff"]]

    axes.plot(x_values, y_values, "o-", label="measured")
    if known_floors:
        axes.plot(x_values, floors, "--", color="gray", label="floor from bytes and FLOPs")
    if cliff_indices:
        cliff_xs = [x_values[i] for i in cliff_indices]
        cliff_ys = [y_values[i] for i in cliff_indices]
        axes.plot(cliff_xs, cliff_ys, "o", color="tab:red", markersize=9, fillstyle="none", label="cliff")
    if len(axes.lines) > 1:
        axes.legend()

    median_x = x_values[len(x_values) // 2]
    if x_values[0] > 0 and x_values[-1] >= _LOG_SCALE_RATIO * median_x:
        axes.set_xscale("log", base=2)
    else:
        axes.locator_params("x", integer=True, min_n_ticks=1)

    sweep = points[0]["sweep"]
    axes.set(title=f"{escape(sweep['name'], _MAX_LABEL_LEN)}: {title}", xlabel=sweep["quantity"], ylabel=unit)
    axes.set_ylim(0, 1.08 * max([*y_values, *known_floors]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")
