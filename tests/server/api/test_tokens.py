"""Tests /tokenize and /detokenize, oversized prompts, and a server that has no tokenizer."""

from unittest import mock

import pytest

from rorqual.server.api import service
from rorqual.text import tokenizer
from tests.support.scripted import MODEL, run_scripted_server, write_deepseek_text_files
from tests.support.tokenizers import CHAT_TEMPLATE

QUESTION = [{"role": "user", "content": "the </think> 🐋"}]
MAX_MODEL_LEN = 2000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model")), MAX_MODEL_LEN) as server:
        yield server


def test_text_longer_than_the_context_round_trips(server):
    text = "<｜User｜>the 🐋<｜end▁of▁sentence｜>" + "x" * MAX_MODEL_LEN
    token_ids = server.tokenizer.encode(text)
    assert server.post("/tokenize", model=MODEL, prompt=text).json() == {
        "count": len(token_ids),
        "max_model_len": MAX_MODEL_LEN,
        "tokens": token_ids,
        "token_strs": None,
    }
    assert server.post("/detokenize", tokens=token_ids).json() == {"prompt": text}


def test_tokenize_can_return_token_strings(server):
    response = server.post("/tokenize", prompt="<think> t", return_token_strs=True)
    assert response.json()["token_strs"] == ["<think>", "Ġt"]


def test_empty_prompt_has_no_tokens(server):
    assert server.post("/tokenize", prompt="").json()["count"] == 0


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"add_generation_prompt": False},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "chat_template_kwargs": {"thinking": False}},
    ],
)
def test_messages_tokenize_to_the_prompt_of_their_chat_completion(server, fields):
    assert server.post("chat/completions", messages=QUESTION, **fields).status_code == 200
    response = server.post("/tokenize", messages=QUESTION, **fields)
    assert response.json()["tokens"] == server.last_request.prompt_token_ids


@pytest.mark.parametrize(
    ("route", "body", "error_field"),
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
def test_invalid_request_is_rejected_with_the_name_of_its_field(server, route, body, error_field):
    response = server.post(route, **body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == error_field


def test_huge_prompt_is_rejected_without_encoding_all_of_it(server, monkeypatch):
    encode_spy = mock.Mock(wraps=tokenizer._encode)
    monkeypatch.setattr(tokenizer, "_encode", encode_spy)
    monkeypatch.setattr(service, "MAX_TOKENIZE_LEN", MAX_MODEL_LEN)

    text = "x" * 1_000_000
    bodies_by_route = {"completions": {"prompt": text}, "responses": {"input": text}, "/tokenize": {"prompt": text}}
    for route, body in bodies_by_route.items():
        assert "the prompt has over" in server.post(route, **body).json()["error"]["message"]

    num_encoded_chars = 0
    for call in encode_spy.call_args_list:
        encoded_texts = call.args[1]
        num_encoded_chars += sum(map(len, encoded_texts))
    assert 0 < num_encoded_chars < len(text) / 2


def test_tokenizer_info_names_the_special_tokens(server):
    info = server.http.get("/tokenizer_info").json()
    assert info == {"eos_token": "<｜end▁of▁sentence｜>", "bos_token": "<｜begin▁of▁sentence｜>", "pad_token": None}

    # This is how lm-eval finds a special token's id.
    response = server.post("/tokenize", prompt=info["eos_token"], add_special_tokens=False)
    assert response.json()["tokens"] == [server.tokenizer.eos_token_id]


def test_tokenizer_info_has_the_source_of_a_jinja_template(scripted_llama):
    assert scripted_llama.http.get("/tokenizer_info").json()["chat_template"] == CHAT_TEMPLATE


def test_one_model_can_be_retrieved(server):
    assert server.openai.models.retrieve(MODEL).max_model_len == MAX_MODEL_LEN
    assert server.http.get("/v1/models/some/other").status_code == 404


def test_server_without_a_tokenizer_accepts_only_token_ids(chat_model):
    with run_scripted_server(chat_model, skip_tokenizer_init=True) as server:
        server.set_replies([10, 11, 12, 13, 14])
        [choice] = server.post("completions", prompt=[3, 4], max_tokens=5, logprobs=0).json()["choices"]
        assert choice["token_ids"] == [10, 11, 12, 13, 14]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token_id}" for token_id in choice["token_ids"]]
        assert choice["text"] == ""

        assert "no tokenizer" in server.post("completions", prompt="text").json()["error"]["message"]
        assert server.post("chat/completions", messages=QUESTION).status_code == 400
        assert "needs a tokenizer" in server.http.get("/tokenizer_info").json()["error"]["message"]
