"""Prints and saves each result as it comes, and keeps the failures for the end."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

from rorqual.bench.plot import plot_sweeps
from rorqual.bench.quoting import quote
from rorqual.bench.results import encode_results
from rorqual.bench.saving import ResultFile
from rorqual.bench.sweep import CLIFF_PERCENT, Sweep, is_cliff
from rorqual.errors import BenchError
from rorqual.escaping import printable

logger = logging.getLogger(__name__)

Entry = dict[str, Any]

_HEADER = f"{'case':24} requests  tokens  padded      mode   median ms  spread    floor ms  over floor  graph vs eager"
_ROW = "{:24} {:8} {:7} {:7} {:>9} {:11.3f} {:6.1f}% {:11.3f} {:11.2f} {:>15}  {}"


class Report:
    def __init__(self, names: list[str], output: Path | None, quiet: bool) -> None:
        self.quiet, self.several = quiet, len(names) > 1
        self._output = None if output is None or quiet else ResultFile(output)
        self.entries: list[Entry] = []
        self._unfinished = Counter(names)
        self._failures: list[str] = []
        self._previous: tuple[Sweep | None, int, float] = None, 0, 0.0

    def add(self, entry: Entry, sweep: Sweep | None, value: int) -> None:
        if sweep:
            point = value + (sweep.quantity == "draft tokens"), entry["median_us"]  # a token comes before the drafts
            cliff = self._previous[0] is sweep and is_cliff(*self._previous[1:], *point)
            entry["sweep"] = {"name": sweep.name, "quantity": sweep.quantity, "value": value, "cliff": cliff}
            self._previous = sweep, *point
        self.entries.append(entry)
        self._unfinished[entry["case"]] -= 1
        for error in (rank["profile_error"] for rank in entry["ranks"] if "profile_error" in rank):
            self.fail(f"case {quote(entry['case'])}: {error}")
        if self.quiet:
            return
        try:
            if self._output and not self._output.is_stream:
                self._save(self._output)
        finally:  # neither a full disk nor a closed pipe loses both copies
            print(*[_HEADER] * (len(self.entries) == 1), _row(entry), sep="\n", flush=True)

    def fail(self, reason: str) -> None:
        self._failures.append(reason)
        if self.several:  # the end may be far off
            logger.warning("%s", reason)

    def conclude(self, plot: Path | None) -> None:
        if self._output and self._output.is_stream and self.entries:  # a stream cannot take back an earlier version
            self._save(self._output)
        if self.quiet or not (swept := [entry for entry in self.entries if "sweep" in entry]):
            return
        cliffs = ", ".join(printable(entry["case"]) for entry in swept if entry["sweep"]["cliff"])
        print(f"Cliffs, where time grows over {CLIFF_PERCENT}% faster than the swept number: {cliffs or 'none'}")
        if plot:
            plot_sweeps(plot, self.entries)

    def raise_failures(self) -> None:
        if self._failures:
            first, *others = self._failures
            raise BenchError(first + (f"; {len(others)} more failed" if others else ""))

    def _save(self, output: ResultFile) -> None:
        *earlier, last = self.entries
        output.write(encode_results([*earlier, last | {"unfinished_cases": [*self._unfinished.elements()]}]))


def _row(entry: Entry) -> str:
    rank, cliff = entry["ranks"][0], "CLIFF" * entry.get("sweep", {}).get("cliff", False)
    hits = f"expert hit rate {rank['expert_cache']['hit_rate']:.1%} " if "expert_cache" in rank else ""
    sizes = len(entry["requests"]), rank["num_tokens"], rank["num_tokens_after_padding"], rank["graph_mode"]
    times = entry["median_us"] / 1e3, rank["latency_us"]["sample_spread_pct"], entry["floor_us"] / 1e3
    error = rank["graph_vs_eager"]["relative_rms"]
    checked = "-" if rank["graph_mode"] == "eager" else f"{math.nan if error is None else error:.1e}"
    return _ROW.format(
        printable(entry["case"], 60), *sizes, *times, entry["over_floor"], checked, hits + cliff
    ).rstrip()
