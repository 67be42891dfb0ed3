"""/v1/responses, through the `openai` client, on scripted replies."""

import json

import openai
import pytest
from pydantic import BaseModel

from rorqual.scheduler.messages import EngineCoreOutput
from tests.support.scripted import (
    MODEL,
    NUM_CACHED_TOKENS,
    parse_named_events,
    run_scripted_server,
    write_deepseek_text_files,
)
from tests.support.tokenizers import render_dsml_calls, render_hermes_calls, write_tokenizer

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {
    "type": "function",
    "name": "weather",
    "description": "Looks.",
    "strict": False,
    "parameters": {"type": "object"},
}
CALLS = [("weather", {"city": 'Tromsø "N"', "days": [1, 2]}), ("weather", {})]
SCRIPT = "Why?</think>Wait." + render_dsml_calls(*CALLS, version="v4.1")
END = "<｜end▁of▁sentence｜>"

whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model"), "v4.1")) as server:
        yield server


def ask(server, script="", stream=False, **options):
    server.set_replies(script)
    options = {"model": MODEL, "input": QUESTION} | options
    if not stream:
        return server.openai.responses.create(**options)
    with server.openai.responses.stream(**options) as events:
        *earlier, last = events
    assert [event.item.id for event in earlier if event.type == "response.output_item.done"] == [
        item.id for item in last.response.output
    ]
    assert (
        "".join(event.delta for event in earlier if event.type == "response.output_text.delta")
        == last.response.output_text
    )
    assert last.type == f"response.{last.response.status}"
    return last.response


@whole_and_streamed
@pytest.mark.parametrize("left_out", ["content", "encrypted_content"])
def test_a_tool_round_trip(server, stream, left_out):
    options = {"tools": [TOOL], "instructions": "Be brief.", "include": ["reasoning.encrypted_content"], "store": False}
    response = ask(server, SCRIPT, stream, **options)
    first_prompt, usage = server.last_prompt, response.usage
    reasoning, message, *calls = response.output

    assert (reasoning.content[0].text, response.output_text, response.status) == ("Why?", "Wait.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        len(server.received_requests[-1].prompt_token_ids),
        NUM_CACHED_TOKENS,
    )
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (
        len(server.tokenizer.encode(SCRIPT)) + 1,
        4,
    )

    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, "ab", strict=True)
    ]
    ask(
        server,
        input=[*QUESTION, reasoning.model_dump(exclude={left_out}), message, *calls, *reversed(outputs)],
        **options,
    )
    turn = "<｜User｜><tool_result>a</tool_result>\n\n<tool_result>b</tool_result>"
    assert server.last_prompt == f"{first_prompt}{SCRIPT}{END}{turn}<｜Assistant｜><think>"


def test_the_order_of_events(server):
    server.set_replies("r</think>c" + render_dsml_calls(CALLS[1], version="v4.1"))
    events = parse_named_events(server.post("responses", input="a", tools=[TOOL], stream=True))
    steps = {
        "reasoning_text": ["content_part.added", "{}.delta", "{}.done", "content_part.done"],
        "output_text": ["content_part.added", "{}.delta", "{}.done", "content_part.done"],
        "function_call_arguments": ["{}.delta", "{}.done"],
    }
    items = [
        (n, step.format(kind))
        for n, (kind, inner) in enumerate(steps.items())
        for step in ("output_item.added", *inner, "output_item.done")
    ]
    expected = [(None, "created"), (None, "in_progress"), *items, (None, "completed")]
    assert [(event.get("output_index"), event["type"].removeprefix("response.")) for event in events] == expected
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


@whole_and_streamed
def test_a_request_like_codexs(server, stream):
    patch = "*** Begin Patch\n+a < b\n*** End Patch"
    tools = [
        TOOL,
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: patch"},
        },
        {"type": "namespace", "name": "mcp__maps__", "description": "Maps.", "tools": [TOOL]},
        {"type": "web_search", "external_web_access": False},
    ]
    options = {
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "store": False,
        "instructions": "Code.",
    }
    options |= {
        "reasoning": {"effort": "xhigh", "summary": "auto"},
        "prompt_cache_key": "a",
        "extra_body": {"client_metadata": {}},
    }
    input = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": role}]}
        for role in ("developer", "user")
    ]
    script = "</think>" + render_dsml_calls(
        ("apply_patch", {"input": patch}), ("mcp__maps__weather", {"a": 1}), version="v4.1"
    )
    response = ask(server, script, stream, input=input, **options)
    first_prompt, (edit, look) = server.last_prompt, response.output

    assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "apply_patch", patch)
    assert (look.type, look.namespace, look.name, look.arguments) == (
        "function_call",
        "mcp__maps__",
        "weather",
        '{"a": 1}',
    )
    assert "start: patch" in first_prompt and "Maps.\\nLooks." in first_prompt and "web_search" not in first_prompt
    assert [tool.type for tool in response.tools] == ["function", "custom", "namespace"]
    assert first_prompt.endswith("<｜System｜>developer<｜User｜>user<｜Assistant｜><think>")

    done = {
        "type": "custom_tool_call_output",
        "call_id": edit.call_id,
        "output": [{"type": "input_text", "text": "ok"}],
    }
    ask(server, input=[*input, edit, look, done], **options)
    assert server.last_prompt.startswith(f"{first_prompt}{script}{END}<｜User｜><tool_result>ok</tool_result>")


@whole_and_streamed
def test_a_reply_that_is_cut_off_is_incomplete(server, stream):
    def cut(after):
        limit = len(server.tokenizer.encode(SCRIPT.partition(after)[0] + after))
        response = ask(server, SCRIPT, stream, tools=[TOOL], max_output_tokens=limit)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        return [(item.type, item.status) for item in response.output]

    assert cut("Wh") == [("reasoning", "incomplete")]
    assert cut("Wai") == [("reasoning", "completed"), ("message", "incomplete")]
    assert cut("Troms") == [("reasoning", "completed"), ("message", "completed")]


def test_formats_choices_and_efforts_reach_the_engine(server):
    class Weather(BaseModel):
        degrees: int

    server.set_replies('{"degrees": -3}')
    response = server.openai.responses.parse(
        model=MODEL, input="a", text_format=Weather, reasoning={"effort": "none"}, temperature=0.5
    )
    assert (response.output_parsed, response.temperature, server.last_sampling_params.temperature) == (
        Weather(degrees=-3),
        0.5,
        0.5,
    )
    assert "degrees" in server.last_grammar and server.last_prompt.endswith("</think>")
    named = {"type": "function", "name": "weather"}
    for choice in "required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        ask(server, tools=[TOOL], tool_choice=choice)
        assert server.last_grammar.startswith("start: calls")


@whole_and_streamed
def test_logprobs_are_those_of_the_text(server, stream):
    script = "r</think>x\né" + render_dsml_calls(CALLS[1], version="v4.1")
    response = ask(server, script, stream, tools=[TOOL], top_logprobs=1, include=["message.output_text.logprobs"])
    scores = response.output[1].content[0].logprobs
    assert bytes(byte for at in scores for byte in at.bytes).decode() == response.output_text == "x\né"
    assert {len(at.top_logprobs) for at in scores} == {1}


@whole_and_streamed
def test_each_message_has_the_logprobs_of_all_its_text(tmp_path, stream):
    """The last characters could begin a tag, so only the end of the reply releases them."""
    (write_tokenizer(tmp_path) / "config.json").write_text("{}")
    with run_scripted_server(tmp_path) as server:
        script = "x" + render_hermes_calls(CALLS[1]).lstrip() + "y <"
        response = ask(server, script, stream, tools=[TOOL], include=["message.output_text.logprobs"])
    texts = [item.content[0] for item in response.output if item.type == "message"]
    assert ["".join(at.token for at in text.logprobs) for text in texts] == ["x", "y <"]


def test_a_failure_ends_the_stream(server):
    response = ask(server, EngineCoreOutput(0, [], "error", error="too costly"), stream=True)
    assert (response.status, response.error.message) == ("failed", "too costly")


def test_text_that_is_not_unicode_can_be_repeated(server):
    assert server.post("responses", input="a", metadata={"a": "\ud83d"}).json()["metadata"] == {"a": "\ud83d"}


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
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"type": "file_search", "vector_store_ids": []}]),
        ("tool_choice", {"type": "function", "name": "other"}),
        ("text", {"verbosity": "high"}),
        ("text", {"format": {"type": "json_schema", "name": "a", "schema": {"type": "x"}}}),
        ("reasoning", {"mode": "pro"}),
        ("max_output_tokens", 0),
        ("max_output_tokens", 10**6),
        ("top_logprobs", 21),
        ("top_p", float("nan")),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, field, value):
    response = server.post("responses", **{"input": "a", field: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field) and field in error["message"]


def test_the_client_understands_errors(server):
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        ask(server, previous_response_id="resp_1")
