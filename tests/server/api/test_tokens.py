"""/tokenize and /detokenize, huge prompts, and what the OpenAPI document and errors say."""

import jsonschema_rs
import pytest

from rorqual.server.api import service
from rorqual.text import tokenizer
from tests.support.scripted import MODEL, run_scripted_server, write_deepseek_text_files

QUESTION = [{"role": "user", "content": "the </think> 🐋"}]
CONTEXT = 2000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model")), CONTEXT) as server:
        yield server


def test_text_goes_to_tokens_and_back(server):
    text = "<｜User｜>the 🐋<｜end▁of▁sentence｜>" + "x" * CONTEXT
    ids = server.tokenizer.encode(text)
    answer = server.post("/tokenize", model=MODEL, prompt=text).json()
    assert answer == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": None}
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": text}
    assert server.post("/tokenize", prompt="<think> t", return_token_strs=True).json()["token_strs"] == [
        "<think>",
        "Ġt",
    ]
    assert server.post("/tokenize", prompt="").json()["count"] == 0


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"add_generation_prompt": False},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "chat_template_kwargs": {"thinking": False}},
    ],
)
def test_messages_get_the_tokens_of_their_chat(server, more):
    assert server.post("chat/completions", messages=QUESTION, **more).status_code == 200
    assert (
        server.post("/tokenize", messages=QUESTION, **more).json()["tokens"]
        == server.received_requests[-1].prompt_token_ids
    )


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, "prompt"),
        ("/tokenize", {"prompt": "\ud83d"}, "prompt"),
        ("/tokenize", {"messages": QUESTION, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"messages": QUESTION, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_refusals(server, route, body, field):
    response = server.post(route, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_a_huge_prompt_is_refused_without_encoding_it_all(server, monkeypatch):
    def counted(backend, texts, add_special_tokens):
        lengths.extend(map(len, texts))
        return encode(backend, texts, add_special_tokens)

    lengths, encode, huge = [], tokenizer._encode, "x" * 1_000_000
    monkeypatch.setattr(tokenizer, "_encode", counted)
    monkeypatch.setattr(service, "MAX_TOKENIZE_LEN", CONTEXT)
    bodies = {"completions": {"prompt": huge}, "responses": {"input": huge}, "/tokenize": {"prompt": huge}}
    for route, body in bodies.items():
        assert "the prompt has over" in server.post(route, **body).json()["error"]["message"]
    assert 0 < sum(lengths) < len(huge) / 2


def test_errors_quote_little_of_a_request_and_escape_it(server):
    odd = "\x1b[31m\r\n\ud83d" + "x" * 5000
    bodies = [
        {odd: 1},
        {odd.replace("\ud83d", ""): 1},
        {"model": odd},
        {"messages": [{"role": odd}]},
        {"messages": [{"role": "user", "content": [{"type": odd.replace("\ud83d", "")}]}]},
        {"messages": [{"role": "user", "content": "a", "task": odd}]},
        {"tools": [{"function": {"name": odd}}]},
        {"tool_choice": {"function": {"name": odd.replace("\ud83d", "")}}},
        {"thinking": {"type": "enabled", odd.replace("\ud83d", ""): 1}},
        {"chat_template_kwargs": {odd: 1}},
        {"logit_bias": {odd: "a"}},
        {"guided_regex": "(" + odd.replace("\ud83d", "")},
    ]
    for body in bodies:
        response = server.post("chat/completions", **{"messages": QUESTION} | body)
        error = response.json()["error"]
        assert response.status_code in (400, 404) and len(response.content) < 1500, body.keys()
        assert error["message"].isprintable() and str(error["param"]).isprintable(), error


def test_the_openapi_document_tells_what_is_accepted(server):
    document = server.http.get("/openapi.json").json()

    def allows(part, value):
        return jsonschema_rs.is_valid(
            part["content"]["application/json"]["schema"] | {"components": document["components"]}, value
        )

    bases = {
        "completions": {"prompt": "a"},
        "chat/completions": {"messages": QUESTION},
        "responses": {"input": QUESTION},
    }
    bases["messages"] = {"messages": QUESTION, "max_tokens": 5}
    changes = [
        {},
        {"stream": None},
        {"unknown": None},
        {"unknown": 1},
        {"metadata": {}},
        {"top_p": 0},
        {"top_p": 0.5},
        {"n": 129},
    ]
    changes += [{"priority": 0}, {"priority": 1}, {"seed": "a"}, {"stop": ""}, {"tools": [{"type": "web_search"}]}]
    for route, base in bases.items():
        operation = document["paths"][f"/v1/{route}"]["post"]
        assert operation["responses"].keys() == {"200", "4XX", "503"}
        for change in changes:
            response = server.post(route, **base | change)
            assert allows(operation["requestBody"], base | change) == (response.status_code == 200), (route, change)
            assert response.status_code == 200 or allows(operation["responses"]["4XX"], response.json())


def test_one_model_can_be_looked_up(server):
    assert server.openai.models.retrieve(MODEL).max_model_len == CONTEXT
    assert server.http.get("/v1/models/some/other").status_code == 404
