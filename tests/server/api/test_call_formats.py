"""A checkpoint with a Llama or Mistral template makes calls and takes their results on every route, without flags."""

import json

import pytest

from tests.support.chat_templates import LLAMA, MISTRAL_ARGS, MISTRAL_LIST, write_template_model
from tests.support.scripted import MODEL, run_scripted_server

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
QUESTION = {"role": "user", "content": "Hi"}
CALLS = [("read", {"path": "a.py"}), ("read", {"path": "b.py"})]

# Each template, and a reply that makes `CALLS` in its format.
MODELS = {
    "llama": (
        LLAMA,
        "<|python_tag|>" + "; ".join(json.dumps({"name": name, "parameters": arguments}) for name, arguments in CALLS),
    ),
    "mistral-list": (
        MISTRAL_LIST,
        "[TOOL_CALLS] " + json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS]),
    ),
    "mistral-args": (
        MISTRAL_ARGS,
        "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in CALLS),
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def server(model_name, tmp_path_factory):
    template, _ = MODELS[model_name]
    with run_scripted_server(write_template_model(tmp_path_factory.mktemp("model"), template)) as server:
        yield server


@pytest.fixture
def reply(model_name):
    _, reply = MODELS[model_name]
    return reply


def run_chat(server, history, stream, **fields):
    """Returns the reply's calls, and the history that follows once they have been answered."""
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    fields |= {"model": MODEL, "messages": history, "tools": tools}
    if stream:
        with server.openai.chat.completions.stream(**fields) as events:
            completion = events.get_final_completion()
    else:
        completion = server.openai.chat.completions.create(**fields)

    message = completion.choices[0].message
    calls = message.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in calls]
    parsed_calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return parsed_calls, [*history, message.model_dump(include={"role", "content", "tool_calls"}), *results]


def run_messages(server, history, stream):
    fields = {
        "model": MODEL,
        "messages": history,
        "max_tokens": 500,
        "tools": [{"name": "read", "input_schema": SCHEMA}],
    }
    if stream:
        with server.anthropic.messages.stream(**fields) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**fields)

    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "found"} for call in calls]
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return [(call.name, call.input) for call in calls], history + turns


def run_responses(server, history, stream):
    fields = {"model": MODEL, "input": history, "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}]}
    if stream:
        with server.openai.responses.stream(**fields) as events:
            response = events.get_final_response()
    else:
        response = server.openai.responses.create(**fields)

    calls = [item for item in response.output if item.type == "function_call"]
    items = [call.model_dump(include={"type", "call_id", "name", "arguments"}) for call in calls]
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "found"} for call in calls]
    return [(call.name, json.loads(call.arguments)) for call in calls], history + items


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("run", [run_chat, run_messages, run_responses])
def test_calls_are_delivered_and_can_be_answered(server, reply, run, stream):
    server.set_replies(reply, "Done.")
    calls, history = run(server, [QUESTION], stream)
    assert calls == CALLS
    first_prompt = server.last_prompt

    run(server, [*history, {"role": "system", "content": "Be brief."}], stream)
    assert server.last_prompt.startswith(first_prompt)
    assert server.last_prompt.count("found") == 2
    assert "Be brief." in server.last_prompt


def test_a_forced_call_is_constrained_to_the_templates_format(server, reply):
    server.set_replies(reply)
    calls, _ = run_chat(
        server, [QUESTION], stream=False, tool_choice={"type": "function", "function": {"name": "read"}}
    )
    assert calls == CALLS[:1]
    assert "tool_call>" not in server.last_grammar


def test_a_call_that_cannot_be_read_does_not_look_like_a_finished_answer(server, reply):
    server.set_replies(reply[: reply.index("a.py")])
    response = server.post("chat/completions", messages=[QUESTION], tools=[{"function": {"name": "read"}}])
    [choice] = response.json()["choices"]
    assert choice["finish_reason"] == "length"
    assert not choice["message"]["content"]
    assert not choice["message"].get("tool_calls")
