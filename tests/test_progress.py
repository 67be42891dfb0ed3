import logging
from itertools import count
from types import SimpleNamespace

import pytest

from rorqual import progress


@pytest.mark.parametrize(("enabled", "expected"), [(True, ["Loading: 50%", "Loading: 100%"]), (False, [])])
def test_without_a_terminal_long_work_is_logged(monkeypatch, caplog, enabled, expected):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(0, 10).__next__))
    monkeypatch.setattr(logging.getLogger("rorqual"), "propagate", True)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    with caplog.at_level(logging.INFO, "rorqual"), progress.progress_bar("Loading", 4, enabled) as advance:
        for _ in range(4):
            advance(1)
    assert [*dict.fromkeys(caplog.messages)] == expected
