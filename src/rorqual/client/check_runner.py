"""Runs the checks of `rorqual check` against a live server, and prints a table row as each one ends."""

import time
from collections import Counter
from collections.abc import Collection

from rorqual.client.chat_client import ChatClient
from rorqual.client.checks import Check, CheckFailed, Checks, NotApplicable
from rorqual.client.http import ServerError
from rorqual.errors import ConfigError
from rorqual.escaping import escape

_MIN_CONTEXT_LEN = 384


def check_server(client: ChatClient, max_length: int, skipped_kinds: Collection[str]) -> bool:
    """Runs every check within `max_length` tokens or the server's own limit, and returns whether none failed."""
    context_len = min(max_length, client.max_model_len or max_length)
    if context_len < _MIN_CONTEXT_LEN:
        raise ConfigError(f"the check needs a context of {_MIN_CONTEXT_LEN} tokens, and has {context_len}")
    print(f"Checking {escape(client.model)}, up to {context_len:,} tokens\n")
    _print_row(title="check", result="result", seconds="seconds", detail="detail")

    counts = Counter[str]()
    for check in Checks(client, context_len).list_checks():
        start = time.perf_counter()
        result, detail = _run_check(check, skipped_kinds)
        elapsed_s = time.perf_counter() - start
        counts[result] += 1
        _print_row(title=check.title, result=result, seconds=f"{elapsed_s:.1f}", detail=detail)

    print(f"\n{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")
    return counts["FAIL"] == 0


def _run_check(check: Check, skipped_kinds: Collection[str]) -> tuple[str, str]:
    """Returns "pass", "FAIL" or "skip", and the detail to print beside it."""
    if check.kind in skipped_kinds:
        return "skip", "--skip"
    try:
        return "pass", check.run()
    except NotApplicable as error:
        return "skip", str(error)
    except (CheckFailed, ServerError) as error:
        return "FAIL", str(error)


def _print_row(title: str, result: str, seconds: str, detail: str) -> None:
    print(f"{title:24}{result:6}{seconds:>9}  {escape(detail)}", flush=True)
