"""Tests that an invalid request gets a 400 that names its field, and does not disturb other requests."""

import json
from math import inf, nan

import pytest

from tests.support.servers import MAX_MODEL_LEN
from tests.support.tokenizers import VOCAB_SIZE

SURROGATE = "\ud83d"  # Half of a surrogate pair is valid in JSON, but is not valid Unicode.

VALID_BODIES = {
    "completions": {"prompt": "hello", "max_tokens": 16},
    "chat/completions": {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 16, "logprobs": True},
}

# Each of these tables lists invalid values for some fields.
INVALID_ON_BOTH_ROUTES = {
    "temperature": [nan, inf, -1, 1e39, "hot", True],
    "top_p": [nan, 0, 1.5],
    "min_p": [nan, -0.1, 2],
    "top_k": [-2, 1.5, 2**70],
    "repetition_penalty": [nan, 0, inf, 1e-40],
    "presence_penalty": [nan, -inf, 3],
    "frequency_penalty": [nan, -3],
    "logit_bias": [{"1": nan}, {"1": 101}, {"x": 1}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {SURROGATE: "a"}, [1]],
    "seed": [2**64, 0.5],
    "n": [0, 129],
    "max_tokens": [0, -1, MAX_MODEL_LEN, 2**70],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [1], ["a"] * 1000],
    "stop_token_ids": [[VOCAB_SIZE], [-1], "a"],
    "prompt_logprobs": [-1, 21],
    "cache_salt": ["", SURROGATE],
    "stream": ["yes"],
    "response_format": [{"type": "yaml"}, {"type": "json_schema"}],
    "best_of": [2],
    "temprature": [0],  # This field is misspelled on purpose.
}
INVALID_IN_COMPLETIONS = {
    "prompt": [
        "",
        [],
        [[]],
        ["a", ""],
        [VOCAB_SIZE],
        [-1],
        [2**70],
        [1, "a"],
        [1.5],
        SURROGATE,
        "a" * MAX_MODEL_LEN,
        None,
        7,
    ],
    "logprobs": [-1, 21],
    "suffix": ["end"],
}
INVALID_IN_CHATS = {
    "messages": [
        [],
        None,
        "hello",
        [{"role": "user"}],
        [{"role": "pirate", "content": "a"}],
        [{"role": "user", "content": SURROGATE}],
        [{"role": "user", "content": "a" * MAX_MODEL_LEN}],
        [{"role": "user", "content": [{"type": "hologram"}]}],
        [{"role": "assistant", "tool_calls": [{"id": "a"}]}],
    ],
    "top_logprobs": [-1, 21],
    "max_completion_tokens": [0, MAX_MODEL_LEN],
    "continue_final_message": [True],
    "chat_template_kwargs": [{"messages": []}],
    "chat_template": ["{{ 1 }}"],
    "tools": [[{"type": "custom", "custom": {"name": "f"}}], [{"function": {"name": 'a"b'}}]],
    "tool_choice": ["required"],
}
INVALID_VALUES = {
    "completions": INVALID_ON_BOTH_ROUTES | INVALID_IN_COMPLETIONS,
    "chat/completions": INVALID_ON_BOTH_ROUTES | INVALID_IN_CHATS,
}


def assert_is_rejected(server, route, field, value):
    body = VALID_BODIES[route] | {field: value}
    response = server.post(route, **body)
    assert response.status_code == 400, (route, field, value)
    error = response.json()["error"]
    assert error["param"] == field, (route, value, error)
    assert field in error["message"] or "the prompt" in error["message"]


def test_invalid_requests_are_rejected_without_disturbing_a_stream(server):
    greedy_body = {"prompt": "steady", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    stream_body = greedy_body | {"max_tokens": 100_000, "stream": True}
    streamed_token_ids = []

    with server.http.stream("POST", "/v1/completions", json=stream_body) as stream:
        chunks = (json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line)
        for route, values_by_field in INVALID_VALUES.items():
            for field, values in values_by_field.items():
                for value in values:
                    assert_is_rejected(server, route, field, value)
                for _ in range(3):
                    streamed_token_ids += next(chunks)["choices"][0]["token_ids"]

    undisturbed = server.post("completions", **greedy_body, max_tokens=len(streamed_token_ids)).json()
    assert streamed_token_ids == undisturbed["choices"][0]["token_ids"]
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-40},
        {"temperature": 100, "min_p": 1e-300},
        {"top_p": 1e-300},
        {"min_p": 1, "top_k": 2**31 - 1},
        {"repetition_penalty": 0.01, "temperature": 1e-5, "seed": -(2**63)},
        {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -100), "logprobs": 20},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_extreme_but_valid_values_are_served(server, fields):
    completion = server.post("completions", prompt="hello", ignore_eos=True, **fields).json()
    assert completion["usage"]["completion_tokens"] == 16  # This is the default `max_tokens` of a completion.


@pytest.mark.parametrize(
    ("content", "content_type", "expected_text"),
    [
        pytest.param(b'{"prompt": "a",}', "application/json", "not valid JSON", id="trailing comma"),
        pytest.param(b"[1]", "application/json", "must be a JSON object", id="list"),
        pytest.param(b"", "application/json", "must be a JSON object", id="empty"),
        pytest.param(b'{"prompt": "a"}', "application/x-www-form-urlencoded", "Content-Type", id="form"),
        pytest.param(b'{"prompt": "\xff"}', "application/json", "byte 12 is not UTF-8", id="invalid UTF-8"),
        pytest.param(b"[" * 100_000, "application/json", "body", id="deep nesting"),
    ],
)
def test_body_that_is_not_a_json_object_is_rejected(server, content, content_type, expected_text):
    response = server.http.post("/v1/completions", content=content, headers={"content-type": content_type})
    assert response.status_code == 400
    assert expected_text in response.json()["error"]["message"]


def test_error_gives_the_path_inside_its_field(scripted_llama):
    def get_error_message(content_part):
        messages = [{"role": "user", "content": "a"}, {"role": "user", "content": [content_part]}]
        return scripted_llama.post("chat/completions", messages=messages).json()["error"]["message"]

    message = get_error_message({"type": "hologram"})
    assert message.startswith("messages[1].content[0] is invalid")
    assert "hologram" in message
    assert get_error_message({"type": "text", "text": 5}).startswith("messages[1].content[0].text is invalid")


CONTROL_TEXT = "\x1b[31m\r\n" + "x" * 5000
SURROGATE_TEXT = "\x1b[31m\r\n" + SURROGATE + "x" * 5000


@pytest.mark.parametrize(
    "fields",
    [
        {SURROGATE_TEXT: 1},
        {"structured_outputs": {CONTROL_TEXT: 1}},
        {"model": SURROGATE_TEXT},
        {"messages": [{"role": SURROGATE_TEXT}]},
        {"messages": [{"role": "user", "content": [{"type": CONTROL_TEXT}]}]},
        {"messages": [{"role": "user", "content": "a", "task": SURROGATE_TEXT}]},
        {"tools": [{"function": {"name": SURROGATE_TEXT}}]},
        {"tool_choice": {"function": {"name": CONTROL_TEXT}}},
        {"response_format": {"type": "text", CONTROL_TEXT: 1}},
        {"chat_template_kwargs": {SURROGATE_TEXT: 1}},
        {"logit_bias": {SURROGATE_TEXT: "a"}},
        {"guided_regex": "(" + CONTROL_TEXT},
    ],
)
def test_error_escapes_and_shortens_the_text_that_it_quotes(scripted_v4, fields):
    body = {"messages": [{"role": "user", "content": "hello"}]} | fields
    response = scripted_v4.post("chat/completions", **body)
    assert response.status_code in (400, 404)
    assert len(response.content) < 1500

    error = response.json()["error"]
    assert error["message"].isprintable()
    assert str(error["param"]).isprintable()
