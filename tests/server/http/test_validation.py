"""An odd request gets a 400 that names its field, and disturbs nobody."""

import json
import math

import pytest

from tests.support.servers import MAX_MODEL_LEN

NAN, INF = math.nan, math.inf
EITHER_ROUTE = {
    "temperature": [NAN, INF, -1, 1e39, "hot", True],
    "top_p": [NAN, 0, 1.5],
    "min_p": [NAN, -0.1, 2],
    "top_k": [-2, 1.5, 2**70],
    "repetition_penalty": [NAN, 0, INF, 1e-40],
    "presence_penalty": [NAN, -INF, 3],
    "frequency_penalty": [NAN, -3],
    "logit_bias": [{"1": NAN}, {"1": 101}, {"x": 1}, {"-1": 1}, {"320": 1}, {"\ud83d": "a"}, [1]],
    "seed": [2**64, 0.5],
    "n": [0, 129],
    "max_tokens": [0, -1, MAX_MODEL_LEN, 2**70],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [1], ["a"] * 1000],
    "stop_token_ids": [[320], [-1], "a"],
    "prompt_logprobs": [-1, 21],
    "cache_salt": ["", "\ud83d"],
    "stream": ["yes"],
    "response_format": [{"type": "yaml"}, {"type": "json_schema"}],
    "best_of": [2],
    "temprature": [0],
}
COMPLETIONS = {
    "prompt": ["", [], [[]], ["a", ""], [320], [-1], [2**70], [1, "a"], [1.5], "\ud83d", "a" * MAX_MODEL_LEN, None, 7],
    "logprobs": [-1, 21],
    "suffix": ["end"],
}
CHAT = {
    "messages": [
        [],
        None,
        "hello",
        [{"role": "user"}],
        [{"role": "pirate", "content": "a"}],
        [{"role": "user", "content": "\ud83d"}],
        [{"role": "user", "content": "a" * MAX_MODEL_LEN}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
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
VALID = {
    "completions": {"prompt": "hello", "max_tokens": 16},
    "chat/completions": {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 16, "logprobs": True},
}


def test_odd_requests_are_refused_while_a_stream_goes_on(server):
    def tokens(lines):
        chunks = [json.loads(next(lines).removeprefix("data: ")) for _ in range(3)]
        return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

    steady = {"prompt": "steady", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    seen = []
    with server.http.stream("POST", "/v1/completions", json=steady | {"max_tokens": 100_000, "stream": True}) as stream:
        lines = filter(None, stream.iter_lines())
        for route, own in (("completions", COMPLETIONS), ("chat/completions", CHAT)):
            for field, values in (EITHER_ROUTE | own).items():
                for value in values:
                    response = server.post(route, **VALID[route] | {field: value})
                    assert response.status_code == 400, (route, field, value)
                    error = response.json()["error"]
                    assert error["param"] == field, (route, value, error)
                    assert field in error["message"] or "the prompt" in error["message"]
                seen += tokens(lines)
    assert seen == server.post("completions", **steady, max_tokens=len(seen)).json()["choices"][0]["token_ids"]
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-40},
        {"temperature": 100, "min_p": 1e-300},
        {"top_p": 1e-300},
        {"min_p": 1, "top_k": 2**31 - 1},
        {"repetition_penalty": 0.01, "temperature": 1e-5, "seed": -(2**63)},
        {"logit_bias": dict.fromkeys(range(320), -100), "logprobs": 20},
    ],
    ids=lambda extreme: "+".join(extreme),
)
def test_extreme_but_valid_values_are_served(server, extreme):
    answer = server.post("completions", prompt="hello", ignore_eos=True, **extreme).json()
    assert answer["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("content", "kind", "reason"),
    [
        (b'{"prompt": "a",}', "application/json", "not valid JSON"),
        (b"[1]", "application/json", "must be a JSON object"),
        (b"", "application/json", "must be a JSON object"),
        (b'{"prompt": "a"}', "application/x-www-form-urlencoded", "Content-Type"),
        (b'{"prompt": "\xff"}', "application/json", "byte 12 is not UTF-8"),
        (b"[" * 100_000, "application/json", "body"),
    ],
    ids=range(6),
)
def test_a_body_that_is_not_a_json_object(server, content, kind, reason):
    response = server.http.post("/v1/completions", content=content, headers={"content-type": kind})
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_an_error_points_inside_its_field(server):
    messages = [{"role": "user", "content": "a"}, {"role": "user", "content": [{"type": "image_url"}]}]
    message = server.post("chat/completions", messages=messages).json()["error"]["message"]
    assert message.startswith("messages[1].content[0] is invalid") and "not images" in message
    messages[1]["content"] = [{"type": "text", "text": 5}]
    message = server.post("chat/completions", messages=messages).json()["error"]["message"]
    assert message.startswith("messages[1].content[0].text is invalid")
