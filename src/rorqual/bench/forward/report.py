"""Prints and saves each case's result as soon as it is measured, and reports the failed cases at the end."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from rorqual.bench.plot import plot_sweeps
from rorqual.bench.quoting import MAX_NAME_LEN, quote
from rorqual.bench.results import ResultEntry, encode_results
from rorqual.bench.saving import ResultFile
from rorqual.bench.sweep import CLIFF_PERCENT, Sweep, is_cliff
from rorqual.errors import BenchError
from rorqual.escaping import escape

logger = logging.getLogger(__name__)

_HEADER = f"{'case':24} requests  tokens  padded      mode   median ms  spread    floor ms  over floor  graph vs eager"
_MAX_CLIFF_NAME_LEN = 200


class _SweepPoint(NamedTuple):
    sweep: Sweep
    size: int  # The swept value, or one more than that in a sweep over draft tokens.
    median_us: float


class ForwardReport:
    """Collects the results of a run. Every rank has one, but only rank 0 prints and saves."""

    def __init__(self, case_names: list[str], output_path: Path | None, is_first_rank: bool) -> None:
        self.entries: list[ResultEntry] = []
        self._is_first_rank = is_first_rank
        self._has_several_cases = len(case_names) > 1
        self._output = ResultFile(output_path) if output_path is not None and is_first_rank else None
        self._unfinished_cases = Counter(case_names)
        self._failures: list[str] = []
        self._last_sweep_point: _SweepPoint | None = None

    def add_result(self, entry: ResultEntry, sweep: Sweep | None, sweep_value: int) -> None:
        if sweep:
            entry["sweep"] = self._describe_sweep_point(sweep, sweep_value, entry["median_us"])
        self.entries.append(entry)
        self._unfinished_cases[entry["case"]] -= 1
        for rank_result in entry["ranks"]:
            if "profile_error" in rank_result:
                self.add_failure(f"case {quote(entry['case'])}: {rank_result['profile_error']}")
        if not self._is_first_rank:
            return

        # Saving comes first and printing always follows, so neither a full disk nor a closed pipe loses the result.
        try:
            if self._output and not self._output.is_stream:
                self._save(self._output)
        finally:
            if len(self.entries) == 1:
                print(_HEADER)
            print(_format_row(entry), flush=True)

    def add_failure(self, reason: str) -> None:
        self._failures.append(reason)
        if self._has_several_cases:
            # The remaining cases may take long, so this failure is shown at once.
            logger.warning("%s", reason)

    def finish(self, plot_path: Path | None) -> None:
        # A stream cannot be rewritten after each case, so it gets the results only once.
        if self._output and self._output.is_stream and self.entries:
            self._save(self._output)

        sweep_entries = [entry for entry in self.entries if "sweep" in entry]
        if not self._is_first_rank or not sweep_entries:
            return
        cliffs = ", ".join(
            escape(entry["case"], _MAX_CLIFF_NAME_LEN) for entry in sweep_entries if entry["sweep"]["cliff"]
        )
        print(f"Cliffs, where time grows over {CLIFF_PERCENT}% faster than the swept number: {cliffs or 'none'}")
        if plot_path:
            plot_sweeps(plot_path, self.entries)

    def raise_failures(self) -> None:
        if self._failures:
            first, *others = self._failures
            raise BenchError(f"{first}; {len(others)} more failed" if others else first)

    def _describe_sweep_point(self, sweep: Sweep, value: int, median_us: float) -> dict[str, Any]:
        """Returns the result file's `sweep` object, which tells whether there is a cliff after the previous point."""
        # A decode runs one token in addition to its drafts.
        size = value + 1 if sweep.quantity == "draft tokens" else value
        last = self._last_sweep_point
        has_cliff = last is not None and last.sweep is sweep and is_cliff(last.size, last.median_us, size, median_us)
        self._last_sweep_point = _SweepPoint(sweep, size, median_us)
        return {"name": sweep.name, "quantity": sweep.quantity, "value": value, "cliff": has_cliff}

    def _save(self, output: ResultFile) -> None:
        # vLLM's format is a list of cases, so the names of the unfinished ones go in the last entry.
        last_entry = self.entries[-1] | {"unfinished_cases": list(self._unfinished_cases.elements())}
        output.write(encode_results([*self.entries[:-1], last_entry]))


def _format_row(entry: ResultEntry) -> str:
    rank_result = entry["ranks"][0]
    graph_error = "-"
    if rank_result["graph_mode"] != "eager":
        relative_rms = rank_result["graph_vs_eager"]["relative_rms"]
        graph_error = f"{math.nan if relative_rms is None else relative_rms:.1e}"

    notes = []
    if "expert_cache" in rank_result:
        notes.append(f"expert hit rate {rank_result['expert_cache']['hit_rate']:.1%}")
    if "sweep" in entry and entry["sweep"]["cliff"]:
        notes.append("CLIFF")

    cells = [
        f"{escape(entry['case'], MAX_NAME_LEN):24}",
        f"{len(entry['requests']):8}",
        f"{rank_result['num_tokens']:7}",
        f"{rank_result['num_tokens_after_padding']:7}",
        f"{rank_result['graph_mode']:>9}",
        f"{entry['median_us'] / 1e3:11.3f}",
        f"{rank_result['latency_us']['sample_spread_pct']:6.1f}%",
        f"{entry['floor_us'] / 1e3:11.3f}",
        f"{entry['over_floor']:11.2f}",
        f"{graph_error:>15}",
    ]
    return f"{' '.join(cells)}  {' '.join(notes)}".rstrip()
