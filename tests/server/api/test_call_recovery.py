"""Tests what each API sends, whole and streamed, when a DeepSeek model slips in its tool call markup.

In the markup here, `@` stands for the DSML token.
"""

import json
import re
from contextlib import suppress
from typing import NamedTuple

import pytest

from tests.support.scripted import parse_named_events

READ_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
SCHEMAS = {"read": READ_SCHEMA, "finish": {"type": "object"}, "run": {"type": "object", "properties": {"input": {}}}}
QUESTION = {"role": "user", "content": "Go."}


class Answer(NamedTuple):
    content: str
    calls: list  # These are (name, arguments) pairs.
    is_cut_off: bool = False


def parse_streamed_calls(calls):
    """Returns the calls that a client runs. It skips those with unclosed JSON, but takes no arguments for `{}`."""
    parsed = []
    for name, arguments in calls:
        assert name in (*SCHEMAS, "unknown")
        with suppress(ValueError):
            parsed.append((name, json.loads(arguments or "{}")))
    return parsed


def ask_chat(server, stream):
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
    body = {"messages": [QUESTION], "tools": tools, "stream": stream}
    response = server.http.post("/v1/chat/completions", json=body)
    if not stream:
        [choice] = response.json()["choices"]
        message = choice["message"]
        server.post("/v1/chat/completions", **body | {"messages": [QUESTION, message, QUESTION]}).raise_for_status()
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        return Answer(message["content"] or "", calls, choice["finish_reason"] == "length")

    choices = [json.loads(line[6:])["choices"][0] for line in response.text.split("\n") if line.startswith("data: {")]
    calls = {}
    for choice in choices:
        for call in choice["delta"].get("tool_calls", ()):
            calls.setdefault(call["index"], [call["function"].get("name"), ""])[1] += call["function"]["arguments"]
    content = "".join(choice["delta"].get("content", "") for choice in choices)
    return Answer(content, parse_streamed_calls(calls.values()), choices[-1]["finish_reason"] == "length")


def ask_messages(server, stream):
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    body = {"messages": [QUESTION], "tools": tools, "max_tokens": 1000, "stream": stream}
    response = server.http.post("/v1/messages", json=body)
    if not stream:
        blocks = response.json()["content"]
        history = [QUESTION, {"role": "assistant", "content": blocks}, QUESTION]
        server.post("/v1/messages", **body | {"messages": history}).raise_for_status()
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        content = "".join(block.get("text", "") for block in blocks)
        return Answer(content, calls, response.json()["stop_reason"] == "max_tokens")

    events = parse_named_events(response)
    calls = {}
    for event in events:
        if event.get("content_block", {}).get("type") == "tool_use":
            calls[event["index"]] = [event["content_block"]["name"], ""]
        elif "partial_json" in event.get("delta", {}):
            calls[event["index"]][1] += event["delta"]["partial_json"]
    content = "".join(event.get("delta", {}).get("text", "") for event in events)
    return Answer(content, parse_streamed_calls(calls.values()), events[-2]["delta"]["stop_reason"] == "max_tokens")


def ask_responses(server, stream):
    tools = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    body = {"input": [QUESTION], "tools": tools, "stream": stream}
    response = server.http.post("/v1/responses", json=body)
    if stream:
        events = parse_named_events(response)
        started_items = [event["item"] for event in events if event["type"] == "response.output_item.added"]
        assert {item["name"] for item in started_items if "name" in item} <= {*SCHEMAS, "unknown"}
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        final = events[-1]["response"]
        assert final["output"] == items
    else:
        final = response.json()
        items = final["output"]
        server.post("/v1/responses", **body | {"input": [QUESTION, *items, QUESTION]}).raise_for_status()

    calls = [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"]
    content = "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
    return Answer(content, calls, final["status"] == "incomplete")


def block(*calls):
    return f"\n\n<@tool_calls>\n{''.join(calls)}</@tool_calls>"


def invoke(name, body):
    return f'<@invoke name="{name}">\n{body}\n</@invoke>\n'


PATH_TAG = '<@parameter name="path" string="true">'
READ_A = invoke("read", PATH_TAG + "a.py</@parameter>")
READ_B = READ_A.replace("a.py", "b.py")
BAD_NAME = '<@invoke name="read\nNo, I should list it first.">\n</@invoke>\n'
# This call proves unreadable only after a stream has begun it.
BAD_BODY = invoke("read", PATH_TAG + "a.py</@parameter>\n5</@parameter>")
CALL_A = ("read", {"path": "a.py"})
CALL_B = ("read", {"path": "b.py"})

REPLIES = {
    "an unclosed parameter": (
        block(invoke("read", PATH_TAG + 'a.py\n<@parameter name="lines" string="false">5</@parameter>')),
        Answer("", [("read", {"path": "a.py", "lines": 5})]),
    ),
    "a self-closed call": (block('<@invoke name="finish"/>\n ', READ_A), Answer("", [("finish", {}), CALL_A])),
    "two blocks": (block(READ_A) + "\nAnd one more." + block(READ_B), Answer("And one more.", [CALL_A, CALL_B])),
    "a second end of the reasoning": ("It is 4.</think> Done.", Answer("It is 4. Done.", [])),
    "a wrapper": (
        block(invoke("read", '<@parameter name="arguments" string="false">{"path": "a.py"}</@parameter>')),
        Answer("", [CALL_A]),
    ),
    "a property named input": (
        block(invoke("run", '<@parameter name="input" string="false">{"a": 1}</@parameter>')),
        Answer("", [("run", {"input": {"a": 1}})]),
    ),
    "a JSON body": (invoke("read", '{"path": "a.py"}'), Answer("", [CALL_A])),
    "an unknown tool": (block(invoke("unknown", "")), Answer("", [("unknown", {})])),
    "a bad name": (block(BAD_NAME), Answer("", [], is_cut_off=True)),
    "prose as the body": (block(invoke("read", "a.py")), Answer("", [], is_cut_off=True)),
    "the end after a name": ('\n\n<@tool_calls>\n<@invoke name="read">', Answer("", [], is_cut_off=True)),
    "a bad name before a call": (block(BAD_NAME, READ_B), Answer("", [CALL_B], is_cut_off=True)),
    "a bad body before a call": (block(BAD_BODY, READ_B), Answer("", [CALL_B], is_cut_off=True)),
    "a bad body before text": (block(READ_B, BAD_BODY) + "Done.", Answer("Done.", [CALL_B], is_cut_off=True)),
}


@pytest.mark.parametrize("ask", [ask_chat, ask_messages, ask_responses])
@pytest.mark.parametrize("server_name", ["scripted_v4", "scripted_v41"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_gets_the_calls_that_the_model_meant_or_a_sign_that_one_is_missing(request, ask, server_name, stream):
    """Each whole answer is also sent back as history, which must be accepted."""
    server = request.getfixturevalue(server_name)
    for label, (markup, expected) in REPLIES.items():
        if server_name == "scripted_v41":
            markup = re.sub("@(tool_)?", "@ ", markup)
        server.set_replies("Hm.</think>" + markup.replace("@", "｜DSML｜"))
        assert ask(server, stream) == expected, label


def test_tags_and_think_tokens_have_no_part_in_the_logprobs_of_the_content(scripted_v4):
    scripted_v4.set_replies("Hm.</think>" + block(READ_A).replace("@", "｜DSML｜") + "X</think>Y")
    tools = [{"type": "function", "name": "read", "parameters": READ_SCHEMA}]
    response = scripted_v4.post("/v1/responses", input="Go.", tools=tools, include=["message.output_text.logprobs"])
    [part] = response.json()["output"][-1]["content"]
    assert [entry["token"] for entry in part["logprobs"]] == ["X", "Y"]
