"""What the choices of a request have in common, and what one's failure does to the request."""

import pytest

from rorqual.scheduler.messages import EngineCoreOutput
from tests.support.scripted import NUM_CACHED_TOKENS, parse_named_events, run_scripted_server, write_deepseek_text_files
from tests.support.servers import parse_events

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "completions": {"prompt": "Hi"},
    "chat/completions": {"messages": MESSAGES},
    "messages": {"messages": MESSAGES, "max_tokens": 16},
    "responses": {"input": "Hi"},
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model"))) as server:
        yield server


@pytest.fixture(params=[False, True], ids=["in order", "last choice first"])
def server(running, request):
    running.plays_last_choice_first = request.param
    return running


def first_entries(response, stream):
    """Each choice's entry, or its first chunk, in the order of their indices."""
    chunks = parse_events(response) if stream else [response.json()]
    entries = {entry["index"]: entry for chunk in reversed(chunks) for entry in chunk["choices"]}
    return [entries[index] for index in sorted(entries)]


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_gets_its_prompts_scores(server, stream):
    prompts = [[40, 41, 42], [50, 51, 52, 53]]
    server.set_replies("", "ab", "cde", "fg", "", "h")
    options = {"echo": True, "logprobs": 1, "prompt_logprobs": 1, "return_tokens_as_token_ids": True}
    entries = first_entries(server.post("completions", prompt=prompts, n=3, stream=stream, **options), stream)
    assert len(entries) == 6
    for index, entry in enumerate(entries):
        prompt = prompts[index // 3]
        assert [at and list(at) for at in entry["prompt_logprobs"]] == [None, *([str(id)] for id in prompt[1:])]
        top = entry["logprobs"]["top_logprobs"]
        assert top[: len(prompt)] == [None, *({f"token_id:{id}": -1.0} for id in prompt[1:])]
        assert len(top) == len(entry["logprobs"]["tokens"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_gets_its_prompts_scores(server, stream):
    server.set_replies("", "ab", "cde")
    response = server.post("chat/completions", messages=MESSAGES, n=3, prompt_logprobs=0, stream=stream)
    first = parse_events(response)[0] if stream else response.json()
    assert len(first["prompt_logprobs"]) == len(server.received_requests[-1].prompt_token_ids)


def test_usage_counts_each_prompts_cached_tokens_once(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": ["first prompt", "second prompt"], "n": 3}
    usage = server.post("completions", **body).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 2 * NUM_CACHED_TOKENS}
    *_, before_last, last = parse_events(server.post("completions", **body, stream=True, stream_options=options))
    assert before_last["usage"] == last["usage"] == usage


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_gets_one_event_for_a_backlog(running, route, monkeypatch):
    """The tokens are in one report, so all of them arrive before the stream can write any."""
    monkeypatch.setattr(running, "sends_all_steps_at_once", True)
    running.set_replies("1234567890")
    assert "1234567890" in running.post(route, **BODIES[route], stream=True).text


@pytest.mark.parametrize("route", BODIES)
def test_a_fault_of_the_model_is_a_server_error(running, route):
    cause = "the model's logits are not finite"
    fault = EngineCoreOutput(0, [], "error", error=cause, is_model_error=True)
    running.set_replies(fault, fault, "fine")
    whole = running.post(route, **BODIES[route])
    assert whole.status_code == 500
    assert whole.json()["error"]["message"] == cause
    assert whole.json()["error"]["type"] == ("api_error" if route == "messages" else "InternalServerError")

    streamed = running.post(route, **BODIES[route], stream=True)
    if route == "responses":
        assert parse_named_events(streamed)[-1]["response"]["error"] == {"code": "server_error", "message": cause}
    else:
        assert (parse_named_events if route == "messages" else parse_events)(streamed)[-1] == whole.json()
    assert running.post(route, **BODIES[route]).is_success


def test_a_fault_in_scoring_a_prompt_is_not_hidden_by_the_token_limit(running):
    running.set_replies(EngineCoreOutput(0, [], "error", error="not finite", is_model_error=True))
    assert running.post("completions", prompt="Hi", echo=True, logprobs=0, max_tokens=0).status_code == 500
