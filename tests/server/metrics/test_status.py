"""Tests the periodic status line in the log."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from rorqual.scheduler.messages import EngineStats, ExpertCacheStats, SchedulerStats, SpecDecodeStats
from rorqual.server.metrics import status
from rorqual.server.metrics.status import StatsSample, format_status_line, log_status_periodically

IDLE_SAMPLE = StatsSample(
    time=10,
    stats=EngineStats(
        load=SchedulerStats(running=0, waiting=0, used_pages=0, total_pages=8, preemptions=0, steps=5),
        steps={},
        indexed={},
        speculation=SpecDecodeStats(verifications=1, drafted=8, accepted=[8]),
        experts=ExpertCacheStats(hits=0, misses=50, fetched_bytes=0, cached=1, total=10),
        prefilled=100,
    ),
    num_prompt_tokens=100,
    num_cached_tokens=0,
    num_generation_tokens=7,
)
BUSY_SAMPLE = StatsSample(
    time=20,
    stats=EngineStats(
        load=SchedulerStats(running=1, waiting=0, used_pages=2, total_pages=8, preemptions=0, steps=9),
        steps={},
        indexed={},
        speculation=SpecDecodeStats(verifications=5, drafted=12, accepted=[9]),
        experts=ExpertCacheStats(hits=9, misses=51, fetched_bytes=0, cached=1, total=10),
        prefilled=300,
    ),
    num_prompt_tokens=500,
    num_cached_tokens=200,
    num_generation_tokens=12,
)


def test_status_line_covers_the_interval_since_the_previous_sample():
    assert format_status_line(IDLE_SAMPLE, BUSY_SAMPLE) == (
        "Prefill 20.0 tokens/s, output 0.5 tokens/s, running 1, waiting 0, cache 25.0% used, prefix hits 50.0%, "
        "drafts accepted 25.0%, expert hits 90.0%"
    )


def test_idle_server_has_no_status_line():
    assert format_status_line(IDLE_SAMPLE, IDLE_SAMPLE._replace(time=20)) is None


def test_busy_server_logs_a_status_line_after_each_interval(monkeypatch):
    # The second line raises, which ends the endless loop.
    log_info = mock.Mock(side_effect=[None, InterruptedError])
    monkeypatch.setattr(status.logger, "info", log_info)
    monkeypatch.setattr(status, "_LOG_INTERVAL_S", 0.001)

    with pytest.raises(InterruptedError):
        asyncio.run(log_status_periodically(SimpleNamespace(**BUSY_SAMPLE._asdict())))
    expected_line = "Prefill 0.0 tokens/s, output 0.0 tokens/s, running 1, waiting 0, cache 25.0% used"
    assert log_info.call_args_list == [mock.call("%s", expected_line)] * 2
