"""Tests that a silent stream sends keep-alives, and that they change no reply."""

import asyncio
import json
from itertools import islice
from types import SimpleNamespace

import pytest

from rorqual.bench.serve.request import RequestResult, record_chunks
from rorqual.client.stream import read_chunks
from rorqual.scheduler.messages import EngineCoreOutput
from rorqual.server.http import keep_alive
from rorqual.server.http.keep_alive import KeepAliveTimer
from tests.support.servers import wait_until
from tests.support.tokenizers import render_dsml_calls

QUESTION = [{"role": "user", "content": "a"}]
BODIES = {
    "completions": {"prompt": "a"},
    "chat/completions": {"messages": QUESTION},
    "messages": {"messages": QUESTION, "max_tokens": 500},
    "responses": {"input": "a"},
}
KEEP_ALIVE_LINES = {
    "completions": ": keep-alive",
    "chat/completions": ": keep-alive",
    "messages": "event: ping",
    "responses": "event: response.in_progress",
}


@pytest.fixture
def server(scripted_v4, monkeypatch):
    """A server that says nothing to a request until the test calls `send_tokens`."""
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_INTERVAL_S", 0.01)
    monkeypatch.setattr(scripted_v4, "play_request", lambda request: None)
    monkeypatch.setattr(scripted_v4, "received_requests", [])
    return scripted_v4


def open_stream(server, route, **fields):
    return server.http.stream("POST", f"/v1/{route}", json=BODIES[route] | {"stream": True} | fields)


def send_tokens(server, text, finish_reason=None):
    [sequence] = wait_until(lambda: server.received_requests)[-1].iter_sequences()
    token_ids = server.tokenizer.encode(text, add_special_tokens=False)
    server.send_outputs([EngineCoreOutput(sequence.seq_id, token_ids, finish_reason=finish_reason)])


def read_until(lines, expected_line, count=1):
    """Returns the lines up to and including the given occurrence of a line."""
    received = []
    for line in islice(lines, 10_000):
        received.append(line)
        if received.count(expected_line) == count:
            return received
    raise AssertionError(f"the stream never sent {expected_line!r}")


def parse_data(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("route", BODIES)
def test_stream_sends_keep_alives_before_and_after_its_first_token(server, route):
    with open_stream(server, route) as stream:
        lines = stream.iter_lines()
        read_until(lines, KEEP_ALIVE_LINES[route], count=3)
        send_tokens(server, "~")
        assert any("~" in line for line in islice(lines, 10_000))
        read_until(lines, KEEP_ALIVE_LINES[route], count=3)


def test_stream_sends_keep_alives_while_its_tokens_are_held_back(server):
    # The input of a custom tool is sent only once it is complete.
    reply = "</think>" + render_dsml_calls(("patch", {"input": "first ~"}))
    start, _ = reply.split("~")
    with open_stream(server, "responses", tools=[{"type": "custom", "name": "patch"}]) as stream:
        lines = stream.iter_lines()
        send_tokens(server, start)
        read_until(lines, "event: response.output_item.added")
        for _ in range(3):
            send_tokens(server, "more")
            events = parse_data(read_until(lines, KEEP_ALIVE_LINES["responses"]))
            assert {event["type"] for event in events} <= {"response.output_item.added", "response.in_progress"}


def test_repeated_progress_events_are_numbered_and_add_nothing(server):
    with open_stream(server, "responses", reasoning={"effort": "none"}) as stream:
        lines = stream.iter_lines()
        received = read_until(lines, KEEP_ALIVE_LINES["responses"], count=3)
        send_tokens(server, "Hi", finish_reason="stop")
        events = parse_data([*received, *lines])

    event_types = [event["type"] for event in events]
    assert event_types[0] == "response.created"
    assert event_types.count("response.created") == 1
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    [message] = events[-1]["response"]["output"]
    assert message["content"][0]["text"] == "Hi"


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_benchmark_does_not_count_keep_alives_as_tokens(server, route):
    with open_stream(server, route) as stream:
        lines = stream.iter_lines()
        received = read_until(lines, KEEP_ALIVE_LINES[route], count=3)
        send_tokens(server, "~", finish_reason="length")
        received += lines

    async def replay():
        yield "\n".join(received).encode()

    result = RequestResult()
    asyncio.run(record_chunks(read_chunks(replay()), result))
    assert len(result.chunk_times) == 1
    assert result.content + result.reasoning == "~"


def test_timer_is_due_only_after_a_whole_interval_without_a_write(monkeypatch):
    now = 0.0
    pending = []  # Each entry holds a callback and the time at which the event loop would call it.
    due_times = []
    loop = SimpleNamespace(call_later=lambda delay_s, callback: pending.append((now + delay_s, callback)))
    monkeypatch.setattr(keep_alive, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    monkeypatch.setattr(keep_alive, "time", SimpleNamespace(monotonic=lambda: now))

    timer = KeepAliveTimer(on_due=lambda: due_times.append(now)).__enter__()
    now = 10.0
    timer.restart()
    for _ in range(3):
        now, callback = pending.pop()
        callback()
    assert due_times == [25.0, 40.0]
    assert timer.is_due
