"""Tests /v1/responses through the `openai` client, with scripted replies."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import MODEL, NUM_CACHED_TOKENS, failed_output, parse_named_events
from tests.support.tokenizers import render_dsml_calls, render_hermes_calls

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {
    "type": "function",
    "name": "weather",
    "description": "Looks.",
    "strict": False,
    "parameters": {"type": "object"},
}
NAMED_TOOL = {"type": "function", "name": "weather"}
CALL_WITHOUT_ARGUMENTS = ("weather", {})
CALLS = [("weather", {"city": 'Tromsø "N"', "days": [1, 2]}), CALL_WITHOUT_ARGUMENTS]
REPLY_WITH_CALLS = "Why?</think>Wait." + render_dsml_calls(*CALLS, version="v4.1")
EOS_TEXT = "<｜end▁of▁sentence｜>"


@pytest.fixture
def server(scripted_v41):
    return scripted_v41


def create_response(server, reply="", stream=False, **fields):
    """Returns the response for a scripted reply. For a stream, it checks that the events add up to that response."""
    server.set_replies(reply)
    fields = {"model": MODEL, "input": QUESTION} | fields
    if not stream:
        return server.openai.responses.create(**fields)

    with server.openai.responses.stream(**fields) as stream_events:
        *events, final_event = stream_events
    response = final_event.response
    done_item_ids = [event.item.id for event in events if event.type == "response.output_item.done"]
    text_deltas = [event.delta for event in events if event.type == "response.output_text.delta"]

    assert final_event.type == f"response.{response.status}"
    assert done_item_ids == [item.id for item in response.output]
    assert "".join(text_deltas) == response.output_text
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("omitted_reasoning_field", ["content", "encrypted_content"])
def test_tool_round_trip(server, stream, omitted_reasoning_field):
    fields = {"tools": [TOOL], "instructions": "Be brief.", "include": ["reasoning.encrypted_content"], "store": False}
    response = create_response(server, REPLY_WITH_CALLS, stream, **fields)
    first_prompt = server.last_prompt

    reasoning, message, *calls = response.output
    assert reasoning.content[0].text == "Why?"
    assert response.output_text == "Wait."
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert response.status == "completed"

    assert response.usage.input_tokens == len(server.last_request.prompt_token_ids)
    assert response.usage.input_tokens_details.cached_tokens == NUM_CACHED_TOKENS
    assert response.usage.output_tokens == len(server.tokenizer.encode(REPLY_WITH_CALLS)) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == 4

    # The outputs arrive in reverse order, and the prompt must put them in the order of the calls.
    items = [
        *QUESTION,
        reasoning.model_dump(exclude={omitted_reasoning_field}),
        message,
        *calls,
        {"type": "function_call_output", "call_id": calls[1].call_id, "output": "b"},
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "a"},
    ]
    create_response(server, input=items, **fields)
    user_turn = "<｜User｜><tool_result>a</tool_result>\n\n<tool_result>b</tool_result>"
    assert server.last_prompt == f"{first_prompt}{REPLY_WITH_CALLS}{EOS_TEXT}{user_turn}<｜Assistant｜><think>"


def test_event_order(server):
    server.set_replies("r</think>c" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS, version="v4.1"))
    events = parse_named_events(server.post("responses", input="a", tools=[TOOL], stream=True))

    assert [(event.get("output_index"), event["type"]) for event in events] == [
        (None, "response.created"),
        (None, "response.in_progress"),
        (0, "response.output_item.added"),
        (0, "response.content_part.added"),
        (0, "response.reasoning_text.delta"),
        (0, "response.reasoning_text.done"),
        (0, "response.content_part.done"),
        (0, "response.output_item.done"),
        (1, "response.output_item.added"),
        (1, "response.content_part.added"),
        (1, "response.output_text.delta"),
        (1, "response.output_text.done"),
        (1, "response.content_part.done"),
        (1, "response.output_item.done"),
        (2, "response.output_item.added"),
        (2, "response.function_call_arguments.delta"),
        (2, "response.function_call_arguments.done"),
        (2, "response.output_item.done"),
        (None, "response.completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


@pytest.mark.parametrize("stream", [False, True])
def test_codex_request_with_custom_and_namespaced_tools(server, stream):
    patch_tool = {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edits.",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: patch"},
    }
    namespace = {"type": "namespace", "name": "mcp__maps__", "description": "Maps.", "tools": [TOOL]}
    fields = {
        "tools": [TOOL, patch_tool, namespace, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "store": False,
        "instructions": "Code.",
        "reasoning": {"effort": "xhigh", "summary": "auto"},
        "prompt_cache_key": "a",
        "extra_body": {"client_metadata": {}},
    }
    messages = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": role}]}
        for role in ("developer", "user")
    ]
    patch = "*** Begin Patch\n+a < b\n*** End Patch"
    calls = [("apply_patch", {"input": patch}), ("mcp__maps__::weather", {"a": 1})]
    reply = "</think>" + render_dsml_calls(*calls, version="v4.1")
    response = create_response(server, reply, stream, input=messages, **fields)

    first_prompt = server.last_prompt
    assert "start: patch" in first_prompt
    assert "Maps.\\nLooks." in first_prompt
    assert "web_search" not in first_prompt
    assert first_prompt.endswith("<｜System｜>developer<｜User｜>user<｜Assistant｜><think>")
    assert [tool.type for tool in response.tools] == ["function", "custom", "namespace"]

    patch_call, weather_call = response.output
    assert patch_call.type == "custom_tool_call"
    assert patch_call.name == "apply_patch"
    assert patch_call.input == patch
    assert weather_call.type == "function_call"
    assert weather_call.namespace == "mcp__maps__"
    assert weather_call.name == "weather"
    assert weather_call.arguments == '{"a": 1}'

    patch_output = {
        "type": "custom_tool_call_output",
        "call_id": patch_call.call_id,
        "output": [{"type": "input_text", "text": "ok"}],
    }
    create_response(server, input=[*messages, patch_call, weather_call, patch_output], **fields)
    assert server.last_prompt.startswith(f"{first_prompt}{reply}{EOS_TEXT}<｜User｜><tool_result>ok</tool_result>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("cut_after", "expected_items"),
    [
        ("Wh", [("reasoning", "incomplete")]),
        ("Wai", [("reasoning", "completed"), ("message", "incomplete")]),
        ("Troms", [("reasoning", "completed"), ("message", "completed")]),  # The truncated call is left out.
    ],
)
def test_truncated_response_is_incomplete(server, stream, cut_after, expected_items):
    cut = REPLY_WITH_CALLS.index(cut_after) + len(cut_after)
    max_tokens = len(server.tokenizer.encode(REPLY_WITH_CALLS[:cut]))
    response = create_response(server, REPLY_WITH_CALLS, stream, tools=[TOOL], max_output_tokens=max_tokens)

    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [(item.type, item.status) for item in response.output] == expected_items


def test_text_format_effort_and_temperature_reach_the_engine(server):
    class Weather(BaseModel):
        degrees: int

    server.set_replies('{"degrees": -3}')
    response = server.openai.responses.parse(
        model=MODEL, input="a", text_format=Weather, reasoning={"effort": "none"}, temperature=0.5
    )
    assert response.output_parsed == Weather(degrees=-3)
    assert response.temperature == 0.5
    assert server.last_sampling_params.temperature == 0.5
    assert "degrees" in server.last_grammar
    assert server.last_prompt.endswith("</think>")


@pytest.mark.parametrize(
    "tool_choice", ["required", NAMED_TOOL, {"type": "allowed_tools", "mode": "required", "tools": [NAMED_TOOL]}]
)
def test_forced_tool_choice_becomes_a_grammar(server, tool_choice):
    create_response(server, tools=[TOOL], tool_choice=tool_choice)
    assert server.last_grammar.startswith("start: calls")


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_cover_only_the_output_text(server, stream):
    reply = "r</think>x\né" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS, version="v4.1")
    response = create_response(
        server, reply, stream, tools=[TOOL], top_logprobs=1, include=["message.output_text.logprobs"]
    )
    assert response.output_text == "x\né"

    _, message, _ = response.output
    logprobs = message.content[0].logprobs
    assert b"".join(bytes(position.bytes) for position in logprobs).decode() == response.output_text
    assert {len(position.top_logprobs) for position in logprobs} == {1}


@pytest.mark.parametrize("stream", [False, True])
def test_each_message_has_the_logprobs_of_all_its_text(scripted_llama, stream):
    # The final "<" could begin a tag, so the parser holds it back until the reply ends.
    reply = "x" + render_hermes_calls(CALL_WITHOUT_ARGUMENTS).lstrip() + "y <"
    response = create_response(scripted_llama, reply, stream, tools=[TOOL], include=["message.output_text.logprobs"])

    texts = []
    for item in response.output:
        if item.type == "message":
            texts.append("".join(position.token for position in item.content[0].logprobs))
    assert texts == ["x", "y <"]


def test_stream_tells_codex_that_its_usage_includes_earlier_reasoning(server):
    assert server.post("responses", input="a", stream=True).headers["x-reasoning-included"] == "true"


def test_failure_ends_the_stream_with_a_failed_response(server):
    response = create_response(server, failed_output("too costly"), stream=True)
    assert response.status == "failed"
    assert response.error.message == "too costly"


def test_unpaired_surrogate_can_be_echoed(server):
    metadata = {"a": "\ud83d"}
    assert server.post("responses", input="a", metadata=metadata).json()["metadata"] == metadata


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("background", True),
        ("prompt", {"id": "a"}),
        ("truncation", "auto"),
        ("input", []),
        ("input", "\ud83d"),
        ("input", [{"type": "item_reference", "id": "a"}]),
        ("tools", [{"name": "weather"}]),
        ("tools", [{"type": "function", "function": {"name": "weather"}}]),
        ("tool_choice", {"type": "function", "name": "other"}),
        ("text", {"format": {"type": "json_schema", "name": "a", "schema": {"type": "x"}}}),
        ("reasoning", {"effort": "some"}),
        ("max_output_tokens", 0),
        ("max_output_tokens", 10**6),
        ("top_logprobs", 21),
        ("top_p", float("nan")),
    ],
)
def test_unsupported_request_is_rejected_with_the_name_of_its_field(server, field, value):
    body = {"input": "a", field: value}
    response = server.post("responses", **body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field
    assert field in response.json()["error"]["message"]


def test_client_raises_the_matching_exception(server):
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        create_response(server, previous_response_id="resp_1")
