"""/v1/messages, through the `anthropic` client, on scripted replies."""

import anthropic
import pytest

from rorqual.scheduler.messages import EngineCoreOutput
from rorqual.server.http import responses as delivery
from tests.support.scripted import (
    MODEL,
    NUM_CACHED_TOKENS,
    parse_named_events,
    run_scripted_server,
    write_deepseek_text_files,
)
from tests.support.tokenizers import render_dsml_calls

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {
    "name": "weather",
    "description": "Looks.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CALLS = [("weather", {"city": 'Tromsø "N"', "days": [1, 2]}), ("weather", {})]
SCRIPT = "Why?</think>Wait." + render_dsml_calls(*CALLS)
CONTEXT = 4096
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Rain."}}

whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(
        write_deepseek_text_files(tmp_path_factory.mktemp("model"), dspark_block_size=5), CONTEXT
    ) as server:
        yield server


def ask(server, script="", stream=False, **options):
    server.set_replies(script)
    options = {"model": MODEL, "max_tokens": 1000, "messages": QUESTION} | options
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


@whole_and_streamed
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip(server, stream, display):
    options = {"tools": [TOOL], "system": "Be brief.", "thinking": {"type": "adaptive", "display": display}}
    message = ask(server, SCRIPT, stream, **options)
    first_prompt, prompt_tokens = server.last_prompt, len(server.received_requests[-1].prompt_token_ids)
    thinking, text, *uses = message.content

    assert (thinking.thinking, text.text, message.stop_reason) == ("Why?" * (display != "omitted"), "Wait.", "tool_use")
    assert [(use.name, use.input) for use in uses] == CALLS and thinking.signature
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (prompt_tokens - NUM_CACHED_TOKENS, NUM_CACHED_TOKENS)
    assert usage.output_tokens == len(server.tokenizer.encode(SCRIPT)) + 1
    assert (
        server.anthropic.messages.count_tokens(model=MODEL, messages=QUESTION, **options).input_tokens == prompt_tokens
    )

    results = [
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": [{"type": "text", "text": t} for t in "bc"]},
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "a", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    ask(server, messages=history, **options)
    turn = "<｜User｜><tool_result>a</tool_result>\n\n<tool_result>b\n\nc</tool_result>\n\nGo on."
    assert server.last_prompt == f"{first_prompt}{SCRIPT}<｜end▁of▁sentence｜>{turn}<｜Assistant｜><think>"


def test_the_prompt_is_that_of_the_same_chat(server):
    ask(server, system="Be brief.", tools=[TOOL], output_config={"effort": "max"})
    theirs, function = (
        server.last_prompt,
        {"name": "weather", "description": "Looks.", "parameters": TOOL["input_schema"]},
    )
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    server.post("chat/completions", messages=messages, tools=[{"function": function}], reasoning_effort="max")
    assert theirs == server.last_prompt and "Beyond maximum" in theirs


def test_the_order_of_events(server):
    server.set_replies("r</think>c" + render_dsml_calls(CALLS[1]))
    events = parse_named_events(server.post("messages", messages=QUESTION, max_tokens=500, tools=[TOOL], stream=True))
    blocks = [
        (0, "thinking", ["thinking_delta", "signature_delta"]),
        (1, "text", ["text_delta"]),
        (2, "tool_use", ["input_json_delta"]),
    ]
    expected = [(index, step) for index, kind, deltas in blocks for step in (kind, *deltas, "content_block_stop")]
    start, *middle, delta, stop = events
    assert [(it["index"], (it.get("content_block") or it.get("delta") or it)["type"]) for it in middle] == expected
    assert [it["type"] for it in (start, delta, stop)] == ["message_start", "message_delta", "message_stop"]


def test_a_request_like_claude_codes(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    prompts = []
    for build in "2.1.1; cch=aaaaa", "2.1.1; cch=bbbbb":
        server.set_replies("</think>Hello")
        with server.anthropic.beta.messages.stream(
            model=MODEL,
            max_tokens=32000,
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version={build};"},
                {"type": "text", "text": "Code.", **cached},
            ],
            messages=[
                {
                    "role": "user",
                    "content": [
                        {"type": "text", "text": "<system-reminder>a</system-reminder>"},
                        {"type": "text", "text": "hi", **cached},
                    ],
                }
            ],
            tools=[TOOL | cached | {"eager_input_streaming": True}],
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31999},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_body={"temperature": 1},
        ) as stream:
            assert stream.get_final_text() == "Hello"
        prompts.append(server.last_prompt)
    assert prompts[0] == prompts[1] and prompts[0].startswith("<｜begin▁of▁sentence｜>Code.\n\n## Tools")
    assert server.last_sampling_params.max_tokens == CONTEXT - len(server.received_requests[-1].prompt_token_ids)


@whole_and_streamed
def test_stop_reasons(server, stream):
    def ending(script, **options):
        message = ask(server, script, stream, thinking={"type": "disabled"}, **options)
        return [block.text for block in message.content], message.stop_reason, message.stop_sequence

    assert ending("xyz") == (["xyz"], "end_turn", None)
    assert ending("") == ([], "end_turn", None)
    assert ending("xyz", max_tokens=2) == (["xy"], "max_tokens", None)
    assert ending("xyz", stop_sequences=["q", "z"]) == (["xy"], "stop_sequence", "z")
    nearly_full = [{"role": "user", "content": "x" * (CONTEXT - 5)}]
    assert ending("xyz", messages=nearly_full) == (["x"], "model_context_window_exceeded", None)


def test_a_call_that_is_cut_off_is_left_out(server):
    message = ask(server, SCRIPT, tools=[TOOL], max_tokens=len(server.tokenizer.encode(SCRIPT.partition("ø")[0])))
    assert ([block.type for block in message.content], message.stop_reason) == (["thinking", "text"], "max_tokens")


def test_a_deferred_tool_is_described_where_it_is_found(server):
    later = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}
    search = ask(server, "</think>" + render_dsml_calls(CALLS[1]), tools=[TOOL])
    first_prompt = server.last_prompt
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    history = [*QUESTION, {"role": "assistant", "content": search.content}, {"role": "user", "content": [found]}]
    ask(server, messages=history, tools=[later, TOOL], tool_choice={"type": "any"})
    assert server.last_prompt.startswith(first_prompt) and "later" in server.last_grammar
    assert '<tool_result>{"name": "later", "parameters": {"type": "object"}}</tool_result>' in server.last_prompt


def test_a_last_message_of_the_assistants_is_continued(server):
    message = ask(server, "ny", messages=[*QUESTION, {"role": "assistant", "content": "Sun"}])
    assert ([block.text for block in message.content], server.last_prompt[-18:]) == (["ny"], "<think></think>Sun")


def test_choices_formats_and_budgets_reach_the_engine(server):
    for choice, signs in ({"type": "any"}, "call+"), ({"type": "tool", "name": "weather"}, "call "):
        ask(server, tools=[TOOL], tool_choice=choice)
        assert f'"tool_calls>" {signs}' in server.last_grammar
    one = ask(server, SCRIPT, tools=[TOOL], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in one.content] == ["thinking", "text", "tool_use"]
    ask(
        server,
        tools=[TOOL],
        tool_choice={"type": "none"},
        output_config={"format": {"type": "json_schema", "schema": {"const": 71}}},
    )
    assert (
        "71" in server.last_grammar and "## Tools" not in server.last_prompt and '{"const": 71}' in server.last_prompt
    )
    ask(server, thinking={"type": "enabled", "budget_tokens": 77}, extra_body={"top_k": 3, "temperature": 0.5})
    assert (
        server.received_requests[-1].constraints.thinking_token_budget,
        server.last_sampling_params.top_k,
        server.last_sampling_params.temperature,
    ) == (77, 3, 0.5)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "prompt is too long"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "x"}}]}]},
            "not images",
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "document", "source": {"type": "base64", "data": ""}}]}
                ]
            },
            "content[0].source.type",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}]},
            "tool_use",
        ),
        ({"messages": [{"role": "user", "content": [DOCUMENT | {"citations": {"enabled": True}}]}]}, "citations"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"temperature": float("nan")}, "temperature"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type is invalid"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"output_config": {"task_budget": 1}}, "output_config.task_budget"),
        ({"container": "a"}, "container"),
    ],
)
def test_a_refusal_has_anthropics_shape(server, fields, words):
    response = server.post("messages", **{"messages": QUESTION, "max_tokens": 5} | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_a_documents_title_and_context_come_before_its_text(server):
    document = DOCUMENT | {"title": "Oslo", "context": "A forecast.", "citations": {"enabled": False}}
    ask(server, messages=[{"role": "user", "content": [document]}])
    assert "<｜User｜>Oslo\n\nA forecast.\n\nRain.<｜Assistant｜>" in server.last_prompt


def test_the_client_understands_errors(server):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        ask(server, model="other")
    assert refusal.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.APIStatusError, match="too costly"):
        ask(server, EngineCoreOutput(0, [], "error", error="too costly"), stream=True)


@pytest.mark.parametrize(("route", "sign"), [("messages", "event: ping"), ("responses", ": waiting")])
def test_a_silent_stream_is_kept_alive(server, monkeypatch, route, sign):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_INTERVAL_S", 0.01)
    server.set_replies(EngineCoreOutput(0, [5]))  # and then nothing
    body = {"messages": QUESTION, "max_tokens": 5} if route == "messages" else {"input": "a"}
    with server.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as stream:
        assert sign in stream.iter_lines()
