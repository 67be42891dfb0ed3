"""The whole server on a tiny V4.1 with random weights, which only a grammar can make call a tool."""

import json

import anthropic
import jsonschema_rs
import pytest

from rorqual import LLM, SamplingParams
from tests.support.checkpoints import write_deepseek_chat
from tests.support.servers import run_server

QUESTION = [{"role": "user", "content": "Weather?"}]
FIELDS = {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("time", "weather")]
BRIEF = {"temperature": 0, "thinking_token_budget": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_chat(tmp_path_factory.mktemp("model"), "v4.1")


@pytest.fixture(scope="module")
def server(folder):
    with run_server(folder, "--served-model-name", "tiny", "--kv-cache-memory-bytes", "64M") as server:
        yield server


def test_a_named_call_follows_the_reasoning_on_every_route(server):
    named = {"type": "function", "function": {"name": "weather"}}
    answer = server.openai.chat.completions.create(
        model="tiny", messages=QUESTION, tools=TOOLS, tool_choice=named, extra_body=BRIEF
    )
    [choice] = answer.choices
    [call], reasoning = choice.message.tool_calls, choice.message.reasoning
    arguments = json.loads(call.function.arguments)
    jsonschema_rs.validate(SCHEMA, arguments)
    assert (call.function.name, choice.finish_reason, choice.message.content) == ("weather", "tool_calls", None)
    assert reasoning and answer.usage.completion_tokens_details.reasoning_tokens == 5

    client = anthropic.Anthropic(base_url=str(server.http.base_url), api_key=server.key, max_retries=0)
    tools = [{"name": tool["function"]["name"], "input_schema": SCHEMA} for tool in TOOLS]
    options = {
        "tools": tools,
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    }
    with client.messages.stream(
        model="tiny", messages=QUESTION, max_tokens=32000, extra_body={"temperature": 0}, **options
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[1].input, message.stop_reason) == (
        reasoning,
        arguments,
        "tool_use",
    )
    assert message.usage.cache_read_input_tokens > message.usage.input_tokens


def test_a_schema_constrains_the_answer_and_not_the_reasoning(server):
    free = server.post("chat/completions", messages=QUESTION, max_tokens=5, temperature=0).json()["choices"][0][
        "message"
    ]
    form = {"json": SCHEMA, "disable_any_whitespace": True}
    response = server.openai.responses.create(
        model="tiny", input=QUESTION, extra_body=BRIEF | {"structured_outputs": form}
    )
    assert (response.output[0].content[0].text, free["content"]) == (free["reasoning"], None)
    jsonschema_rs.validate(SCHEMA, json.loads(response.output_text))


def test_llm_chat_has_the_servers_prompts(server, folder):
    options = {"tools": TOOLS[:1], "chat_template_kwargs": {"reasoning_effort": 10}}
    with LLM(folder, kv_cache_memory_bytes=2**26) as llm:
        [output] = llm.chat(QUESTION, SamplingParams(max_tokens=1), **options)
        assert llm.reset_prefix_cache()
    assert (
        output.prompt_token_ids == server.http.post("/tokenize", json={"messages": QUESTION} | options).json()["tokens"]
    )
    assert "Reasoning Effort: 10 " in output.prompt and '{"name": "time"' in output.prompt
