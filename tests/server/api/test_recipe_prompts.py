"""Where DeepSeek's encoders have no form for what an agent sends, the prompt is the one of `deepseek-recipe`."""

import random

import deepseek_recipe
import pytest

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
RECIPE_REQUESTS = {
    "chat/completions": deepseek_recipe.ChatCompletionRequest,
    "messages": deepseek_recipe.MessagesRequest,
    "responses": deepseek_recipe.ResponsesRequest,
}


def check_prompt(server, is_v41, route, body):
    model = "DeepSeek-V4.1-Flash" if is_v41 else "DeepSeek-V4-Pro"
    encoding = deepseek_recipe.DeepseekV41Encoding() if is_v41 else deepseek_recipe.DeepseekV4Encoding()
    recipe_request = RECIPE_REQUESTS[route](body | {"model": model}).convert(deepseek_recipe.ConversionOptions())

    server.post(route, **body).raise_for_status()
    assert server.last_prompt == encoding.render_conversation(recipe_request.conversation).prompt


def make_random_messages_body(rng, has_deferred_tools):
    """Returns a history like Claude Code's, with later system messages and tools that are each found once."""
    deferred_names = ["lint", "grep", "edit"] if has_deferred_tools else []
    tools = [{"name": name, "description": "d", "input_schema": SCHEMA} for name in ["read", *deferred_names]]
    for tool in tools[1:]:
        tool["defer_loading"] = True

    def make_text():
        return {"type": "text", "text": f"t{rng.randrange(100)}"}

    def make_result(call_id):
        content = [make_text()]
        if deferred_names and rng.random() < 0.3:
            content = [{"type": "tool_reference", "tool_name": deferred_names.pop()}]
        return {"type": "tool_result", "tool_use_id": call_id, "content": content}

    def make_system_message():
        content = [make_text()]
        if deferred_names and rng.random() < 0.3:
            content.append({"type": "tool_addition", "tool": {"type": "tool_reference", "name": deferred_names.pop()}})
        return {"role": "system", "content": content}

    messages = [{"role": "user", "content": [make_text(), make_text()]}]
    for turn_idx in range(rng.randrange(4)):
        call_ids = [f"c{turn_idx}{i}" for i in range(rng.randrange(3))]
        calls = [{"type": "tool_use", "id": call_id, "name": "read", "input": {"path": "a"}} for call_id in call_ids]
        inputs = [make_result(call_id) for call_id in call_ids]
        if not calls or rng.random() < 0.5:
            inputs.append(make_text())
        messages += [{"role": "assistant", "content": [make_text(), *calls]}, {"role": "user", "content": inputs}]
        messages += [make_system_message() for _ in range(rng.randrange(3))]
    return {"system": "s", "messages": messages, "tools": tools, "max_tokens": 5, "thinking": {"type": "disabled"}}


@pytest.mark.parametrize("is_v41", [False, True], ids=["v4", "v4.1"])
def test_random_histories_of_the_messages_api_match_the_recipe(scripted_v4, scripted_v41, is_v41):
    # For V4, the recipe moves deferred tools to the front, which rorqual does not.
    for seed in range(30):
        body = make_random_messages_body(random.Random(seed), has_deferred_tools=is_v41)
        check_prompt(scripted_v41 if is_v41 else scripted_v4, is_v41, "messages", body)


@pytest.mark.parametrize("is_v41", [False, True], ids=["v4", "v4.1"])
def test_namespaced_tools_and_their_past_calls_match_the_recipe(scripted_v4, scripted_v41, is_v41):
    read = {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA}
    items = [
        {"role": "user", "content": "Hi"},
        {"type": "function_call", "call_id": "a", "namespace": "fs", "name": "read", "arguments": '{"path": "a"}'},
        {"type": "function_call_output", "call_id": "a", "output": "r"},
    ]
    body = {
        "input": items,
        "tools": [{"type": "namespace", "name": "fs", "tools": [read]}],
        "reasoning": {"effort": "low"},
    }
    check_prompt(scripted_v41 if is_v41 else scripted_v4, is_v41, "responses", body)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "chat/completions",
            {
                "messages": [{"role": "user", "content": "JSON"}],
                "response_format": {"type": "json_object"},
                "reasoning_effort": "low",
            },
        ),
        ("responses", {"input": "JSON", "text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"}}),
    ],
)
@pytest.mark.parametrize("is_v41", [False, True], ids=["v4", "v4.1"])
def test_a_request_for_a_json_object_matches_the_recipe(scripted_v4, scripted_v41, is_v41, route, body):
    check_prompt(scripted_v41 if is_v41 else scripted_v4, is_v41, route, body)


def test_the_result_of_a_tool_search_matches_the_recipe(scripted_v41):
    read = {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA}
    found_tools = [
        read | {"name": "lint"},
        {"type": "namespace", "name": "fs", "description": "Files.", "tools": [read]},
    ]
    items = [
        {"role": "user", "content": "Hi"},
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"path": "a"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": found_tools},
    ]
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
    check_prompt(scripted_v41, is_v41=True, route="responses", body={"input": items, "tools": [search]})
