"""Streams, arrivals and figures, with no server and no real clock."""

import asyncio
import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from rorqual.bench.serve import report
from rorqual.bench.serve.traffic import compute_ramp_up_rates, sample_arrival_times
from rorqual.client import stream
from rorqual.client.stream import RequestResult, read_reply
from rorqual.errors import BenchError

CHAT = """\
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
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


@pytest.fixture
def read(monkeypatch):
    """The clock ticks once for each event."""

    def run(pieces):
        async def source():
            for piece in pieces:
                yield piece

        monkeypatch.setattr(stream, "time", SimpleNamespace(perf_counter=itertools.count(1).__next__))
        asyncio.run(read_reply(source(), outcome := RequestResult(start=0)))
        return outcome

    return run


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_stream_may_be_cut_at_any_byte(read, ending):
    data = CHAT.replace("\n", ending).encode()
    for size in 1, 2, 3, 7, 64, len(data):
        outcome = read(data[at : at + size] for at in range(0, len(data), size))
        assert (outcome.reasoning, outcome.content, outcome.usage.completion_tokens) == ("思考", "a\u2028é", 4)
        assert (outcome.ttft, outcome.itls, outcome.latency) == (2, [1, 1, 1], 6)


def test_a_reply_may_be_only_its_end(read):
    outcome = read([b'data: {"choices": [{"text": "", "finish_reason": "stop"}]}\n\n'])
    assert (outcome.ttft, outcome.latency) == (1, 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TOKEN + b'data: {"object": "error", "message": "full"}\n\ndata: [DONE]\n\n', "error: full"),
        (TOKEN + b"event: error\ndata: full\n\ndata: [DONE]\n\n", "error: full"),
        (TOKEN + b'error: {"message": "full"}\n\ndata: [DONE]\n\n', "error: full"),
        (TOKEN + b'data: {"choices": [{"finish_reason": "abort"}]}\n\n', "abort"),
        (TOKEN + b'data: {"choices": [{"te', "not in OpenAI's format"),
        (TOKEN + b"data: [1]\n\n", "not in OpenAI's format"),
        (TOKEN, "ended before"),
        (b'{"choices": [{"text": "whole"}]}', "no streamed tokens"),
    ],
)
def test_bad_streams(read, data, cause):
    with pytest.raises(BenchError, match=cause):
        read([data])


def test_figures_have_vllms_meanings():
    outcomes = [
        RequestResult(start=10, latency=2, token_times=[10.5, 10.75, 12], input_len=10, output_len=4),
        RequestResult(start=11, latency=1, token_times=[12], input_len=20, output_len=1, queue_time=3),
        RequestResult(start=12, latency=1.5, token_times=[12.25, 13.5], input_len=30, output_len=2),
        RequestResult(start=11, latency=9, token_times=[12], input_len=99, error="broken"),
    ]
    totals = report.compute_totals(outcomes, 4.0, {"ttft": 1000, "tpot": 500})
    expected = {"request_throughput": 0.75, "request_goodput": 0.5, "output_throughput": 1.75, "failed": 1}
    expected |= {"total_token_throughput": 16.75, "max_output_tokens_per_s": 3, "max_concurrent_requests": 2}
    assert {key: totals[key] for key in expected} == expected
    figures = report.compute_latency_statistics(
        outcomes, ["ttft", "tpot", "itl", "e2el", "e2el_including_client_queue"], [75, 99.9]
    )
    expected = {"median_ttft_ms": 500, "p75_ttft_ms": 750, "mean_tpot_ms": 875, "std_tpot_ms": 375}
    expected |= {"median_itl_ms": 1250, "p99.9_e2el_ms": 1999, "mean_e2el_including_client_queue_ms": 2500}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("choice", [lambda n: {"text": "abc" * n}, lambda n: {"text": "", "token_ids": [7] * n}])
def test_the_peak_counts_every_token_of_a_joined_chunk(read, choice):
    chunks = [{"choices": [choice(size) | {"finish_reason": "length"}]} for size in (1, 40, 1, 8)]
    outcome = read([f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks])
    outcome.token_times = [outcome.start + seconds for seconds in (0.5, 1.25, 1.5, 2.5)]
    outcome.output_len = 50
    assert report.compute_totals([outcome], 3.0, {})["max_output_tokens_per_s"] == 41


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_are_gamma_distributed_and_meet_the_rate(burstiness):
    times = sample_arrival_times(np.full(20_000, 10.0), burstiness, seed=0)
    assert times[-1] == pytest.approx(2000)
    assert np.diff(times).std() == pytest.approx(0.1 / math.sqrt(burstiness), rel=0.05, abs=1e-9)


def test_unlimited_and_ramped_rates():
    assert sample_arrival_times(np.full(3, math.inf), 1, seed=0) == [0, 0, 0]
    assert sample_arrival_times(compute_ramp_up_rates("exponential", 1, 4, 3), math.inf, seed=0) == pytest.approx(
        [1, 1.5, 1.75]
    )
