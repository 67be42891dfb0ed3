"""Tests that every response has its request's id, and that refusals are logged under it."""

import asyncio
import logging
import re
from itertools import cycle
from unittest import mock

import pytest
from starlette.responses import Response

from rorqual.server.api.service import ApiService
from rorqual.server.http import refusal_log
from rorqual.server.http.errors import ErrorResponse
from rorqual.server.http.request_ids import RequestIdMiddleware
from tests.support.scripted import run_scripted_server, write_deepseek_text_files

JOB = {"x-request-id": "job-7"}
SECRET = "my private words"
MESSAGES = [{"role": "user", "content": SECRET}]
FRESH_ID = re.compile("req_[0-9a-f]{32}")


async def call(middleware, path="/v1/completions", request_id=b"job-7"):
    """Sends a request straight to the middleware, and returns the messages of its response."""
    scope = {"type": "http", "method": "POST", "path": path, "headers": [(b"x-request-id", request_id)]}
    sent_messages = []

    async def send(message):
        sent_messages.append(message)

    await middleware(scope, None, send)
    return sent_messages


@pytest.fixture(scope="module")
def logging_server(tmp_path_factory):
    """A server of this module's own, so that no other test's refusals count against its log's rate."""
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model"))) as server:
        yield server


@pytest.fixture
def log_lines(caplog, monkeypatch):
    """Returns the refusal log's lines so far, whether or not another test has configured logging."""
    monkeypatch.setattr(refusal_log.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(refusal_log.logger, "propagate", False)
    caplog.set_level(logging.INFO, refusal_log.logger.name)
    return lambda: caplog.messages


@pytest.mark.parametrize(
    ("status", "method", "path", "headers", "body"),
    [
        (200, "GET", "/health", {}, None),
        (200, "GET", "/metrics", {}, None),
        (200, "POST", "/v1/completions", {}, {"prompt": "a"}),
        (200, "POST", "/v1/completions", {}, {"prompt": "a", "stream": True}),
        (200, "POST", "/v1/messages", {}, {"messages": MESSAGES, "max_tokens": 1, "stream": True}),
        (200, "POST", "/v1/messages/count_tokens", {}, {"messages": MESSAGES}),
        (400, "POST", "/v1/messages", {}, {}),
        (401, "POST", "/v1/messages", {"authorization": ""}, {}),
        (401, "GET", "/tokenizer_info", {"authorization": ""}, None),
        (403, "GET", "/v1/models", {"origin": "https://site.example"}, None),
        (404, "GET", "/absent", {}, None),
        (405, "GET", "/v1/completions", {}, None),
        (413, "POST", "/tokenize", {}, [""] * 300_000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_response_has_the_id(server, status, method, path, headers, body):
    response = server.http.request(method, path, headers=JOB | headers, json=body)
    assert response.status_code == status
    assert response.headers.get_list("x-request-id") == ["job-7"]
    assert response.headers.get("request-id") == ("job-7" if path.startswith("/v1/messages") else None)


def test_failed_route_has_the_id(scripted_v4):
    with mock.patch.object(ApiService, "tokenize", side_effect=ZeroDivisionError):
        # Uvicorn closes the connection after an exception, so it must not be kept for the next test.
        response = scripted_v4.http.post("/tokenize", json={"prompt": "a"}, headers=JOB | {"connection": "close"})
    assert response.status_code == 500
    assert response.headers["x-request-id"] == "job-7"


def test_failed_middleware_has_the_id():
    send = mock.AsyncMock()
    middleware = RequestIdMiddleware(mock.AsyncMock(side_effect=ZeroDivisionError))
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [(b"x-request-id", b"job-7")]}
    with pytest.raises(ZeroDivisionError):
        asyncio.run(middleware(scope, None, send))
    [start] = send.call_args_list[0].args
    assert start["status"] == 500
    assert (b"x-request-id", b"job-7") in start["headers"]


def test_missing_id_is_replaced_by_a_fresh_one(server):
    first_id, second_id = (server.http.get("/health").headers["x-request-id"] for _ in range(2))
    assert FRESH_ID.fullmatch(first_id)
    assert first_id != second_id


@pytest.mark.parametrize("sent_id", [b"", b"a\x1b[2J", b"a\tb", b"a\x7f", "é".encode(), b"a" * 257])
def test_unprintable_or_long_id_is_replaced(server, sent_id):
    response = server.http.get("/health", headers={"x-request-id": sent_id})
    assert FRESH_ID.fullmatch(response.headers["x-request-id"])


def test_refusal_is_one_line_with_the_status_route_field_and_id(logging_server, log_lines):
    body = {"messages": MESSAGES, "temperature": -1}
    logging_server.http.post(f"/v1/chat/completions?key={SECRET}", json=body, headers=JOB)
    expected_line = "Refused a request: status 400, route /v1/chat/completions, field temperature, request id job-7"
    assert log_lines() == [expected_line]


def test_log_never_quotes_an_error_that_quotes_a_message(logging_server, log_lines):
    response = logging_server.post("chat/completions", messages=[{"role": "user", "content": [{"type": SECRET}]}])
    assert SECRET in response.text
    [line] = log_lines()
    assert SECRET not in line
    assert line.endswith(response.headers["x-request-id"])


def test_stream_that_fails_as_it_opens_is_logged(logging_server, log_lines):
    assert logging_server.post("responses", input="a", max_output_tokens=10**9, stream=True).status_code == 200
    [line] = log_lines()
    assert "status 400, route /v1/responses, field max_output_tokens," in line


def test_successes_and_probes_are_not_logged(log_lines):
    asyncio.run(call(RequestIdMiddleware(Response())))
    asyncio.run(call(RequestIdMiddleware(ErrorResponse(503, "starting")), path="/health"))
    assert log_lines() == []


def test_every_route_is_named_even_if_the_request_never_reaches_it(scripted_v4, log_lines):
    paths = list(scripted_v4.http.get("/openapi.json").json()["paths"])
    for path in paths:
        asyncio.run(call(RequestIdMiddleware(ErrorResponse(401, "no key")), path=path))
    assert log_lines() == [
        f"Refused a request: status 401, route {path}, field (none), request id job-7" for path in paths
    ]


def test_clients_text_is_not_logged_as_a_route_or_a_field(log_lines):
    asyncio.run(call(RequestIdMiddleware(ErrorResponse(400, "bad", field=SECRET)), path=f"/{SECRET}"))
    assert log_lines() == ["Refused a request: status 400, route (unknown), field (not a name), request id job-7"]


@pytest.mark.parametrize(("num_fields", "num_lines"), [(1, 10), (3, 30), (300, 50)])
def test_flood_is_counted_instead_of_logged(log_lines, monkeypatch, num_fields, num_lines):
    monkeypatch.setattr(refusal_log, "_WINDOW_S", 0)
    errors = cycle(ErrorResponse(400, "bad", field=f"field_{index}") for index in range(num_fields))
    middleware = RequestIdMiddleware(lambda *args: next(errors)(*args))

    async def flood():
        # No call yields to the event loop, so they all fall into one window.
        for _ in range(300):
            await call(middleware)
        await asyncio.sleep(0.001)
        await call(middleware, request_id=b"later")

    asyncio.run(flood())
    assert log_lines()[num_lines].startswith(f"Refused {300 - num_lines} more requests")
    assert log_lines()[num_lines + 1].endswith("request id later")
