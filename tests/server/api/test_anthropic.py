"""Tests /v1/messages through the `anthropic` client, with scripted replies."""

import anthropic
import pytest

from tests.support.scripted import (
    MODEL,
    NUM_CACHED_TOKENS,
    failed_output,
    parse_named_events,
    run_scripted_server,
    write_deepseek_text_files,
)
from tests.support.tokenizers import render_dsml_calls

MAX_MODEL_LEN = 4096
QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {
    "name": "weather",
    "description": "Looks.",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CALL_WITHOUT_ARGUMENTS = ("weather", {})
CALLS = [("weather", {"city": 'Tromsø "N"', "days": [1, 2]}), CALL_WITHOUT_ARGUMENTS]
REPLY_WITH_CALLS = "Why?</think>Wait." + render_dsml_calls(*CALLS)
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Rain."}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # `dspark_block_size` marks V4's later releases, whose prompts word the reasoning effort differently.
    folder = write_deepseek_text_files(tmp_path_factory.mktemp("model"), dspark_block_size=5)
    with run_scripted_server(folder, MAX_MODEL_LEN) as server:
        yield server


def create_message(server, reply="", stream=False, **fields):
    """Returns the message for a scripted reply. For a stream, this is what the client assembles from the events."""
    server.set_replies(reply)
    fields = {"model": MODEL, "max_tokens": 1000, "messages": QUESTION} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def user_message(*blocks):
    return {"role": "user", "content": list(blocks)}


def text_block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("display", "visible_thinking"), [("summarized", "Why?"), ("omitted", "")])
def test_tool_round_trip(server, stream, display, visible_thinking):
    fields = {"tools": [TOOL], "system": "Be brief.", "thinking": {"type": "adaptive", "display": display}}
    message = create_message(server, REPLY_WITH_CALLS, stream, **fields)
    first_prompt = server.last_prompt
    prompt_len = len(server.last_request.prompt_token_ids)

    thinking, text, *tool_uses = message.content
    assert thinking.thinking == visible_thinking
    assert thinking.signature
    assert text.text == "Wait."
    assert [(tool_use.name, tool_use.input) for tool_use in tool_uses] == CALLS
    assert message.stop_reason == "tool_use"

    assert message.usage.input_tokens == prompt_len - NUM_CACHED_TOKENS
    assert message.usage.cache_read_input_tokens == NUM_CACHED_TOKENS
    assert message.usage.output_tokens == len(server.tokenizer.encode(REPLY_WITH_CALLS)) + 1
    token_count = server.anthropic.messages.count_tokens(model=MODEL, messages=QUESTION, **fields)
    assert token_count.input_tokens == prompt_len

    # The results arrive in reverse order, and the prompt must put them in the order of the calls.
    results = user_message(
        {"type": "tool_result", "tool_use_id": tool_uses[1].id, "content": [text_block("b"), text_block("c")]},
        {"type": "tool_result", "tool_use_id": tool_uses[0].id, "content": "a", "is_error": True},
        text_block("Go on."),
    )
    create_message(server, messages=[*QUESTION, {"role": "assistant", "content": message.content}, results], **fields)
    assistant_turn = f"{REPLY_WITH_CALLS}<｜end▁of▁sentence｜>"
    user_turn = "<｜User｜><tool_result>a</tool_result>\n\n<tool_result>b\n\nc</tool_result>\n\nGo on."
    assert server.last_prompt == f"{first_prompt}{assistant_turn}{user_turn}<｜Assistant｜><think>"


def test_prompt_matches_the_equivalent_chat_completion(server):
    create_message(server, system="Be brief.", tools=[TOOL], output_config={"effort": "max"})
    anthropic_prompt = server.last_prompt
    assert "Beyond maximum" in anthropic_prompt

    function = {"name": "weather", "description": "Looks.", "parameters": TOOL["input_schema"]}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    response = server.post(
        "chat/completions", messages=messages, tools=[{"function": function}], reasoning_effort="max"
    )
    assert response.status_code == 200
    assert server.last_prompt == anthropic_prompt


def test_event_order(server):
    server.set_replies("r</think>c" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS))
    response = server.post("messages", messages=QUESTION, max_tokens=500, tools=[TOOL], stream=True)
    message_start, *block_events, message_delta, message_stop = parse_named_events(response)

    def innermost_type(event):
        payload = event.get("content_block") or event.get("delta") or event
        return payload["type"]

    assert message_start["type"] == "message_start"
    assert [(event["index"], innermost_type(event)) for event in block_events] == [
        (0, "thinking"),
        (0, "thinking_delta"),
        (0, "signature_delta"),
        (0, "content_block_stop"),
        (1, "text"),
        (1, "text_delta"),
        (1, "content_block_stop"),
        (2, "tool_use"),
        (2, "input_json_delta"),
        (2, "content_block_stop"),
    ]
    assert message_delta["type"] == "message_delta"
    assert message_stop["type"] == "message_stop"


def test_claude_code_request_gets_the_same_prompt_whatever_its_billing_header(server):
    cache_control = {"cache_control": {"type": "ephemeral"}}
    prompts = []
    for version in ("2.1.1; cch=aaaaa", "2.1.1; cch=bbbbb"):
        server.set_replies("</think>Hello")
        with server.anthropic.beta.messages.stream(
            model=MODEL,
            max_tokens=32000,
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
            system=[
                text_block(f"x-anthropic-billing-header: cc_version={version};"),
                text_block("Code.") | cache_control,
            ],
            messages=[
                user_message(text_block("<system-reminder>a</system-reminder>"), text_block("hi") | cache_control)
            ],
            tools=[TOOL | cache_control | {"eager_input_streaming": True}],
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31999},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_body={"temperature": 1},
        ) as stream:
            assert stream.get_final_text() == "Hello"
        prompts.append(server.last_prompt)

    assert prompts[0] == prompts[1]
    assert prompts[0].startswith("<｜begin▁of▁sentence｜>Code.\n\n## Tools")
    # The requested 32,000 tokens are lowered to what fits in the context.
    assert server.last_sampling_params.max_tokens == MAX_MODEL_LEN - len(server.last_request.prompt_token_ids)


NEARLY_FULL_CONTEXT = [{"role": "user", "content": "x" * (MAX_MODEL_LEN - 5)}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "fields", "texts", "stop_reason", "stop_sequence"),
    [
        ("xyz", {}, ["xyz"], "end_turn", None),
        ("", {}, [], "end_turn", None),
        ("xyz", {"max_tokens": 2}, ["xy"], "max_tokens", None),
        ("xyz", {"stop_sequences": ["q", "z"]}, ["xy"], "stop_sequence", "z"),
        ("xyz", {"messages": NEARLY_FULL_CONTEXT}, ["x"], "model_context_window_exceeded", None),
    ],
)
def test_stop_reasons(server, stream, reply, fields, texts, stop_reason, stop_sequence):
    message = create_message(server, reply, stream, thinking={"type": "disabled"}, **fields)
    assert [block.text for block in message.content] == texts
    assert message.stop_reason == stop_reason
    assert message.stop_sequence == stop_sequence


def test_truncated_tool_call_is_left_out(server):
    text_before_cut, _, _ = REPLY_WITH_CALLS.partition("ø")
    max_tokens = len(server.tokenizer.encode(text_before_cut))
    message = create_message(server, REPLY_WITH_CALLS, tools=[TOOL], max_tokens=max_tokens)
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.stop_reason == "max_tokens"


def test_deferred_tool_is_described_in_the_result_that_finds_it(server):
    search = create_message(server, "</think>" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS), tools=[TOOL])
    first_prompt = server.last_prompt

    deferred_tool = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    messages = [*QUESTION, {"role": "assistant", "content": search.content}, user_message(result)]
    create_message(server, messages=messages, tools=[deferred_tool, TOOL], tool_choice={"type": "any"})

    assert server.last_prompt.startswith(first_prompt)
    assert '<tool_result>{"name": "later", "parameters": {"type": "object"}}</tool_result>' in server.last_prompt
    assert "later" in server.last_grammar


def test_final_assistant_message_is_continued(server):
    message = create_message(server, "ny", messages=[*QUESTION, {"role": "assistant", "content": "Sun"}])
    assert server.last_prompt.endswith("<think></think>Sun")
    assert [block.text for block in message.content] == ["ny"]


@pytest.mark.parametrize(
    ("tool_choice", "calls_rule"), [({"type": "any"}, "call+"), ({"type": "tool", "name": "weather"}, "call ")]
)
def test_forced_tool_choice_becomes_a_grammar(server, tool_choice, calls_rule):
    create_message(server, tools=[TOOL], tool_choice=tool_choice)
    assert f'"tool_calls>" {calls_rule}' in server.last_grammar


def test_parallel_tool_use_can_be_disabled(server):
    tool_choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = create_message(server, REPLY_WITH_CALLS, tools=[TOOL], tool_choice=tool_choice)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]


def test_output_format_reaches_the_prompt_and_the_grammar(server):
    output_config = {"format": {"type": "json_schema", "schema": {"const": 71}}}
    create_message(server, tools=[TOOL], tool_choice={"type": "none"}, output_config=output_config)
    assert "71" in server.last_grammar
    assert '{"const": 71}' in server.last_prompt
    assert "## Tools" not in server.last_prompt


def test_thinking_budget_and_sampling_params_reach_the_engine(server):
    thinking = {"type": "enabled", "budget_tokens": 77}
    create_message(server, thinking=thinking, extra_body={"top_k": 3, "temperature": 0.5})
    assert server.last_request.constraints.thinking_token_budget == 77
    assert server.last_sampling_params.top_k == 3
    assert server.last_sampling_params.temperature == 0.5


def with_block(block):
    """Returns the fields of a request whose only message has this one block."""
    return {"messages": [user_message(block)]}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * MAX_MODEL_LEN}]}, "prompt is too long"),
        ({"messages": [{"role": "user"}]}, "content is missing"),
        (with_block({"type": "document", "source": {"type": "text"}}), "content[0].source.data"),
        (with_block({"type": "tool_use", "id": "a", "name": "f", "input": {}}), "tool_use"),
        (with_block(DOCUMENT | {"citations": {"enabled": True}}), "citations"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"temperature": float("nan")}, "temperature"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type is invalid"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"output_config": {"effort": "some"}}, "output_config.effort"),
        ({"container": "a"}, "container"),
    ],
)
def test_invalid_request_gets_an_error_in_anthropics_shape(server, fields, expected_text):
    body = {"messages": QUESTION, "max_tokens": 5} | fields
    response = server.post("messages", **body)
    assert response.status_code == 400
    assert response.json()["type"] == "error"
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert expected_text in response.json()["error"]["message"]


def test_document_title_and_context_come_before_its_text(server):
    document = DOCUMENT | {"title": "Oslo", "context": "A forecast.", "citations": {"enabled": False}}
    create_message(server, messages=[user_message(document)])
    assert "<｜User｜>Oslo\n\nA forecast.\n\nRain.<｜Assistant｜>" in server.last_prompt


def test_client_raises_the_matching_exceptions(server):
    with pytest.raises(anthropic.NotFoundError) as raised:
        create_message(server, model="other")
    assert raised.value.body["error"]["type"] == "not_found_error"

    with pytest.raises(anthropic.APIStatusError, match="too costly"):
        create_message(server, failed_output("too costly"), stream=True)
