"""Runs the trials against a live server, and prints a row as each ends."""

import time
from collections import Counter
from collections.abc import Collection

from rorqual.client.checks import CheckFailed, Checks, NotApplicable
from rorqual.client.connection import Connection, ServerError
from rorqual.errors import ConfigError
from rorqual.escaping import escape

_SHORTEST = 384


def check_server(connection: Connection, max_length: int, skip: Collection[str]) -> bool:
    """Whether nothing failed."""
    longest = min(max_length, connection.max_model_len or max_length)
    if longest < _SHORTEST:
        raise ConfigError(f"the check needs a context of {_SHORTEST} tokens, and has {longest}")
    print(f"Checking {escape(connection.model)}, up to {longest:,} tokens\n")
    _row("check", "result", "seconds", "detail")
    results = Counter[str]()
    for kind, title, trial in Checks(connection, longest).each():
        start = time.perf_counter()
        try:
            result, detail = ("skip", "--skip") if kind in skip else ("pass", trial())
        except NotApplicable as error:
            result, detail = "skip", str(error)
        except (CheckFailed, ServerError) as error:
            result, detail = "FAIL", str(error)
        results[result] += 1
        _row(title, result, f"{time.perf_counter() - start:.1f}", detail)
    print(f"\n{results['pass']} passed, {results['FAIL']} failed, {results['skip']} skipped")
    return not results["FAIL"]


def _row(title: str, result: str, seconds: str, detail: str) -> None:
    print(f"{title:24}{result:6}{seconds:>9}  {escape(detail)}", flush=True)
