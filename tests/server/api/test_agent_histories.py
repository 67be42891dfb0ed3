"""Tests that the tools, items and blocks in agents' histories reach the prompt or are left out."""

import json
import typing

import pytest

from tests.support.scripted import MODEL
from tests.support.tokenizers import render_dsml_calls

CHAT = "chat/completions"
HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object"}
IMAGE_URL = "data:image/png;base64,not-decoded"
EOS_TEXT = "<｜end▁of▁sentence｜>"
LINT_JSON = '{"name": "lint", "parameters": {"type": "object"}}'
UPDATED_SCHEMAS = "<｜System｜>\n\n### Updated Tool Schemas\n\n"

# These are in the form of Responses.
READ = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
LINT = {"type": "function", "name": "lint", "parameters": SCHEMA, "defer_loading": True}
FILES = {"type": "namespace", "name": "fs", "description": "Files.", "tools": [READ]}
TOOL_SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
SEARCH_CALL = {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"query": "lint"}}
READ_CALL = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
HOSTED_TOOLS = [
    {"type": "web_search", "external_web_access": True},
    {"type": "web_search_preview"},
    {"type": "file_search", "vector_store_ids": ["vs_1"]},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "image_generation", "output_format": "png"},
    {"type": "mcp", "server_label": "docs"},
    {"type": "tool_search"},
    {"type": "shell", "environment": {"type": "container_auto"}},
    {"type": "invented_tomorrow", "name": "novel"},
]

# These are in the form of Messages.
ANTHROPIC_TOOLS = [
    {"name": "read", "input_schema": SCHEMA},
    {"name": "lint", "input_schema": SCHEMA, "defer_loading": True},
]
READ_USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "not-decoded"}}
PDF_BLOCK = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "not-decoded"}}


@pytest.fixture(params=["v4", "v4.1"])
def version(request):
    return request.param


@pytest.fixture
def server(version, scripted_v4, scripted_v41):
    return scripted_v4 if version == "v4" else scripted_v41


def post(server, route, history, **fields):
    body = {"input": history} if route == "responses" else {"messages": history, "max_tokens": 500}
    return server.post(route, **body, **fields)


def get_prompt(server, route, history, **fields):
    response = post(server, route, history, **fields)
    assert response.status_code == 200, response.text
    return server.last_prompt


def strip_reply_prefix(prompt):
    return prompt.removesuffix("<｜Assistant｜><think>")


def create_response(server, version, call, stream, **fields):
    """Makes the model write one call. Returns that reply, and the call's item as the official client parses it."""
    reply = "</think>" + render_dsml_calls(call, version=version)
    server.set_replies(reply)
    response = server.openai.responses.create(model=MODEL, stream=stream, **{"input": [HI]} | fields)
    if stream:
        *events, final_event = response
        response = final_event.response
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    [item] = response.output
    return reply, item


def user_blocks(*blocks):
    return {"role": "user", "content": list(blocks)}


def tool_result(content, **fields):
    return user_blocks({"type": "tool_result", "tool_use_id": "a", "content": content, **fields})


def tool_change(kind, name):
    return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": name}}]}


def search_output(*tools):
    return {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": list(tools)}


@pytest.mark.parametrize(
    ("route", "part", "placeholder"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": IMAGE_URL}}, "[Unsupported Image]"),
        (CHAT, {"type": "file", "file": {"file_data": "not-decoded"}}, "[Unsupported Document]"),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "[Unsupported Audio]"),
        (CHAT, {"type": "image_file", "image_file": {"file_id": "file_1"}}, "[Unsupported Image]"),
        (CHAT, {"type": "video_url", "video_url": {"url": "data:,"}}, "[Unsupported Video]"),
        (CHAT, PDF_BLOCK, "[Unsupported document type: application/pdf]"),
        ("responses", {"type": "input_image", "image_url": IMAGE_URL, "detail": "original"}, "[Unsupported Image]"),
        ("responses", {"type": "computer_screenshot", "image_url": IMAGE_URL}, "[Unsupported Image]"),
        ("responses", {"type": "input_file", "file_id": "file_1"}, "[Unsupported Document]"),
        ("responses", {"type": "input_audio", "audio_url": "data:,"}, "[Unsupported Audio]"),
        ("responses", {"type": "input_video_reference", "video_id": "v"}, "[Unsupported Video]"),
        ("responses", PDF_BLOCK, "[Unsupported document type: application/pdf]"),
        ("messages", IMAGE_BLOCK, "[Unsupported Image]"),
        ("messages", {"type": "search_result", "content": [IMAGE_BLOCK]}, "[Unsupported Image]"),
        ("messages", {"type": "document", "source": {"type": "novel"}}, "[Unsupported document type: unknown]"),
        ("messages", PDF_BLOCK, "[Unsupported document type: application/pdf]"),
        ("messages", PDF_BLOCK | {"citations": {"enabled": True}}, "[Unsupported document type: application/pdf]"),
        ("messages", {"type": "document", "source": {"type": "file"}}, "[Unsupported document type: unknown]"),
        ("messages", {"type": "container_upload", "file_id": "file_1"}, "[Unsupported Document]"),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else None,
)
def test_media_leave_a_placeholder_wherever_they_stand(server, route, part, placeholder):
    content = [{"type": "text", "text": "See"}, part]
    for role in ("system", "user", "assistant"):
        assert f"See\n\n{placeholder}" in get_prompt(server, route, [{"role": role, "content": content}, HI])

    results = {
        CHAT: {"role": "tool", "tool_call_id": "a", "content": [part]},
        "responses": {"type": "function_call_output", "call_id": "a", "output": [part]},
        "messages": tool_result([part]),
    }
    assert f"<tool_result>{placeholder}</tool_result>" in get_prompt(server, route, [HI, results[route]])


def test_system_field_may_hold_media(server):
    prompt = get_prompt(server, "messages", [HI], system=[IMAGE_BLOCK, PDF_BLOCK])
    assert "[Unsupported Image]\n\n[Unsupported document type: application/pdf]" in prompt


@pytest.mark.parametrize(
    ("route", "result"),
    [
        (CHAT, {"role": "tool", "tool_call_id": "a", "content": "cut \ud83d"}),
        ("messages", tool_result("cut \ud83d")),
        ("responses", {"type": "function_call_output", "call_id": "a", "output": "cut \ud83d"}),
    ],
)
def test_history_may_hold_half_of_a_surrogate_pair(server, route, result):
    """An agent in JavaScript leaves one when it cuts a tool's output in the middle of an emoji."""
    prompt = get_prompt(server, route, [{"role": "user", "content": "Hi \ud83d"}, result])
    assert "Hi \ufffd\n\n<tool_result>cut \ufffd</tool_result>" in prompt


def test_request_for_citations_never_ends_a_conversation(server):
    document = {"type": "document", "source": {"type": "text", "data": "Rain."}, "citations": {"enabled": True}}
    assert post(server, "messages", [user_blocks(document)]).status_code == 400
    assert "Rain." in get_prompt(server, "messages", [user_blocks(document), HI])
    assert "Rain." in get_prompt(server, "messages", [HI, READ_USE, tool_result([document])])


@pytest.mark.parametrize(
    ("route", "call"),
    [
        (CHAT, {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": None, "arguments": ["a.py"]}}]}),
        ("messages", {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "input": ["a.py"]}]}),
        ("responses", {"type": "function_call", "call_id": "a", "name": None, "arguments": ["a.py"]}),
    ],
)
def test_past_call_needs_no_name_and_may_have_any_arguments(server, route, call):
    prompt = get_prompt(server, route, [HI, call, HI])
    assert 'invoke name="">' in prompt
    assert '["a.py"]' in prompt


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, "No."), ("", "No."), ("Well.", "Well.\n\nNo."), ([{"type": "text", "text": "Well."}], "Well.\n\nNo.")],
)
def test_past_refusal_follows_the_content(scripted_v4, content, text):
    history = [HI, {"role": "assistant", "content": content, "refusal": "No."}, HI]
    assert f"</think>{text}{EOS_TEXT}" in get_prompt(scripted_v4, CHAT, history)


@pytest.mark.parametrize("route", [CHAT, "messages", "responses"])
def test_model_with_a_template_sees_the_placeholder(scripted_llama, route):
    assert "[Unsupported Image]" in get_prompt(scripted_llama, route, [user_blocks(IMAGE_BLOCK)])


@pytest.mark.parametrize(
    ("route", "entry"),
    [
        (CHAT, user_blocks({"type": "novel_part"})),
        ("messages", user_blocks({"type": "novel_part"})),
        ("messages", tool_result([{"type": "novel_part"}])),
        ("responses", user_blocks({"type": "novel_part"})),
        ("responses", {"type": "novel_call", "id": "a"}),
        ("responses", {"type": "item_reference", "id": "a"}),
        ("responses", {"type": "compaction_trigger"}),
    ],
)
def test_unknown_type_is_rejected_by_name(scripted_v4, route, entry):
    response = post(scripted_v4, route, [HI, entry])
    assert response.status_code == 400
    assert entry.get("type", "novel_part") in response.json()["error"]["message"]


def add_unknown_key(value):
    """Returns a copy with a further key in each object that has a `type` or a `role`, other than a schema."""
    if isinstance(value, list):
        return list(map(add_unknown_key, value))
    if not isinstance(value, dict) or value == SCHEMA:
        return value
    copy = {key: add_unknown_key(item) for key, item in value.items()}
    return copy | {"novel": {"a": 1}} if value.keys() & {"type", "role"} else copy


@pytest.mark.parametrize(
    ("route", "history", "fields"),
    [
        (
            CHAT,
            [
                user_blocks({"type": "text", "text": "Hi"}),
                {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "read"}}]},
            ],
            {"tools": [{"type": "function", "function": {"name": "read"}}]},
        ),
        (
            "messages",
            [HI, READ_USE, tool_result([{"type": "text", "text": "ok"}])],
            {"tools": [ANTHROPIC_TOOLS[0] | {"type": "custom"}], "tool_choice": {"type": "auto"}},
        ),
        (
            "responses",
            [HI, READ_CALL, {"type": "function_call_output", "call_id": "a", "output": "ok"}],
            {"tools": [READ, FILES, TOOL_SEARCH], "tool_choice": {"type": "function", "name": "read"}},
        ),
    ],
)
def test_unknown_keys_inside_the_history_and_the_tools_are_ignored(scripted_v4, route, history, fields):
    prompt = get_prompt(scripted_v4, route, add_unknown_key(history), **add_unknown_key(fields))
    assert prompt == get_prompt(scripted_v4, route, history, **fields)


@pytest.mark.parametrize("route", [CHAT, "responses"])
def test_json_object_is_asked_for_in_the_prompt(scripted_v41, route):
    json_format = {"type": "json_object"}
    fields = {"response_format": json_format} if route == CHAT else {"text": {"format": json_format}}
    assert '{"type": "json_object"}' in get_prompt(scripted_v41, route, [HI], **fields)


def test_later_system_messages_give_the_same_prompt_on_every_route(server):
    history = [HI, {"role": "system", "content": "Be brief."}, {"role": "system", "content": "Be kind."}]
    prompt = get_prompt(server, CHAT, history)
    assert get_prompt(server, "messages", history) == prompt
    assert get_prompt(server, "responses", history) == prompt


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Hello", "thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": ""}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Hello"}]},
    ],
)
def test_chat_reads_reasoning_in_the_forms_of_gateways(server, message):
    history = [HI, {"role": "assistant", **message}, HI]
    prompt = get_prompt(server, CHAT, history, tools=[{"function": {"name": "read"}}])
    assert f"<think>Hm.</think>Hello{EOS_TEXT}" in prompt


def test_hosted_tools_are_left_out_of_the_prompt_and_the_response(server):
    response = post(server, "responses", [HI], tools=[*HOSTED_TOOLS, READ])
    assert response.json()["tools"] == [READ]
    assert server.last_prompt == get_prompt(server, "responses", [HI], tools=[READ])


def test_past_calls_of_hosted_tools_are_skipped(server):
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    answer = {"role": "assistant", "content": "Sunny."}
    hosted_items = [
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "weather"}},
        {"type": "image_generation_call", "status": "completed", "result": "not-decoded"},
        {"type": "mcp_call", "name": "f", "arguments": "{}", "output": "lost"},
        SEARCH_CALL | {"execution": "server", "call_id": None},
        {"type": "shell_call", "call_id": "s", "action": {}, "environment": {"type": "container_reference"}},
        {"type": "shell_call_output", "call_id": "s", "output": []},
    ]
    prompt = get_prompt(server, "responses", [HI, reasoning, *hosted_items, answer, HI], tools=[READ])
    assert prompt == get_prompt(server, "responses", [HI, reasoning, answer, HI], tools=[READ])


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "web_search"},
        {"type": "mcp", "server_label": "docs", "name": "read"},
        {"type": "shell"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "file_search"}]},
    ],
    ids=lambda tool_choice: tool_choice["type"],
)
def test_tool_choice_that_demands_a_hosted_tool_is_rejected(scripted_v4, tool_choice):
    response = post(scripted_v4, "responses", [HI], tools=[*HOSTED_TOOLS, READ], tool_choice=tool_choice)
    assert response.json()["error"]["param"] == "tool_choice"
    assert "hosted" in response.json()["error"]["message"]


def test_allowed_tools_may_include_a_hosted_tool(scripted_v4):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}, READ]}
    get_prompt(scripted_v4, "responses", [HI], tools=[*HOSTED_TOOLS, READ, LINT], tool_choice=allowed)
    assert "read" in scripted_v4.last_grammar
    assert "lint" not in scripted_v4.last_grammar


@pytest.mark.parametrize("stream", [False, True])
def test_tool_search_round_trip(server, version, stream):
    reply, item = create_response(server, version, ("tool_search", {"query": "lint"}), stream, tools=[TOOL_SEARCH])
    first_prompt = server.last_prompt
    assert '{"name": "tool_search", "description": "Finds tools.", "parameters": {"type": "object"}}' in first_prompt
    assert item.type == "tool_search_call"
    assert item.execution == "client"
    assert item.arguments == {"query": "lint"}

    history = [HI, item.model_dump(), search_output(LINT) | {"call_id": item.call_id}]
    _, item = create_response(server, version, ("lint", {}), stream, input=history, tools=[TOOL_SEARCH])
    if version == "v4":
        result = f"<tool_result>{LINT_JSON}</tool_result>"
    else:
        listing = '[{"type":"function","name":"lint","description":null,"parameters":{"type":"object"},"strict":null}]'
        result = f"<tool_result>{listing}</tool_result>{UPDATED_SCHEMAS}{LINT_JSON}"
    assert strip_reply_prefix(server.last_prompt) == f"{first_prompt}{reply}{EOS_TEXT}<｜User｜>{result}"
    assert item.type == "function_call"
    assert item.name == "lint"


@pytest.mark.parametrize("is_found_by_search", [False, True])
def test_namespaced_tool_has_the_name_that_the_model_knows(server, version, is_found_by_search):
    name = "fs__read" if version == "v4" else "fs::read"
    history = [HI, SEARCH_CALL, search_output(FILES)] if is_found_by_search else [HI]
    fields = {"tools": [TOOL_SEARCH if is_found_by_search else FILES]}
    fields["tool_choice"] = {"type": "function", "name": "read", "namespace": "fs"}
    reply, item = create_response(server, version, (name, {"path": "a.py"}), False, input=history, **fields)
    first_prompt = server.last_prompt
    assert f'{{"name": "{name}"' in first_prompt
    assert name in server.last_grammar
    assert item.namespace == "fs"
    assert item.name == "read"
    assert get_prompt(server, "responses", [*history, item.model_dump(), HI], **fields).startswith(first_prompt + reply)


def test_regex_of_a_custom_tool_is_enforced_in_a_required_call(scripted_v4):
    tool = {
        "type": "custom",
        "name": "year",
        "format": {"type": "grammar", "syntax": "regex", "definition": "20[0-9]+"},
    }
    get_prompt(scripted_v4, "responses", [HI], tools=[tool], tool_choice="required")
    assert "20[0-9]+" in scripted_v4.last_grammar


def test_search_that_finds_nothing_has_a_result(server):
    prompt = get_prompt(server, "responses", [HI, SEARCH_CALL, search_output()], tools=[TOOL_SEARCH])
    assert "<tool_result>[]</tool_result>" in prompt


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool_type", "arguments", "item_fields", "output"),
    [
        ("shell", {"commands": ["ls"]}, {"action": {"commands": ["ls"]}}, [{"stdout": "a.py", "stderr": ""}]),
        ("local_shell", {"command": ["ls"]}, {"action": {"command": ["ls"], "type": "exec", "env": {}}}, "a.py"),
        (
            "apply_patch",
            {"type": "create_file", "path": "a.py", "diff": "+1"},
            {"operation": {"type": "create_file", "path": "a.py", "diff": "+1"}},
            "Created a.py",
        ),
    ],
)
def test_built_in_tool_round_trip(scripted_v4, stream, tool_type, arguments, item_fields, output):
    tools = [{"type": tool_type}]
    reply, item = create_response(scripted_v4, "v4", (tool_type, arguments), stream, tools=tools)
    first_prompt = scripted_v4.last_prompt
    expected_item = {"type": f"{tool_type}_call", "status": "completed", **item_fields}
    assert item.to_dict() == expected_item | {"id": item.id, "call_id": item.call_id}

    result = {"type": f"{tool_type}_call_output", "call_id": item.call_id, "output": output}
    prompt = get_prompt(scripted_v4, "responses", [HI, expected_item, result], tools=tools)
    assert prompt.startswith(f"{first_prompt}{reply}{EOS_TEXT}<｜User｜><tool_result>")
    assert "a.py" in prompt.removeprefix(first_prompt + reply)


def test_additional_tools_at_the_start_are_the_requests_tools(server):
    item = {"type": "additional_tools", "role": "developer", "tools": [READ, FILES]}
    assert get_prompt(server, "responses", [item, HI]) == get_prompt(server, "responses", [HI], tools=[READ, FILES])


@pytest.mark.parametrize(
    ("route", "tools", "addition"),
    [
        ("responses", [READ], {"type": "additional_tools", "role": "developer", "tools": [LINT]}),
        ("responses", [READ], {"type": "configuration_update", "tools": {"add": [{"definition": LINT}]}}),
        ("responses", [READ], search_output(LINT) | {"execution": "server"}),
        ("messages", ANTHROPIC_TOOLS, tool_change("tool_addition", "lint")),
        (
            "messages",
            ANTHROPIC_TOOLS[:1],
            {
                "role": "system",
                "content": [
                    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOLS[1]}}
                ],
            },
        ),
    ],
)
def test_added_tool_is_described_where_it_arrives(server, route, tools, addition):
    first_prompt = strip_reply_prefix(get_prompt(server, route, [HI], tools=tools))
    assert "lint" not in first_prompt

    tool_choice = {"type": "tool" if route == "messages" else "function", "name": "lint"}
    prompt = get_prompt(server, route, [HI, addition], tools=tools, tool_choice=tool_choice)
    assert prompt.startswith(first_prompt)
    assert LINT_JSON in prompt
    assert "lint" in server.last_grammar


def test_tool_reference_is_described_once(server, version):
    result = tool_result([{"type": "tool_reference", "tool_name": "lint"}])
    prompt = get_prompt(server, "messages", [HI, READ_USE, result, READ_USE, result], tools=ANTHROPIC_TOOLS)
    assert prompt.count(LINT_JSON) == 1
    if version == "v4.1":
        assert f"<tool_result>lint</tool_result>{UPDATED_SCHEMAS}{LINT_JSON}" in prompt


def test_history_may_name_a_tool_that_is_gone(server):
    result = tool_result([{"type": "tool_reference", "tool_name": "gone"}])
    history = [HI, READ_USE, result, tool_change("tool_addition", "gone")]
    prompt = get_prompt(server, "messages", history, tools=ANTHROPIC_TOOLS)
    assert strip_reply_prefix(prompt).endswith("<tool_result>gone</tool_result>")


def update_tools(**update):
    return {"type": "configuration_update", "tools": update}


@pytest.mark.parametrize(
    ("route", "tools", "removal", "addition"),
    [
        ("messages", ANTHROPIC_TOOLS, tool_change("tool_removal", "read"), tool_change("tool_addition", "read")),
        ("responses", [READ, LINT], update_tools(remove=[READ]), update_tools(add=[{"reference": READ}])),
        (
            "responses",
            [READ, LINT],
            update_tools(replace=[{"reference": LINT}]),
            update_tools(add=[{"definition": READ}]),
        ),
        ("responses", [FILES, LINT], update_tools(remove=[FILES]), update_tools(add=[{"reference": FILES}])),
    ],
)
def test_withdrawn_tool_cannot_be_called_until_it_returns(scripted_v4, route, tools, removal, addition):
    first_prompt = strip_reply_prefix(get_prompt(scripted_v4, route, [HI], tools=tools))
    prompt = get_prompt(scripted_v4, route, [HI, removal], tools=tools)
    assert prompt.startswith(first_prompt)
    assert "can no longer be called" in prompt
    assert "lint" in scripted_v4.last_grammar
    assert "read" not in scripted_v4.last_grammar

    assert "can be called again" in get_prompt(scripted_v4, route, [HI, removal, addition], tools=tools)
    assert scripted_v4.last_grammar is None


def test_references_cannot_repeat_a_namespace_without_limit(scripted_v4):
    namespace = FILES | {"tools": [{"type": "function", "name": f"f{number:0200}"} for number in range(100)]}
    update = update_tools(remove=[{"type": "namespace", "name": "fs"}] * 300)
    response = post(scripted_v4, "responses", [HI, update], tools=[namespace])
    assert "references to namespaces" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "update"),
    [
        ("responses", {"type": "configuration_update", "reasoning": {"effort": "max"}}),
        ("messages", {"role": "system", "output_config": {"effort": "max"}}),
    ],
)
def test_late_change_of_effort_keeps_the_prefix(server, route, update):
    assert get_prompt(server, route, [HI, update]) == get_prompt(server, route, [HI])


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "input_text", "text": "Found it."}, "Found it."),
        ({"type": "encrypted_content", "encrypted_content": "Run the tests."}, "Run the tests."),
        ({"type": "encrypted_content", "encrypted_content": "gAAAAABo-x_9=="}, "[Unsupported Encrypted Content]"),
    ],
)
def test_agent_message_is_a_user_turn_that_names_both_agents(server, part, text):
    item = {"type": "agent_message", "author": "/root/tests", "recipient": "/root", "content": [part]}
    prompt = get_prompt(server, "responses", [HI, {"role": "assistant", "content": "Wait."}, item])
    assert strip_reply_prefix(prompt).endswith(f"<｜User｜>Message from agent /root/tests to agent /root:\n\n{text}")


def test_encrypted_summary_leaves_a_placeholder(server):
    prompt = get_prompt(server, "responses", [{"type": "compaction", "encrypted_content": "opaque"}, HI])
    assert "<｜User｜>[Unsupported Encrypted Content]\n\nHi" in prompt


def test_output_that_answers_no_call_reaches_the_prompt(server):
    output = {"type": "function_call_output", "name": "notify", "output": "Done."}
    assert "<tool_result>Done.</tool_result>" in get_prompt(server, "responses", [HI, output])


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (
            {
                "type": "search_result",
                "title": "Oslo",
                "source": "a.md",
                "content": [{"type": "text", "text": "Rain."}],
            },
            "Oslo\n\na.md\n\nRain.",
        ),
        (
            {
                "type": "document",
                "source": {"type": "content", "content": [{"type": "text", "text": "a"}, IMAGE_BLOCK]},
            },
            "a\n\n[Unsupported Image]",
        ),
        (PDF_BLOCK | {"title": "a.pdf"}, "a.pdf\n\n[Unsupported document type: application/pdf]"),
        ({"type": "compaction", "content": "So far."}, "So far."),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_text_of_a_block_reaches_the_prompt(server, block, text):
    assert f"<｜User｜>{text}<｜Assistant｜>" in get_prompt(server, "messages", [user_blocks(block)])


def test_blocks_of_server_tools_are_skipped(server):
    text = {"type": "text", "text": "Sunny."}
    hosted_blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "weather"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": []},
    ]
    prompt = get_prompt(server, "messages", [HI, {"role": "assistant", "content": [*hosted_blocks, text]}, HI])
    assert prompt == get_prompt(server, "messages", [HI, {"role": "assistant", "content": [text]}, HI])


@pytest.mark.parametrize(
    ("content", "fields", "text"),
    [
        ("No such file.", {"is_error": True}, "No such file."),
        ([], {"is_error": True}, ""),
        (None, {"is_error": False}, ""),
    ],
)
def test_result_is_its_text_whether_or_not_the_call_failed(scripted_v4, content, fields, text):
    prompt = get_prompt(scripted_v4, "messages", [HI, READ_USE, tool_result(content, **fields)])
    assert f"<tool_result>{text}</tool_result>" in prompt


@pytest.mark.parametrize(
    ("tool", "parameter"),
    [
        ({"type": "bash_20250124", "name": "bash"}, "restart"),
        ({"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}, "insert_text"),
        ({"type": "memory_20250818", "name": "memory"}, "old_path"),
    ],
)
def test_tool_that_anthropic_defines_is_described(scripted_v4, tool, parameter):
    prompt = get_prompt(scripted_v4, "messages", [HI], tools=[tool])
    [definition] = [json.loads(line) for line in prompt.splitlines() if line.startswith('{"name"')]
    assert definition["name"] == tool["name"]
    assert parameter in definition["parameters"]["properties"]


def get_type_names(union):
    """Returns every value of `type` in a union of an official client's `TypedDict`s."""
    names = set()
    for member in typing.get_args(union):
        if "type" in getattr(member, "__annotations__", {}) and issubclass(member, dict):
            annotation = typing.get_type_hints(member)["type"]
            while not isinstance(typing.get_args(annotation)[0], str):
                annotation = typing.get_args(annotation)[0]
            names.update(typing.get_args(annotation))
    return names


def get_discriminators(server, schema_name, field):
    """Returns the values of `type` that the OpenAPI document allows in a field that is a string or a list."""
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    pending = [schemas[schema_name]["properties"][field]]
    while "items" not in pending[0]:
        pending += pending.pop(0).get("anyOf", [])
    return set(pending[0]["items"]["discriminator"]["mapping"])


def test_every_item_and_block_of_the_official_clients_is_known(scripted_v4):
    from anthropic.types.beta import BetaContentBlockParam
    from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam

    items = get_discriminators(scripted_v4, "ResponsesRequest", "input")
    assert get_type_names(BetaResponseInputItemParam) - items == {"item_reference", "compaction_trigger"}

    block_types = get_type_names(BetaContentBlockParam)
    assert "tool_addition" in block_types
    assert block_types <= get_discriminators(scripted_v4, "AnthropicMessage", "content")
