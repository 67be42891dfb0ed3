"""Tests that every way of exceeding the context gives each route's clients the signal that makes them compact."""

import copy
import re

import anthropic
import openai
import pytest

from rorqual.errors import ContextLengthError
from tests.support.scripted import parse_named_events, run_scripted_server, write_deepseek_text_files

MAX_MODEL_LEN = 4096
OPENAI_START = "This model's maximum context length is 4096 tokens"
HUGE_LEN = 400_000  # A text of this many characters is refused before all of it is counted.


@pytest.fixture(scope="module", params=["v4", "v4.1"])
def server(request, tmp_path_factory):
    folder = write_deepseek_text_files(tmp_path_factory.mktemp("model"), request.param)
    with run_scripted_server(folder, max_model_len=MAX_MODEL_LEN) as server:
        yield server


def build_messages(server, num_tokens):
    """Returns a conversation whose prompt has exactly this many tokens."""
    overhead = server.post("/tokenize", messages=[{"role": "user", "content": "~"}]).json()["count"] - 1
    return [{"role": "user", "content": "~" * (num_tokens - overhead)}]


def assert_is_openai_overflow(response, field):
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(OPENAI_START)
    assert error["param"] == field


def get_anthropic_message(response):
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    return response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_tokens", [MAX_MODEL_LEN, 5004, HUGE_LEN])
def test_long_prompt_has_openais_code_and_words(server, num_tokens, stream):
    messages = build_messages(server, num_tokens)
    assert_is_openai_overflow(server.post("chat/completions", messages=messages, stream=stream), "messages")
    assert_is_openai_overflow(server.post("completions", prompt="~" * num_tokens, stream=stream), "prompt")
    assert_is_openai_overflow(server.post("completions", prompt=[5] * num_tokens, stream=stream), "prompt")


@pytest.mark.parametrize("num_tokens", [MAX_MODEL_LEN, 5004, HUGE_LEN])
def test_whole_response_with_a_long_prompt_is_an_http_error(server, num_tokens):
    assert_is_openai_overflow(server.post("responses", input=build_messages(server, num_tokens)), "input")


def test_message_gives_the_length_of_the_prompt(server):
    with pytest.raises(openai.BadRequestError, match="the prompt has 5004 tokens") as raised:
        server.openai.chat.completions.create(model="tiny", messages=build_messages(server, 5004))
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "prompt_field", "limit_field"),
    [
        ("chat/completions", "messages", "max_tokens"),
        ("chat/completions", "messages", "max_completion_tokens"),
        ("responses", "input", "max_output_tokens"),
    ],
)
def test_token_limit_without_room_gives_the_same_signal(server, route, prompt_field, limit_field):
    body = {prompt_field: build_messages(server, 4000)}
    assert server.post(route, **body, **{limit_field: 96}).status_code == 200

    for limit in (97, 10**12):
        response = server.post(route, **body, **{limit_field: limit})
        assert_is_openai_overflow(response, limit_field)
        assert f"leaves 96, so {limit_field}={limit} is too large" in response.text


def test_full_context_is_reported_before_a_grammar_that_is_too_large(server, monkeypatch):
    monkeypatch.setattr("rorqual.text.tools.tool_grammar.MAX_GRAMMAR_BYTES", 10)
    tools = [{"function": {"name": "read", "description": "~" * MAX_MODEL_LEN, "strict": True}}]
    response = server.post("chat/completions", messages=build_messages(server, 99), tools=tools)
    assert_is_openai_overflow(response, "messages")


def test_longest_prompt_of_a_batch_must_leave_room(server):
    assert_is_openai_overflow(server.post("completions", prompt=[[5], [5] * 4000], max_tokens=97), "max_tokens")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("num_tokens", "num_needed"), [(5004, 5004), (MAX_MODEL_LEN, MAX_MODEL_LEN + 1)])
def test_messages_gives_both_numbers_in_anthropics_words(server, num_tokens, num_needed, stream):
    response = server.post("messages", messages=build_messages(server, num_tokens), max_tokens=9, stream=stream)
    assert get_anthropic_message(response) == f"prompt is too long: {num_needed} tokens > 4096 maximum"


def test_messages_gives_a_lower_bound_for_a_prompt_that_is_not_fully_counted(server):
    response = server.post("messages", messages=build_messages(server, HUGE_LEN), max_tokens=9)
    match = re.fullmatch(r"prompt is too long: (\d+) tokens > 4096 maximum", get_anthropic_message(response))
    assert MAX_MODEL_LEN < int(match[1]) < HUGE_LEN


def test_routes_that_only_count_report_the_models_own_limit(server, monkeypatch):
    monkeypatch.setattr("rorqual.server.api.service.MAX_TOKENIZE_LEN", 10_000)
    messages = build_messages(server, HUGE_LEN)
    assert_is_openai_overflow(server.post("/tokenize", prompt="~" * HUGE_LEN), "prompt")
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4096 maximum"):
        server.anthropic.messages.count_tokens(model="tiny", messages=messages)


@pytest.mark.parametrize(("num_tokens", "max_output_tokens"), [(5004, None), (HUGE_LEN, None), (4000, 97)])
def test_streamed_response_fails_as_a_stream(server, num_tokens, max_output_tokens):
    body = {"input": build_messages(server, num_tokens), "max_output_tokens": max_output_tokens, "stream": True}
    response = server.post("responses", **body)
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")

    events = parse_named_events(response)
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert [event["sequence_number"] for event in events] == [0, 1, 2]
    assert events[-1]["response"]["status"] == "failed"
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert events[-1]["response"]["error"]["message"].startswith(OPENAI_START)


def test_other_errors_keep_their_status_as_their_code(server):
    response = server.post("responses", input="maximum context length", temperature=-1, stream=True)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == 400


def test_error_survives_being_copied():
    error = ContextLengthError("the prompt has 9 tokens", "prompt", num_tokens=9, max_model_len=8)
    assert str(copy.copy(error)) == str(error)
    assert vars(copy.copy(error)) == vars(error)
