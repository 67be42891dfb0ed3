"""Tests the model list, completions and chat completions on a real server."""

from contextlib import closing
from itertools import accumulate

import openai
import psutil
import pytest

from rorqual.text.tokenizer import Tokenizer
from tests.support.servers import MAX_MODEL_LEN, parse_events, wait_until
from tests.support.tokenizers import EOS

MESSAGES = [{"role": "user", "content": "hello"}]
MAX_TOKENS = 20
SEEDED = {"seed": 3, "temperature": 2, "max_tokens": MAX_TOKENS, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return Tokenizer(chat_model)


def test_only_the_served_model_names_are_accepted(server):
    models = server.openai.models.list()
    assert [(model.id, model.max_model_len) for model in models] == [("tiny", MAX_MODEL_LEN), ("alias", MAX_MODEL_LEN)]
    assert server.openai.completions.create(model="alias", prompt="a").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        server.openai.completions.create(model="other", prompt="a")


def test_model_list_is_also_codexs_catalog(server):
    entries = server.http.get("/v1/models", params={"client_version": "0.177.4"}).json()["models"]
    assert [entry["slug"] for entry in entries] == ["tiny", "alias"]
    for entry in entries:
        assert entry["context_window"] == MAX_MODEL_LEN
        assert entry["input_modalities"] == ["text"]
        # Either field would replace Codex's own system prompt.
        assert not entry.keys() & {"base_instructions", "model_messages"}


@pytest.mark.parametrize("name", ["sonnet", "opus", "haiku", "claude-haiku-4-5-20251001"])
def test_claudes_names_reach_the_served_model_only_on_messages(server, name):
    assert server.post("messages", model=name, messages=MESSAGES, max_tokens=1).json()["model"] == "tiny"
    assert server.post("messages/count_tokens", model=name, messages=MESSAGES).status_code == 200
    assert server.post("chat/completions", model=name, messages=MESSAGES).status_code == 404
    assert server.post("responses", model=name, input="a").status_code == 404


@pytest.mark.parametrize("name", ["claude", "sonnets", "my-claude-1", "gpt-5"])
def test_other_names_are_not_found_on_messages(server, name):
    assert server.post("messages", model=name, messages=MESSAGES, max_tokens=1).status_code == 404


@pytest.mark.parametrize("stream", [False, True])
def test_message_without_tokens_warms_the_cache(server, stream):
    body = {"model": "tiny", "messages": [{"role": "user", "content": f"{stream} " + "warm " * 40}]}
    if stream:
        with server.anthropic.messages.stream(**body, max_tokens=0) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**body, max_tokens=0)
    assert message.content == []
    assert message.stop_reason == "max_tokens"
    assert message.usage.output_tokens == 0
    assert message.usage.cache_read_input_tokens == 0

    usage = server.anthropic.messages.create(**body, max_tokens=1).usage
    assert usage.input_tokens <= 16  # Only the last page is computed again.
    assert usage.cache_read_input_tokens == message.usage.input_tokens - usage.input_tokens


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer k", "Basic k1"])
def test_wrong_api_key_is_rejected_except_by_health(server, authorization):
    headers = {"authorization": authorization}
    assert server.http.get("/health", headers=headers).status_code == 200
    for path in ("/v1/models", "/v1/completions", "/openapi.json"):
        assert server.http.get(path, headers=headers).status_code == 401, path


def test_openapi_document_describes_the_request_bodies(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert "top_k" in schemas["ChatCompletionRequest"]["properties"]


def test_only_the_engine_core_loads_torch(server):
    def has_loaded_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    assert not has_loaded_torch(psutil.Process(server.process.pid))
    assert has_loaded_torch(server.engine_core)


def test_completion_stream_adds_up_to_the_full_response(server, tokenizer):
    prompts = ["hello", "中文 w"]
    body = SEEDED | {"prompt": prompts, "n": 2, "logprobs": 2, "echo": True}
    full = server.post("completions", **body).json()
    streamed = server.post("completions", **body, stream=True, stream_options={"include_usage": True})
    *chunks, usage_chunk = parse_events(streamed)
    streamed_entries = [entry for chunk in chunks for entry in chunk["choices"]]

    assert [choice["index"] for choice in full["choices"]] == [0, 1, 2, 3]
    for choice in full["choices"]:
        prompt = prompts[choice["index"] // 2]
        assert choice["text"] == prompt + tokenizer.decode(choice["token_ids"], skip_special_tokens=True)

        deltas = [entry for entry in streamed_entries if entry["index"] == choice["index"]]
        assert "".join(delta["text"] for delta in deltas) == choice["text"]
        assert [delta["finish_reason"] for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
        for key in ("tokens", "text_offset"):
            assert [item for delta in deltas for item in delta["logprobs"][key]] == choice["logprobs"][key]

    assert usage_chunk["choices"] == []
    assert usage_chunk["usage"] == full["usage"]
    assert full["usage"]["prompt_tokens"] == 7
    assert full["usage"]["completion_tokens"] == 4 * MAX_TOKENS


def test_chat_stream_adds_up_to_the_full_response(server):
    fields = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "top_logprobs": 3, "extra_body": SEEDED}
    [full] = server.openai.chat.completions.create(**fields).choices
    assert [len(position.top_logprobs) for position in full.logprobs.content] == [3] * MAX_TOKENS

    stream_options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = server.openai.chat.completions.create(**fields, stream=True, stream_options=stream_options)
    entries = [chunk.choices[0] for chunk in chunks]
    assert [entry.delta.role for entry in entries] == ["assistant"] + [None] * (len(entries) - 1)
    assert "".join(entry.delta.content for entry in entries) == full.message.content

    running_totals = list(accumulate(len(entry.logprobs.content) for entry in entries))
    assert [chunk.usage.completion_tokens for chunk in chunks] == running_totals
    assert running_totals[-1] == MAX_TOKENS


def test_echo_returns_prompt_logprobs_without_generating(server):
    completion = server.openai.completions.create(model="tiny", prompt="hello wé!", echo=True, max_tokens=0, logprobs=1)
    [choice] = completion.choices
    assert choice.text == "hello wé!"
    assert choice.finish_reason == "length"
    assert completion.usage.completion_tokens == 0

    assert choice.logprobs.tokens == ["hello", " w", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 5, 7, 7, 8]
    assert choice.logprobs.token_logprobs[0] is None
    assert all(logprob < 0 for logprob in choice.logprobs.token_logprobs[1:])


def test_prompt_logprobs_have_vllms_shape(server):
    chat = server.post("chat/completions", messages=MESSAGES, prompt_logprobs=0, **SEEDED).json()
    prompt = chat["prompt_token_ids"]
    [choice] = server.post("completions", prompt=prompt, prompt_logprobs=0, **SEEDED).json()["choices"]
    assert choice["token_ids"] == chat["choices"][0]["token_ids"]

    for prompt_logprobs in (chat["prompt_logprobs"], choice["prompt_logprobs"]):
        assert prompt_logprobs[0] is None
        assert [list(position) for position in prompt_logprobs[1:]] == [[str(token_id)] for token_id in prompt[1:]]
        [entry] = prompt_logprobs[1].values()
        assert entry.keys() == {"logprob", "rank", "decoded_token"}


def test_usage_counts_cached_tokens_within_a_cache_salt(server):
    def count_cached_tokens(cache_salt):
        usage = server.post("completions", prompt=[7] * 100, cache_salt=cache_salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert count_cached_tokens("a") == 0
    assert count_cached_tokens("a") == 96  # The hit is rounded down to the prefix cache's granularity.
    assert count_cached_tokens("b") == 0


def test_stop_conditions_reach_the_engine(server, tokenizer):
    def repeat_until_stopped(token_id, **fields):
        """Forces the model to repeat one token, and returns the stop reason and the number of tokens."""
        response = server.post("completions", prompt="a", logit_bias={token_id: 100}, max_tokens=8000, **fields)
        completion = response.json()
        [choice] = completion["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["stop_reason"], completion["usage"]["completion_tokens"]

    [x_id] = tokenizer.encode("x")
    assert repeat_until_stopped(EOS) == (None, 1)
    assert repeat_until_stopped(EOS, min_tokens=4) == (None, 5)
    assert repeat_until_stopped(x_id, stop_token_ids=[x_id]) == (x_id, 1)
    assert repeat_until_stopped(x_id, stop=["xxx"]) == ("xxx", 3)


def test_chat_can_continue_and_echo_its_final_message(server, tokenizer):
    [x_id] = tokenizer.encode("x")
    completion = server.post(
        "chat/completions",
        messages=[*MESSAGES, {"role": "assistant", "content": [{"type": "text", "text": "wow "}]}],
        add_generation_prompt=False,
        continue_final_message=True,
        echo=True,
        return_token_ids=True,
        max_completion_tokens=2,
        logit_bias={x_id: 100},
    ).json()
    assert tokenizer.decode(completion["prompt_token_ids"]).endswith("assistant\nwow ")
    assert completion["choices"][0]["message"]["content"] == "wow xx"


def test_nulls_and_fields_without_effect_are_accepted(server):
    fields = {"user": "ann", "tools": [], "best_of": 1, "stop": None, "stream_options": None, "something_new": None}
    completion = server.post("completions", prompt="a", ignore_eos=True, **fields).json()
    assert completion["usage"]["completion_tokens"] == 16  # This is the default `max_tokens` of a completion.


def test_short_request_finishes_during_the_prefill_of_a_huge_prompt(server):
    server.wait_until_idle()
    with closing(server.open_request("completions", prompt=[5] * 131_072)):
        wait_until(lambda: server.health()["running"] == 1)
        completion = server.post("completions", prompt=[3, 4], max_tokens=5, ignore_eos=True).json()
        assert completion["usage"]["completion_tokens"] == 5
        assert server.health()["running"] == 1
    server.wait_until_idle()
