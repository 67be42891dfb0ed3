"""Tests what the choices of a request share, and how the failure of one choice ends the request."""

import pytest

from tests.support.scripted import NUM_CACHED_TOKENS, failed_output, parse_named_events
from tests.support.servers import parse_events

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES_BY_ROUTE = {
    "completions": {"prompt": "Hi"},
    "chat/completions": {"messages": MESSAGES},
    "messages": {"messages": MESSAGES, "max_tokens": 16},
    "responses": {"input": "Hi"},
}


@pytest.fixture
def server(scripted_v4):
    scripted_v4.set_replies()
    return scripted_v4


@pytest.fixture(params=[False, True], ids=["in order", "last choice first"])
def either_choice_order(server, request, monkeypatch):
    monkeypatch.setattr(server, "plays_last_choice_first", request.param)


def find_first_entries(response, stream):
    """Returns the first entry of `choices` for each choice, in the order of their indices."""
    chunks = parse_events(response) if stream else [response.json()]
    entries = {}
    for chunk in chunks:
        for entry in chunk["choices"]:
            entries.setdefault(entry["index"], entry)
    return [entries[index] for index in sorted(entries)]


@pytest.mark.usefixtures("either_choice_order")
@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_gets_the_logprobs_of_its_prompt(server, stream):
    prompts = [[40, 41, 42], [50, 51, 52, 53]]
    server.set_replies("", "ab", "cde", "fg", "", "h")
    response = server.post(
        "completions",
        prompt=prompts,
        n=3,
        stream=stream,
        echo=True,
        logprobs=1,
        prompt_logprobs=1,
        return_tokens_as_token_ids=True,
    )

    entries = find_first_entries(response, stream)
    assert len(entries) == 6
    for index, entry in enumerate(entries):
        # The first token of a prompt has no logprob.
        prompt = prompts[index // 3]
        first_position, *later_positions = entry["prompt_logprobs"]
        assert first_position is None
        assert [list(position) for position in later_positions] == [[str(token_id)] for token_id in prompt[1:]]

        top_logprobs = entry["logprobs"]["top_logprobs"]
        assert top_logprobs[0] is None
        assert top_logprobs[1 : len(prompt)] == [{f"token_id:{token_id}": -1.0} for token_id in prompt[1:]]
        assert len(top_logprobs) == len(entry["logprobs"]["tokens"])


@pytest.mark.usefixtures("either_choice_order")
@pytest.mark.parametrize("stream", [False, True])
def test_chat_completion_gets_the_logprobs_of_its_prompt(server, stream):
    server.set_replies("", "ab", "cde")
    response = server.post("chat/completions", messages=MESSAGES, n=3, prompt_logprobs=0, stream=stream)
    first_chunk = parse_events(response)[0] if stream else response.json()
    assert len(first_chunk["prompt_logprobs"]) == len(server.last_request.prompt_token_ids)


@pytest.mark.usefixtures("either_choice_order")
def test_usage_counts_the_cached_tokens_of_each_prompt_once(server):
    body = {"prompt": ["first prompt", "second prompt"], "n": 3}
    usage = server.post("completions", **body).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 2 * NUM_CACHED_TOKENS}

    stream_options = {"include_usage": True, "continuous_usage_stats": True}
    response = server.post("completions", **body, stream=True, stream_options=stream_options)
    *_, last_token_chunk, usage_chunk = parse_events(response)
    assert last_token_chunk["usage"] == usage
    assert usage_chunk["usage"] == usage


@pytest.mark.parametrize("route", BODIES_BY_ROUTE)
def test_stream_merges_a_backlog_into_one_event(server, route, monkeypatch):
    # All the tokens arrive before the stream can write any of them.
    monkeypatch.setattr(server, "sends_all_steps_at_once", True)
    server.set_replies("1234567890")
    assert "1234567890" in server.post(route, **BODIES_BY_ROUTE[route], stream=True).text


@pytest.mark.parametrize("route", BODIES_BY_ROUTE)
def test_model_error_is_a_server_error(server, route):
    body = BODIES_BY_ROUTE[route]
    message = "the model's logits are not finite"
    failure = failed_output(message, is_model_error=True)
    server.set_replies(failure, failure, "fine")

    full = server.post(route, **body)
    assert full.status_code == 500
    assert full.json()["error"]["message"] == message
    assert full.json()["error"]["type"] == ("api_error" if route == "messages" else "InternalServerError")

    streamed = server.post(route, **body, stream=True)
    if route == "responses":
        assert parse_named_events(streamed)[-1]["response"]["error"] == {"code": "server_error", "message": message}
    elif route == "messages":
        assert parse_named_events(streamed)[-1] == full.json()
    else:
        assert parse_events(streamed)[-1] == full.json()

    assert server.post(route, **body).is_success


def test_model_error_is_reported_even_if_no_tokens_were_requested(server):
    server.set_replies(failed_output("not finite", is_model_error=True))
    assert server.post("completions", prompt="Hi", echo=True, logprobs=0, max_tokens=0).status_code == 500
