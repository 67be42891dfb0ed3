"""Tests that progress is logged where no bar can be drawn."""

import logging
from itertools import count
from types import SimpleNamespace

import pytest

from rorqual import progress


@pytest.mark.parametrize(("enabled", "expected"), [(True, ["Loading: 50%", "Loading: 100%"]), (False, [])])
def test_progress_is_logged_without_a_terminal(monkeypatch, caplog, enabled, expected):
    # The clock advances by 10 s at each reading, so every second call of `advance` is due for a log line.
    clock = count(0, 10)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(logging.getLogger("rorqual"), "propagate", True)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")

    with caplog.at_level(logging.INFO, "rorqual"), progress.progress_bar("Loading", 4, enabled) as advance:
        for _ in range(4):
            advance(1)

    distinct_messages = list(dict.fromkeys(caplog.messages))
    assert distinct_messages == expected
