"""Tests a load test's timings, metrics and arrival times, without a server or a real clock."""

import asyncio
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from rorqual.bench.serve import report, request
from rorqual.bench.serve.request import RequestResult, record_chunks
from rorqual.bench.serve.traffic import compute_ramp_up_rates, sample_arrival_times
from rorqual.client.http import ServerError
from rorqual.client.stream import read_chunks
from tests.support.mock_openai import format_event

# This stream has a comment, a ping, an event of two lines, both names for reasoning, and a token with empty text.
CHAT_STREAM = """\
: keep-alive

data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}

event: ping
data: hello

data:{"choices": [{"delta": {"reasoning_content": "思"}}]}

id: 3
data: {"choices": [{"delta":
data: {"content": null, "reasoning": "考"}}]}

data: {"choices": [{"delta": {"content": ""}}], "usage": null}

data: {"choices": [{"delta": {"content": "a\u2028é"}}]}

data: {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 4}}

data: [DONE]"""

# Three requests complete, and the last one fails.
RESULTS = [
    RequestResult(start=10, latency=2, chunk_times=[10.5, 10.75, 12], input_len=10, output_len=4),
    RequestResult(start=11, latency=1, chunk_times=[12], input_len=20, output_len=1, queue_time=3),
    RequestResult(start=12, latency=1.5, chunk_times=[12.25, 13.5], input_len=30, output_len=2),
    RequestResult(start=11, latency=9, chunk_times=[12], input_len=99, error="broken"),
]


@pytest.fixture
def record_reply(monkeypatch):
    """Returns a function that records a response body, given as network reads, on a clock that ticks once a chunk."""

    def record(reads):
        async def body():
            for data in reads:
                yield data

        monkeypatch.setattr(request, "time", SimpleNamespace(perf_counter=itertools.count(1).__next__))
        result = RequestResult(start=0)
        asyncio.run(record_chunks(read_chunks(body()), result))
        return result

    return record


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_stream_may_be_split_at_any_byte(record_reply, line_end):
    data = CHAT_STREAM.replace("\n", line_end).encode()
    for bytes_per_read in (1, 2, 3, 7, 64, len(data)):
        reads = [data[start : start + bytes_per_read] for start in range(0, len(data), bytes_per_read)]
        result = record_reply(reads)
        assert result.reasoning == "思考"
        assert result.content == "a\u2028é"
        assert result.usage.completion_tokens == 4
        assert result.ttft == 2
        assert result.itls == [1, 1, 1]
        assert result.latency == 6


def test_a_reply_that_is_only_a_finish_reason_has_a_first_token(record_reply):
    result = record_reply([b'data: {"choices": [{"text": "", "finish_reason": "stop"}]}\n\n'])
    assert result.ttft == 1
    assert result.latency == 1


def test_a_reply_that_is_not_streamed_fails(record_reply):
    with pytest.raises(ServerError, match="no streamed tokens"):
        record_reply([b'{"choices": [{"text": "whole"}]}'])


def test_totals_have_vllms_meanings():
    totals = report.compute_totals(RESULTS, duration_s=4.0, goodput_limits_ms={"ttft": 1000, "tpot": 500})
    expected = {
        "failed": 1,
        "request_throughput": 0.75,
        "request_goodput": 0.5,
        "output_throughput": 1.75,
        "total_token_throughput": 16.75,
        "max_output_tokens_per_s": 3,
        "max_concurrent_requests": 2,
    }
    assert {key: totals[key] for key in expected} == expected


def test_latency_statistics_have_vllms_meanings():
    metric_names = ["ttft", "tpot", "itl", "e2el", "e2el_including_client_queue"]
    statistics = report.compute_latency_statistics(RESULTS, metric_names, percentiles=[75, 99.9])
    expected = {
        "median_ttft_ms": 500,
        "p75_ttft_ms": 750,
        "mean_tpot_ms": 875,
        "std_tpot_ms": 375,
        "median_itl_ms": 1250,
        "p99.9_e2el_ms": 1999,
        "mean_e2el_including_client_queue_ms": 2500,
    }
    assert {key: statistics[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "build_choice",
    [lambda num_tokens: {"text": "abc" * num_tokens}, lambda num_tokens: {"text": "", "token_ids": [7] * num_tokens}],
    ids=["text", "token ids"],
)
def test_peak_throughput_counts_every_token_of_a_chunk(record_reply, build_choice):
    choices = [build_choice(num_tokens) | {"finish_reason": "length"} for num_tokens in (1, 40, 1, 8)]
    result = record_reply([format_event({"choices": [choice]}).encode() for choice in choices])
    result.chunk_times = [0.5, 1.25, 1.5, 2.5]
    result.output_len = 50

    totals = report.compute_totals([result], duration_s=3.0, goodput_limits_ms={})
    assert totals["max_output_tokens_per_s"] == 41


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrival_gaps_are_gamma_distributed_and_meet_the_rate(burstiness):
    arrival_times = sample_arrival_times(np.full(20_000, 10.0), burstiness, seed=0)
    assert arrival_times[-1] == pytest.approx(2000)
    assert np.diff(arrival_times).std() == pytest.approx(0.1 / math.sqrt(burstiness), rel=0.05, abs=1e-9)


def test_an_infinite_rate_sends_everything_at_once():
    assert sample_arrival_times(np.full(3, math.inf), burstiness=1, seed=0) == [0, 0, 0]


def test_an_exponential_ramp_up_shortens_each_gap_by_the_same_factor():
    rates = compute_ramp_up_rates("exponential", start_rps=1, end_rps=4, num_arrivals=3)
    assert sample_arrival_times(rates, burstiness=math.inf, seed=0) == pytest.approx([1, 1.5, 1.75])
