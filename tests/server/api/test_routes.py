from itertools import accumulate

import openai
import psutil
import pytest

from rorqual.text.tokenizer import Tokenizer
from tests.support.servers import MAX_MODEL_LEN, parse_events
from tests.support.tokenizers import EOS

MESSAGES = [{"role": "user", "content": "hello"}]
SEEDED = {"seed": 3, "temperature": 2, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return Tokenizer(chat_model)


def test_models_are_listed_and_others_refused(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [
        ("tiny", MAX_MODEL_LEN),
        ("alias", MAX_MODEL_LEN),
    ]
    assert server.openai.completions.create(model="alias", prompt="a").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        server.openai.completions.create(model="other", prompt="a")


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer k", "Basic k1"])
def test_the_key_guards_everything_but_health(server, header):
    paths = ["/health", "/v1/models", "/v1/completions", "/openapi.json"]
    statuses = [server.http.get(path, headers={"authorization": header}).status_code for path in paths]
    assert statuses == [200, 401, 401, 401]


def test_the_schema_describes_the_bodies(server):
    assert (
        "top_k"
        in server.http.get("/openapi.json").json()["components"]["schemas"]["ChatCompletionRequest"]["properties"]
    )


def test_only_the_worker_loads_torch(server):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    assert (has_torch(psutil.Process(server.process.pid)), has_torch(server.engine_core)) == (False, True)


def test_a_completion_stream_joins_to_the_whole_answer(server, tokenizer):
    body = SEEDED | {"prompt": ["hello", "中文 w"], "n": 2, "logprobs": 2, "echo": True}
    whole = server.post("completions", **body).json()
    *chunks, last = parse_events(
        server.post("completions", **body, stream=True, stream_options={"include_usage": True})
    )

    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    for choice, prompt in zip(whole["choices"], ["hello", "hello", "中文 w", "中文 w"], strict=True):
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert choice["text"] == prompt + tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for key in ("tokens", "text_offset"):
            assert [item for part in parts for item in part["logprobs"][key]] == choice["logprobs"][key]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (7, 80)


def test_a_chat_stream_joins_to_the_whole_answer(server):
    options = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "top_logprobs": 3, "extra_body": SEEDED}
    [whole] = server.openai.chat.completions.create(**options).choices
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = server.openai.chat.completions.create(**options, stream=True, stream_options=usage)

    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    counts = list(accumulate(len(chunk.choices[0].logprobs.content) for chunk in chunks))
    assert [chunk.usage.completion_tokens for chunk in chunks] == counts
    assert counts[-1] == 20
    assert [len(at.top_logprobs) for at in whole.logprobs.content] == [3] * 20


def test_echo_scores_a_prompt_without_generating(server):
    answer = server.openai.completions.create(model="tiny", prompt="hello wé!", echo=True, max_tokens=0, logprobs=1)
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == ("hello wé!", "length", 0)
    assert choice.logprobs.tokens == ["hello", " w", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 5, 7, 7, 8]
    assert choice.logprobs.token_logprobs[0] is None
    assert all(logprob < 0 for logprob in choice.logprobs.token_logprobs[1:])


def test_prompt_logprobs_have_vllms_shape(server):
    chat = server.post("chat/completions", messages=MESSAGES, prompt_logprobs=0, **SEEDED).json()
    ids = chat["prompt_token_ids"]
    [choice] = server.post("completions", prompt=ids, prompt_logprobs=0, **SEEDED).json()["choices"]
    assert choice["token_ids"] == chat["choices"][0]["token_ids"]
    for first, *rest in (chat["prompt_logprobs"], choice["prompt_logprobs"]):
        assert (first, [list(at) for at in rest]) == (None, [[str(token)] for token in ids[1:]])
        assert rest[0][str(ids[1])].keys() == {"logprob", "rank", "decoded_token"}


def test_usage_counts_cached_tokens(server):
    usages = [server.post("completions", prompt=[7] * 100, cache_salt=salt).json()["usage"] for salt in "aab"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 96, 0]


def test_stop_rules_reach_the_engine(server, tokenizer):
    def ending(bias, **body):
        answer = server.post("completions", prompt="a", logit_bias={bias: 100}, max_tokens=8000, **body).json()
        [choice] = answer["choices"]
        return choice["finish_reason"], choice["stop_reason"], answer["usage"]["completion_tokens"]

    [x] = tokenizer.encode("x")
    assert ending(EOS) == ("stop", None, 1)
    assert ending(EOS, min_tokens=4) == ("stop", None, 5)
    assert ending(x, stop_token_ids=[x]) == ("stop", x, 1)
    assert ending(x, stop=["xxx"]) == ("stop", "xxx", 3)


def test_a_chat_can_continue_and_echo_its_last_message(server, tokenizer):
    messages = [*MESSAGES, {"role": "assistant", "content": [{"type": "text", "text": "wow "}]}]
    options = {"add_generation_prompt": False, "continue_final_message": True, "echo": True, "return_token_ids": True}
    bias = {tokenizer.encode("x")[0]: 100}
    answer = server.post("chat/completions", messages=messages, max_completion_tokens=2, logit_bias=bias, **options)
    assert tokenizer.decode(answer.json()["prompt_token_ids"]).endswith("assistant\nwow ")
    assert answer.json()["choices"][0]["message"]["content"] == "wow xx"


def test_nulls_and_fields_that_change_nothing_are_accepted(server):
    idle = {"user": "ann", "tools": [], "best_of": 1, "stop": None, "stream_options": None, "something_new": None}
    assert server.post("completions", prompt="a", ignore_eos=True, **idle).json()["usage"]["completion_tokens"] == 16
