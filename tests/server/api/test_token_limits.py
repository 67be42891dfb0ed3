"""Tests a model's default limit on the tokens of a reply, the server's ceiling, and a limit of zero."""

import json
import shutil

import pytest

from tests.support.scripted import parse_named_events
from tests.support.servers import run_server

QUESTION = [{"role": "user", "content": "a"}]
DEFAULT = 6
CEILING = 5
# Each route has a request, and the field that limits its reply.
ROUTES = {
    "completions": ({"prompt": "a"}, "max_tokens"),
    "chat/completions": ({"messages": QUESTION}, "max_completion_tokens"),
    "messages": ({"messages": QUESTION}, "max_tokens"),
    "responses": ({"input": "a"}, "max_output_tokens"),
}


@pytest.fixture
def set_limits(scripted_v4, monkeypatch):
    """Returns a function that changes the limits of the running server, whose service is otherwise frozen."""

    def set_limits(default=None, ceiling=None):
        service_fields = vars(scripted_v4.service)
        monkeypatch.setitem(service_fields, "default_sampling_params", {"max_tokens": default} if default else {})
        monkeypatch.setitem(service_fields, "max_tokens_ceiling", ceiling)

    return set_limits


def generate(server, route, limit, **fields):
    body, limit_field = ROUTES[route]
    server.set_replies("~" * 100)
    return server.post(route, **body, **{limit_field: limit}, **fields).raise_for_status().json()


def count_output_tokens(response):
    usage = response["usage"]
    return usage.get("completion_tokens", usage.get("output_tokens"))


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
@pytest.mark.parametrize(("limit", "expected"), [(None, DEFAULT), (9, 9), (2, 2)])
def test_default_applies_unless_the_request_has_a_limit(scripted_v4, set_limits, route, limit, expected):
    set_limits(default=DEFAULT)
    assert count_output_tokens(generate(scripted_v4, route, limit)) == expected


def test_default_yields_to_min_tokens(scripted_v4, set_limits):
    set_limits(default=DEFAULT)
    assert count_output_tokens(generate(scripted_v4, "chat/completions", None, min_tokens=8)) == 8


def test_default_that_exceeds_the_context_is_no_error(scripted_v4, set_limits):
    set_limits(default=10**6)
    assert generate(scripted_v4, "chat/completions", None)["choices"][0]["finish_reason"] == "stop"
    assert count_output_tokens(generate(scripted_v4, "completions", None)) == 16


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("limit", "expected"), [(9, CEILING), (10**6, CEILING), (2, 2)])
def test_ceiling_lowers_a_requests_limit(scripted_v4, set_limits, route, limit, expected):
    set_limits(default=CEILING, ceiling=CEILING)
    assert count_output_tokens(generate(scripted_v4, route, limit)) == expected


def test_ceiling_lowers_min_tokens(scripted_v4, set_limits):
    set_limits(default=CEILING, ceiling=CEILING)
    assert count_output_tokens(generate(scripted_v4, "chat/completions", None, min_tokens=8)) == CEILING


def test_ceiling_is_not_reported_as_a_full_context(scripted_v4, set_limits):
    set_limits(default=CEILING, ceiling=CEILING)
    assert generate(scripted_v4, "messages", 9)["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("server_name", ["scripted_v4", "scripted_v41"])
@pytest.mark.parametrize("thinking", ["adaptive", "disabled"])
def test_message_of_zero_tokens_has_no_blocks(request, server_name, thinking):
    server = request.getfixturevalue(server_name)
    message = generate(server, "messages", 0, thinking={"type": thinking})
    assert message["content"] == []
    assert message["stop_reason"] == "max_tokens"
    assert message["usage"]["output_tokens"] == 0

    server.set_replies("~")
    streamed = server.post("messages", messages=QUESTION, max_tokens=0, thinking={"type": thinking}, stream=True)
    events = parse_named_events(streamed)
    assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]
    assert events[1]["delta"]["stop_reason"] == "max_tokens"
    assert events[1]["usage"]["output_tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected_default", "expected_for_nine"),
    [([], DEFAULT, 9), (["--override-generation-config", '{"max_new_tokens": 5}'], CEILING, CEILING)],
)
def test_limits_come_from_the_checkpoint_and_the_flag(chat_model, tmp_path, flags, expected_default, expected_for_nine):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": DEFAULT}))
    with run_server(folder, "--kv-cache-memory-bytes", "128M", *flags) as server:
        for limit, expected in [(None, expected_default), (9, expected_for_nine)]:
            response = server.post("chat/completions", messages=QUESTION, max_tokens=limit, ignore_eos=True)
            assert count_output_tokens(response.json()) == expected
