"""Tests chat completions with reasoning and tools through the `openai` client, with scripted replies."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import (
    MODEL,
    NUM_CACHED_TOKENS,
    failed_output,
    run_scripted_server,
    write_deepseek_text_files,
)
from tests.support.servers import parse_events
from tests.support.tokenizers import render_dsml_calls, render_hermes_calls, write_tokenizer

QUESTION = [{"role": "user", "content": "Weather?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array"}},
    "required": ["city"],
}
TOOL_NAMES = ["weather", "time"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOL_NAMES]
WEATHER_CALL = ("weather", {"city": 'Tromsø "N"', "days": [1, 2]})
TIME_CALL = ("time", {"city": "a < b\n"})
CALLS = [WEATHER_CALL, TIME_CALL]


@pytest.fixture
def server(scripted_v41):
    return scripted_v41


def create_completion(server, *replies, stream=False, messages=QUESTION, **fields):
    """Returns the completion for scripted replies. For a stream, this is what the client assembles from the chunks."""
    server.set_replies(*replies)
    if not stream:
        return server.openai.chat.completions.create(model=MODEL, messages=messages, **fields)

    chunks = server.openai.chat.completions.create(
        model=MODEL, messages=messages, stream=True, stream_options={"include_usage": True}, **fields
    )
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def parse_tool_calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("version", ["v4", "v4.1"])
@pytest.mark.parametrize(("stream", "tokens_per_step"), [(False, 1), (True, 1), (True, 7), (True, 1000)])
def test_tool_round_trip(scripted_v4, scripted_v41, monkeypatch, version, stream, tokens_per_step):
    server = scripted_v4 if version == "v4" else scripted_v41
    monkeypatch.setattr(server, "tokens_per_step", tokens_per_step)
    reply = "Why?</think>Wait." + render_dsml_calls(*CALLS, version=version)
    completion = create_completion(server, reply, stream=stream, tools=TOOLS)
    first_prompt = server.last_prompt

    [choice] = completion.choices
    message = choice.message
    assert message.reasoning == "Why?"
    assert message.reasoning_content == "Why?"
    assert message.content == "Wait."
    assert parse_tool_calls(choice) == CALLS
    assert len({call.id for call in message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"

    assert completion.usage.completion_tokens == len(server.tokenizer.encode(reply)) + 1
    assert completion.usage.completion_tokens_details.reasoning_tokens == 4
    assert completion.usage.prompt_tokens_details.cached_tokens == NUM_CACHED_TOKENS

    # The results arrive in reverse order, and the reasoning comes back under either of its names.
    results = [{"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in message.tool_calls]
    user_turn = "<｜User｜><tool_result>weather</tool_result>\n\n<tool_result>time</tool_result>"
    for omitted_field in ("reasoning", "reasoning_content"):
        assistant_message = message.model_dump(exclude={omitted_field})
        create_completion(server, messages=[*QUESTION, assistant_message, *reversed(results)], tools=TOOLS)
        assert server.last_prompt == f"{first_prompt}{reply}<｜end▁of▁sentence｜>{user_turn}<｜Assistant｜><think>"


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_parser(server, stream):
    replies = ["a</think>" + render_dsml_calls(WEATHER_CALL, version="v4.1"), "b</think>text", "never closed"]
    choices = create_completion(server, *replies, stream=stream, tools=TOOLS, n=3).choices
    assert [choice.message.reasoning for choice in choices] == ["a", "b", "never closed"]
    assert [choice.message.content for choice in choices] == [None, "text", None]
    assert [parse_tool_calls(choice) for choice in choices] == [[WEATHER_CALL], [], []]
    assert [choice.finish_reason for choice in choices] == ["tool_calls", "stop", "stop"]


@pytest.mark.parametrize("plays_last_choice_first", [False, True])
def test_client_assembles_several_streamed_choices(server, monkeypatch, plays_last_choice_first):
    monkeypatch.setattr(server, "plays_last_choice_first", plays_last_choice_first)
    replies = ["a</think>b", "c</think>d", "e</think>f"]
    full = create_completion(server, *replies, n=3, logprobs=True).choices
    streamed = create_completion(server, *replies, stream=True, n=3, logprobs=True).choices

    assert [choice.logprobs.content for choice in streamed] == [choice.logprobs.content for choice in full]
    assert [choice.message.content for choice in streamed] == ["b", "d", "f"]
    assert {choice.message.role for choice in streamed} == {"assistant"}


def test_truncated_tool_call_is_streamed_but_left_out_of_a_full_response(server):
    reply = "</think>" + render_dsml_calls(*CALLS, version="v4.1")
    cut = reply.index("a < b") + len("a <")
    max_tokens = len(server.tokenizer.encode(reply[:cut]))

    [full] = create_completion(server, reply, tools=TOOLS, max_completion_tokens=max_tokens).choices
    assert full.finish_reason == "length"
    assert parse_tool_calls(full) == [WEATHER_CALL]

    [streamed] = create_completion(server, reply, stream=True, tools=TOOLS, max_completion_tokens=max_tokens).choices
    assert streamed.finish_reason == "length"
    assert streamed.message.tool_calls[1].function.arguments == '{"city": "a <'


def test_stream_sends_no_content_during_reasoning(server, monkeypatch):
    # A scripted reply arrives all at once, and its tokens would otherwise be merged into fewer chunks.
    monkeypatch.setattr("rorqual.frontend.output_queue.MAX_MERGED_TOKENS", 0)
    server.set_replies("x\n</think>y")
    chunks = parse_events(server.post("chat/completions", messages=QUESTION, tools=TOOLS, stream=True))
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        {"role": "assistant", "reasoning": "x", "reasoning_content": "x"},
        {},  # The newline is held back, because it could begin a tool call.
        {"reasoning": "\n", "reasoning_content": "\n"},
        {"content": "y"},
        {"content": ""},
    ]


def test_tool_choice_none_hides_the_tools_and_parses_no_calls(server):
    call_text = render_dsml_calls(WEATHER_CALL, version="v4.1")
    [choice] = create_completion(server, "</think>" + call_text, tools=TOOLS, tool_choice="none").choices
    assert "weather" not in server.last_prompt
    assert choice.message.content == call_text
    assert choice.message.tool_calls is None


def test_parallel_tool_calls_can_be_disabled_without_a_grammar(server):
    reply = "</think>" + render_dsml_calls(*CALLS, version="v4.1")
    [choice] = create_completion(server, reply, tools=TOOLS, parallel_tool_calls=False).choices
    assert parse_tool_calls(choice) == [WEATHER_CALL]
    assert choice.finish_reason == "tool_calls"
    assert server.last_grammar is None


@pytest.mark.parametrize(
    ("tool_choice", "callable_names"),
    [
        ("required", ["weather", "time"]),
        ({"type": "function", "function": {"name": "time"}}, ["time"]),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}, ["weather"]),
    ],
)
def test_tool_choice_becomes_a_grammar_and_leaves_the_prompt_unchanged(server, tool_choice, callable_names):
    create_completion(server, tools=TOOLS)
    auto_prompt = server.last_prompt
    assert auto_prompt.endswith("<think>")

    create_completion(server, tools=TOOLS, tool_choice=tool_choice)
    assert server.last_prompt == auto_prompt
    assert [name for name in TOOL_NAMES if f'name=\\"{name}\\"' in server.last_grammar] == callable_names


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, 75),
        ({"reasoning_effort": 7}, 7),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "max"}, 100),
        ({"chat_template_kwargs": {"thinking": True, "reasoning_effort": 20}}, 20),
    ],
)
def test_reasoning_effort_reaches_the_prompt(server, fields, effort):
    [choice] = create_completion(server, "a", extra_body=fields).choices
    assert f"Reasoning Effort: {effort} " in server.last_prompt
    assert server.last_prompt.endswith("<think>")
    assert choice.message.reasoning == "a"
    assert choice.message.content is None


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_disabled(server, fields):
    [choice] = create_completion(server, "a", extra_body=fields).choices
    assert "Reasoning Effort" not in server.last_prompt
    assert not server.last_prompt.endswith("<think>")
    assert choice.message.reasoning is None
    assert choice.message.content == "a"


def test_request_overrides_the_default_template_kwargs_under_any_name(tmp_path):
    folder = write_deepseek_text_files(tmp_path, "v4.1")
    with run_scripted_server(folder, thinking=False, reasoning_effort=9) as server:
        create_completion(server)
        assert "Effort: " not in server.last_prompt

        create_completion(server, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
        assert "Effort: 9 " in server.last_prompt

        create_completion(server, reasoning_effort="low")
        assert "Effort: 50 " in server.last_prompt


def test_sampling_params_apply_while_thinking(server):
    create_completion(
        server, temperature=0.25, top_p=0.5, max_completion_tokens=9, extra_body={"top_k": 4, "min_p": 0.125}
    )
    params = server.last_sampling_params
    assert params.temperature == 0.25
    assert params.top_p == 0.5
    assert params.max_tokens == 9
    assert params.top_k == 4
    assert params.min_p == 0.125


def test_response_schema_reaches_the_prompt_and_the_grammar(server):
    class Weather(BaseModel):
        degrees: int

    server.set_replies('cold</think>{"degrees": -3}')
    [choice] = server.openai.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Weather).choices
    assert choice.message.parsed == Weather(degrees=-3)
    assert choice.message.reasoning == "cold"
    assert 'schema to reply:\n{"properties": {"degrees"' in server.last_prompt
    assert '"degrees"' in server.last_grammar


def test_earlier_refusal_becomes_the_assistants_content(server):
    refusal = {"role": "assistant", "content": None, "refusal": "No."}
    create_completion(server, messages=[*QUESTION, refusal, *QUESTION])
    assert "</think>No.<｜end▁of▁sentence｜>" in server.last_prompt


def test_response_format_description_reaches_the_prompt(server):
    json_schema = {"name": "a", "description": "A forecast.", "schema": {"description": "In Celsius."}, "strict": True}
    create_completion(server, response_format={"type": "json_schema", "json_schema": json_schema})
    assert r'{"description": "A forecast.\n\nIn Celsius."}' in server.last_prompt

    text_format = json_schema | {"type": "json_schema", "schema": {"type": "object"}}
    response = server.openai.responses.create(model=MODEL, input="a", text={"format": text_format})
    assert '{"type": "object", "description": "A forecast."}' in server.last_prompt
    assert response.text.format.to_dict() == text_format


@pytest.mark.parametrize(
    ("route", "prompt_fields"), [("completions", {"prompt": "a"}), ("chat/completions", {"messages": QUESTION})]
)
@pytest.mark.parametrize(
    ("fields", "text_in_grammar"),
    [
        ({"response_format": {"type": "json_object"}}, "object"),
        ({"structured_outputs": {"regex": "ab+"}}, "ab+"),
        ({"guided_json": '{"const": "abc"}'}, "abc"),
        ({"guided_regex": "ab+"}, "ab+"),
        ({"guided_choice": ["abc", "d"]}, "abc"),
        ({"guided_grammar": 'start: "abc"'}, "abc"),
    ],
)
def test_every_structured_output_field_reaches_the_engine(server, route, prompt_fields, fields, text_in_grammar):
    assert server.post(route, **prompt_fields, **fields).status_code == 200
    assert text_in_grammar in server.last_grammar


def test_omitted_reasoning_is_still_counted(server):
    completion = create_completion(server, "why</think>so", extra_body={"include_reasoning": False})
    assert completion.choices[0].message.reasoning is None
    assert completion.usage.completion_tokens_details.reasoning_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
def test_grammar_failure_during_generation_names_the_field(server, stream):
    with pytest.raises(openai.APIError, match="response_format: too costly"):
        create_completion(server, failed_output("too costly"), stream=stream, response_format={"type": "json_object"})


def strict_tool(parameters):
    return {"function": {"name": "f", "strict": True, "parameters": parameters}}


@pytest.mark.parametrize(
    ("error_field", "fields"),
    [
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("tools", {"tools": [strict_tool({"properties": {"a": {"type": "x"}}})]}),
        ("tools", {"tools": [strict_tool({"oneOf": [PARAMETERS]})]}),
        ("guided_regex", {"tools": TOOLS, "guided_regex": "a"}),
        ("guided_regex", {"guided_regex": "("}),
        ("response_format", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}),
        ("response_format", {"response_format": {"type": "json_schema", "json_schema": PARAMETERS}}),
        ("response_format", {"response_format": {"type": "json_object", "schema": PARAMETERS}}),
        ("reasoning_effort", {"reasoning_effort": 0}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("web_search_options", {"web_search_options": {}}),
        ("messages", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
    ],
)
def test_unsupported_request_is_rejected_with_the_name_of_its_field(server, error_field, fields):
    num_received = len(server.received_requests)
    body = {"messages": QUESTION} | fields
    response = server.post("chat/completions", **body)

    assert response.status_code == 400
    error = response.json()["error"]
    assert error["param"] == error_field
    assert error_field in error["message"]
    assert len(server.received_requests) == num_received


@pytest.mark.parametrize("stream", [False, True])
def test_template_without_tool_support_gets_the_tools_as_text(scripted_llama, stream):
    server = scripted_llama
    reply = "Wait." + render_hermes_calls(*CALLS)
    [choice] = create_completion(server, reply, stream=stream, tools=TOOLS).choices
    assert choice.message.content == "Wait."
    assert parse_tool_calls(choice) == CALLS
    assert choice.finish_reason == "tool_calls"
    first_definition = json.dumps(TOOLS[0]["function"])
    assert server.last_prompt.startswith(f"<s><|turn|>system\nYou can call these tools:\n{first_definition}\n")

    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in choice.message.tool_calls]
    create_completion(server, messages=[*QUESTION, choice.message.model_dump(), *results], tools=TOOLS)
    results_text = "\nThe tool returned: ok" * 2
    assert f"assistant\n{reply}</s><|turn|>user{results_text}</s>" in server.last_prompt


def test_template_with_an_unknown_call_format_supports_only_forced_calls(tmp_path):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.tool_calls[0].function.arguments.city }}{% endfor %}"
    write_tokenizer(tmp_path, chat_template=template)
    (tmp_path / "config.json").write_text("{}")
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "time", "arguments": '{"city": "Oslo"}'}}]}]

    with run_scripted_server(tmp_path) as server:
        with pytest.raises(openai.BadRequestError, match='tool_choice "auto" cannot read'):
            create_completion(server, messages=messages, tools=TOOLS)

        reply = render_hermes_calls(WEATHER_CALL).removeprefix("\n")
        [choice] = create_completion(server, reply, messages=messages, tools=TOOLS, tool_choice="required").choices
        assert parse_tool_calls(choice) == [WEATHER_CALL]
        assert server.last_prompt == json.dumps(TOOLS) + "Oslo"
