"""Tests a real server on a tiny DeepSeek V4.1. Its weights are random, so only a grammar makes it call a tool."""

import json

import jsonschema_rs
import pytest

from rorqual import LLM, SamplingParams
from tests.support.checkpoints import write_deepseek_chat
from tests.support.servers import run_server

QUESTION = [{"role": "user", "content": "Weather?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL_NAMES = ["time", "weather"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in TOOL_NAMES]
THINKING_BUDGET = 5
GREEDY_WITH_BUDGET = {"temperature": 0, "thinking_token_budget": THINKING_BUDGET}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_chat(tmp_path_factory.mktemp("model"), "v4.1")


@pytest.fixture(scope="module")
def server(folder):
    with run_server(folder, "--served-model-name", "tiny", "--kv-cache-memory-bytes", "64M") as server:
        yield server


def test_named_tool_call_follows_the_reasoning_in_both_apis(server):
    completion = server.openai.chat.completions.create(
        model="tiny",
        messages=QUESTION,
        tools=TOOLS,
        tool_choice={"type": "function", "function": {"name": "weather"}},
        extra_body=GREEDY_WITH_BUDGET,
    )
    [choice] = completion.choices
    [call] = choice.message.tool_calls
    arguments = json.loads(call.function.arguments)
    jsonschema_rs.validate(SCHEMA, arguments)
    assert call.function.name == "weather"
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    assert choice.message.reasoning
    assert completion.usage.completion_tokens_details.reasoning_tokens == THINKING_BUDGET

    # The equivalent Anthropic request has the same prompt, so it gets the same output and a prefix cache hit.
    with server.anthropic.messages.stream(
        model="tiny",
        messages=QUESTION,
        max_tokens=32000,
        tools=[{"name": name, "input_schema": SCHEMA} for name in TOOL_NAMES],
        tool_choice={"type": "tool", "name": "weather"},
        thinking={"type": "enabled", "budget_tokens": THINKING_BUDGET},
        extra_body={"temperature": 0},
    ) as stream:
        message = stream.get_final_message()
    thinking, tool_use = message.content
    assert thinking.thinking == choice.message.reasoning
    assert tool_use.input == arguments
    assert message.stop_reason == "tool_use"
    assert message.usage.cache_read_input_tokens > message.usage.input_tokens


def test_schema_constrains_the_content_but_not_the_reasoning(server):
    completion = server.post("chat/completions", messages=QUESTION, max_tokens=THINKING_BUDGET, temperature=0).json()
    unconstrained = completion["choices"][0]["message"]
    assert unconstrained["content"] is None

    structured_outputs = {"json": SCHEMA, "disable_any_whitespace": True}
    response = server.openai.responses.create(
        model="tiny", input=QUESTION, extra_body=GREEDY_WITH_BUDGET | {"structured_outputs": structured_outputs}
    )
    assert response.output[0].content[0].text == unconstrained["reasoning"]
    jsonschema_rs.validate(SCHEMA, json.loads(response.output_text))


def test_llm_chat_builds_the_same_prompt_as_the_server(server, folder):
    fields = {"tools": TOOLS[:1], "chat_template_kwargs": {"reasoning_effort": 10}}
    with LLM(folder, kv_cache_memory_bytes="64M") as llm:
        [output] = llm.chat(QUESTION, SamplingParams(max_tokens=1), **fields)
        assert llm.reset_prefix_cache()

    assert output.prompt_token_ids == server.post("/tokenize", messages=QUESTION, **fields).json()["tokens"]
    assert "Reasoning Effort: 10 " in output.prompt
    assert '{"name": "time"' in output.prompt
