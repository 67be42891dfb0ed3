"""Chat completions with reasoning and tools, through the `openai` client, on scripted replies."""

import json

import openai
import pytest
from pydantic import BaseModel

from rorqual.scheduler.messages import EngineCoreOutput
from tests.support.scripted import MODEL, NUM_CACHED_TOKENS, run_scripted_server, write_deepseek_text_files
from tests.support.servers import parse_events
from tests.support.tokenizers import render_dsml_calls, render_hermes_calls, write_tokenizer

QUESTION = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "array"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALLS = [("weather", {"city": 'Tromsø "N"', "days": [1, 2]}), ("time", {"city": "a < b\n"})]


@pytest.fixture(scope="module", params=["v4", "v4.1"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def either(tmp_path_factory, version):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model"), version)) as server:
        yield server


@pytest.fixture(scope="module")
def v41_server(tmp_path_factory):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model"), "v4.1")) as server:
        yield server


def ask(server, *scripts, stream=False, messages=QUESTION, **options):
    """The whole answer, or what the client makes of the stream."""
    server.set_replies(*scripts)
    if not stream:
        return server.openai.chat.completions.create(model=MODEL, messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in server.openai.chat.completions.create(model=MODEL, messages=messages, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize(("stream", "per_step"), [(False, 1), (True, 1), (True, 7), (True, 1000)])
def test_a_tool_round_trip(either, version, stream, per_step):
    either.tokens_per_step, script = per_step, "Why?</think>Wait." + render_dsml_calls(*CALLS, version=version)
    answer = ask(either, script, stream=stream, tools=TOOLS)
    [choice], first_prompt = answer.choices, either.last_prompt
    message = choice.message

    assert (message.reasoning, message.reasoning_content, message.content) == ("Why?", "Why?", "Wait.")
    assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
    assert len({call.id for call in message.tool_calls}) == 2
    usage = answer.usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (
        len(either.tokenizer.encode(script)) + 1,
        4,
    )
    assert usage.prompt_tokens_details.cached_tokens == NUM_CACHED_TOKENS

    results = [{"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in message.tool_calls]
    for left_out in "reasoning", "reasoning_content":
        ask(either, messages=[*QUESTION, message.model_dump(exclude={left_out}), *reversed(results)], tools=TOOLS)
        results_text = "<｜User｜><tool_result>weather</tool_result>\n\n<tool_result>time</tool_result>"
        assert either.last_prompt == f"{first_prompt}{script}<｜end▁of▁sentence｜>{results_text}<｜Assistant｜><think>"


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_parser(v41_server, stream):
    scripts = ["a</think>" + render_dsml_calls(CALLS[0], version="v4.1"), "b</think>text", "never closed"]
    choices = ask(v41_server, *scripts, stream=stream, tools=TOOLS, n=3).choices
    assert [(it.message.reasoning, it.message.content, calls_of(it), it.finish_reason) for it in choices] == [
        ("a", None, CALLS[:1], "tool_calls"),
        ("b", "text", [], "stop"),
        ("never closed", None, [], "stop"),
    ]


@pytest.mark.parametrize("last_choice_first", [False, True])
def test_the_client_adds_several_streamed_choices_up_to_the_whole_answer(v41_server, monkeypatch, last_choice_first):
    monkeypatch.setattr(v41_server, "plays_last_choice_first", last_choice_first)
    scripts, options = ("a</think>b", "c</think>d", "e</think>f"), {"n": 3, "logprobs": True}
    whole, streamed = (ask(v41_server, *scripts, stream=stream, **options) for stream in (False, True))
    assert [choice.logprobs.content for choice in streamed.choices] == [
        choice.logprobs.content for choice in whole.choices
    ]
    assert [choice.message.content for choice in streamed.choices] == ["b", "d", "f"]
    assert {choice.message.role for choice in streamed.choices} == {"assistant"}


def test_a_call_that_is_cut_off(v41_server):
    script = "</think>" + render_dsml_calls(*CALLS, version="v4.1")
    limit = len(v41_server.tokenizer.encode(script[: script.index("a < b") + 3]))
    [whole] = ask(v41_server, script, tools=TOOLS, max_completion_tokens=limit).choices
    [streamed] = ask(v41_server, script, stream=True, tools=TOOLS, max_completion_tokens=limit).choices
    assert (whole.finish_reason, streamed.finish_reason, calls_of(whole)) == ("length", "length", CALLS[:1])
    assert streamed.message.tool_calls[1].function.arguments == '{"city": "a <'


def test_a_stream_has_no_content_while_it_reasons(v41_server, monkeypatch):
    monkeypatch.setattr("rorqual.frontend.output_queue.MAX_MERGED_TOKENS", 0)  # a script arrives all at once
    v41_server.set_replies("x\n</think>y")
    chunks = parse_events(v41_server.post("chat/completions", messages=QUESTION, tools=TOOLS, stream=True))
    thoughts = [{"reasoning": text, "reasoning_content": text} for text in "x\n"]
    deltas = [{"role": "assistant"} | thoughts[0], {}, thoughts[1], {"content": "y"}, {"content": ""}]
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == deltas


def test_tool_choice_none_neither_shows_nor_reads_tools(v41_server):
    script = render_dsml_calls(CALLS[0], version="v4.1")
    [choice] = ask(v41_server, "</think>" + script, tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls, "weather" in v41_server.last_prompt) == (
        script,
        None,
        False,
    )


def test_parallel_calls_can_be_forbidden(v41_server):
    [choice] = ask(
        v41_server, "</think>" + render_dsml_calls(*CALLS, version="v4.1"), tools=TOOLS, parallel_tool_calls=False
    ).choices
    assert (calls_of(choice), choice.finish_reason, v41_server.last_grammar) == (CALLS[:1], "tool_calls", None)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", ["weather", "time"]),
        ({"type": "function", "function": {"name": "time"}}, ["time"]),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}, ["weather"]),
    ],
)
def test_a_choice_of_tools_becomes_a_grammar_and_keeps_the_prompt(v41_server, choice, names):
    ask(v41_server, tools=TOOLS)
    usual = v41_server.last_prompt
    ask(v41_server, tools=TOOLS, tool_choice=choice)
    assert [name for name in ("weather", "time") if f'name=\\"{name}\\"' in v41_server.last_grammar] == names
    assert v41_server.last_prompt == usual and usual.endswith("<think>")


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, 75),
        ({"reasoning_effort": 7}, 7),
        ({"reasoning_effort": "none"}, None),
        ({"thinking": {"type": "disabled"}}, None),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "max"}, 100),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"chat_template_kwargs": {"thinking": True, "reasoning_effort": 20}}, 20),
    ],
)
def test_thinking_and_effort(v41_server, fields, effort):
    [choice] = ask(v41_server, "a", extra_body=fields).choices
    assert (
        (f"Reasoning Effort: {effort} " in v41_server.last_prompt)
        == v41_server.last_prompt.endswith("<think>")
        == bool(effort)
    )
    assert (choice.message.reasoning, choice.message.content) == (("a", None) if effort else (None, "a"))


def test_a_request_overrides_the_servers_defaults_in_any_spelling(tmp_path):
    with run_scripted_server(write_deepseek_text_files(tmp_path, "v4.1"), thinking=False, reasoning_effort=9) as server:
        prompts = []
        for fields in {}, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"}:
            ask(server, extra_body=fields)
            prompts.append(server.last_prompt.partition("Effort: ")[2][:2])
    assert prompts == ["", "9 ", "50"]


def test_sampling_is_the_callers_even_while_thinking(v41_server):
    ask(v41_server, temperature=0.25, top_p=0.5, max_completion_tokens=9, extra_body={"top_k": 4, "min_p": 0.125})
    sampling = v41_server.last_sampling_params
    assert (sampling.temperature, sampling.top_p, sampling.max_tokens, sampling.top_k, sampling.min_p) == (
        0.25,
        0.5,
        9,
        4,
        0.125,
    )


def test_a_response_schema_is_asked_for_and_enforced(v41_server):
    class Weather(BaseModel):
        degrees: int

    v41_server.set_replies('cold</think>{"degrees": -3}')
    [choice] = v41_server.openai.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Weather).choices
    assert (choice.message.parsed, choice.message.reasoning) == (Weather(degrees=-3), "cold")
    assert (
        'schema to reply:\n{"properties": {"degrees"' in v41_server.last_prompt
        and '"degrees"' in v41_server.last_grammar
    )


def test_a_past_refusal_is_what_the_assistant_said(v41_server):
    ask(v41_server, messages=[*QUESTION, {"role": "assistant", "content": None, "refusal": "No."}, *QUESTION])
    assert "</think>No.<｜end▁of▁sentence｜>" in v41_server.last_prompt


def test_a_formats_description_reaches_the_prompt(v41_server):
    form = {"name": "a", "description": "A forecast.", "schema": {"description": "In Celsius."}, "strict": True}
    ask(v41_server, response_format={"type": "json_schema", "json_schema": form})
    assert r'{"description": "A forecast.\n\nIn Celsius."}' in v41_server.last_prompt
    form |= {"type": "json_schema", "schema": {"type": "object"}}
    response = v41_server.openai.responses.create(model=MODEL, input="a", text={"format": form})
    assert '{"type": "object", "description": "A forecast."}' in v41_server.last_prompt
    assert response.text.format.to_dict() == form


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
@pytest.mark.parametrize(
    ("fields", "sign"),
    [
        ({"response_format": {"type": "json_object"}}, "object"),
        ({"structured_outputs": {"regex": "ab+"}}, "ab+"),
        ({"guided_json": '{"const": "abc"}'}, "abc"),
        ({"guided_regex": "ab+"}, "ab+"),
        ({"guided_choice": ["abc", "d"]}, "abc"),
        ({"guided_grammar": 'start: "abc"'}, "abc"),
    ],
)
def test_each_way_to_constrain_an_answer_reaches_the_engine(v41_server, route, fields, sign):
    question = {"prompt": "a"} if route == "completions" else {"messages": QUESTION}
    assert v41_server.post(route, **question, **fields).status_code == 200
    assert sign in v41_server.last_grammar


def test_reasoning_can_be_left_out(v41_server):
    answer = ask(v41_server, "why</think>so", extra_body={"include_reasoning": False})
    assert (answer.choices[0].message.reasoning, answer.usage.completion_tokens_details.reasoning_tokens) == (None, 3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_fails_in_mid_reply_is_an_error(v41_server, stream):
    with pytest.raises(openai.APIError, match="response_format: too costly"):
        ask(
            v41_server,
            EngineCoreOutput(0, [], "error", error="too costly"),
            stream=stream,
            response_format={"type": "json_object"},
        )


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
        (
            "tools",
            {
                "tools": [
                    {"function": {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "x"}}}}}
                ]
            },
        ),
        ("tools", {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"oneOf": [CITY]}}}]}),
        ("guided_regex", {"tools": TOOLS, "guided_regex": "a"}),
        ("guided_regex", {"guided_regex": "("}),
        ("response_format", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}),
        ("response_format", {"response_format": {"type": "json_schema", "json_schema": CITY}}),
        ("response_format", {"response_format": {"type": "json_object", "schema": CITY}}),
        ("reasoning_effort", {"reasoning_effort": 0}),
        ("thinking", {"thinking": {"type": "enabled", "style": "terse"}}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
        ("verbosity", {"verbosity": "low"}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("web_search_options", {"web_search_options": {}}),
        ("messages", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(v41_server, field, fields):
    sent = len(v41_server.received_requests)
    response = v41_server.post("chat/completions", **{"messages": QUESTION} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], len(v41_server.received_requests)) == (400, field, sent)
    assert field in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_template_that_knows_no_tools_gets_them_as_text(tmp_path, stream):
    (write_tokenizer(tmp_path) / "config.json").write_text("{}")
    with run_scripted_server(tmp_path) as server:
        [choice] = ask(server, "Wait." + render_hermes_calls(*CALLS), stream=stream, tools=TOOLS).choices
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("Wait.", CALLS, "tool_calls")
        assert server.last_prompt.startswith(
            f"<s><|turn|>system\nYou can call these tools:\n{json.dumps(TOOLS[0]['function'])}\n"
        )

        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in choice.message.tool_calls]
        ask(server, messages=[*QUESTION, choice.message.model_dump(), *results], tools=TOOLS)
        responses = "\nThe tool returned: ok" * 2
        assert f"assistant\nWait.{render_hermes_calls(*CALLS)}</s><|turn|>user{responses}</s>" in server.last_prompt


def test_a_template_with_calls_of_its_own_kind_takes_only_forced_ones(tmp_path):
    source = "{{ tools | tojson }}{% for m in messages %}{{ m.tool_calls[0].function.arguments.city }}{% endfor %}"
    (write_tokenizer(tmp_path, chat_template=source) / "config.json").write_text("{}")
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "time", "arguments": '{"city": "Oslo"}'}}]}
    with run_scripted_server(tmp_path) as server:
        with pytest.raises(openai.BadRequestError, match='tool_choice "auto" cannot read'):
            ask(server, messages=[past], tools=TOOLS)
        [choice] = ask(
            server, render_hermes_calls(CALLS[0])[1:], messages=[past], tools=TOOLS, tool_choice="required"
        ).choices
        assert (calls_of(choice), server.last_prompt) == (CALLS[:1], json.dumps(TOOLS) + "Oslo")
