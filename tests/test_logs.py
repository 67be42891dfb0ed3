"""Tests that text from a request cannot tamper with the log."""

import logging

from rorqual.logs import build_handler


def test_logged_exception_cannot_forge_a_log_line():
    error = ValueError("a\n12:00:00 INFO Forged\r\x1b[2J\u2028")
    record = logging.makeLogRecord({"msg": "Failed", "exc_info": (ValueError, error, None)})
    _, *traceback_lines = build_handler().format(record).splitlines()
    assert traceback_lines == [
        "    ValueError: a",
        r"    12:00:00 INFO Forged\r\x1b[2J\u2028",
    ]
