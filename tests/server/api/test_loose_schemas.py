"""Tests that a fault in a tool's schema refuses a required call only if the tool is strict."""

import pytest

from tests.support.tokenizers import render_dsml_calls

MESSAGES = [{"role": "user", "content": "Go."}]
LINES = {"type": "integer", "maximum": 7531}
LOOSE_SCHEMAS = [
    {"type": "object", "properties": {"path": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}, "lines": LINES}},
    {"type": "object", "properties": {"path": {"type": "string"}, "lines": LINES}, "required": None},
]


def require_call(server, route, schema, strict):
    if route == "messages":
        tool = {"name": "read", "input_schema": schema, "strict": strict}
        return server.post(route, messages=MESSAGES, tools=[tool], tool_choice={"type": "any"}, max_tokens=500)

    function = {"name": "read", "parameters": schema, "strict": strict}
    if route == "responses":
        return server.post(route, input=MESSAGES, tools=[{"type": "function"} | function], tool_choice="required")
    return server.post(
        route, messages=MESSAGES, tools=[{"type": "function", "function": function}], tool_choice="required"
    )


@pytest.mark.parametrize("schema", LOOSE_SCHEMAS, ids=["look-ahead", "null"])
@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
@pytest.mark.parametrize("version", ["v4", "v4.1"])
def test_a_loose_schema_gives_a_call_unless_its_tool_is_strict(request, version, route, schema):
    server = request.getfixturevalue("scripted_" + version.replace(".", ""))
    server.set_replies("</think>" + render_dsml_calls(("read", {"path": "some-file"}), version=version))

    response = require_call(server, route, schema, strict=False)
    assert response.status_code == 200
    assert "some-file" in response.text
    assert '"maximum": 7531' in server.last_grammar

    assert require_call(server, route, schema, strict=True).status_code == 400
