"""Prints a benchmark's results as a table, and saves them as JSON."""

import json
from pathlib import Path
from typing import Any

from rorqual.bench.saving import ResultFile

_FIRST_COLUMN_WIDTH = 40
_MIN_COLUMN_WIDTH = 10


class Results:
    """The rows that a job has measured. They are saved after each row, so an interrupted job loses nothing."""

    def __init__(self, path: Path | None) -> None:
        self.rows: list[dict[str, Any]] = []
        self._columns: list[str] = []
        self._file = None
        if path is not None:
            self._file = ResultFile(path)
            self._file.check_writable()

    def add(self, details: dict[str, Any] | None = None, **columns: Any) -> None:
        """Adds a row, with a new header if its columns differ from the last row's. `details` are saved, not printed."""
        if list(columns) != self._columns:
            if self._columns:
                print()
            self._columns = list(columns)
            self._print_line(self._columns)
        self._print_line([_format_value(value) for value in columns.values()])

        self.rows.append(columns | (details or {}))
        if self._file is not None:
            self._file.write(json.dumps(self.rows, indent=1).encode())

    def _print_line(self, cells: list[str]) -> None:
        padded = [cells[0].ljust(_FIRST_COLUMN_WIDTH)]
        for column, cell in zip(self._columns[1:], cells[1:], strict=True):
            padded.append(cell.rjust(max(len(column), _MIN_COLUMN_WIDTH)))
        print("  ".join(padded), flush=True)


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)
