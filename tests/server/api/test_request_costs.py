"""What a request costs grows with what it sends and receives, and never with a product of its fields."""

import json

import psutil
import pytest

from rorqual.engine import messages as frames
from rorqual.scheduler.messages import EngineCoreOutput, NewRequest, TokenLogprobs
from rorqual.server.api.openai import response as answers
from rorqual.server.api.openai.request import ChatCompletionRequest, CompletionRequest
from rorqual.server.http import responses as delivery
from rorqual.text.tokenizer import Tokenizer
from tests.support.allocations import measure_peak_bytes
from tests.support.checkpoints import write_llama
from tests.support.scripted import run_scripted_server, write_deepseek_text_files
from tests.support.servers import run_server
from tests.support.tokenizers import write_tokenizer

VOCABULARY = 49_152
MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(
        write_deepseek_text_files(tmp_path_factory.mktemp("model")), vocab_size=VOCABULARY
    ) as server:
        yield server


LARGE = {
    "logit_bias": {str(id): 0.5 for id in range(5000)},
    "stop_token_ids": list(range(10, 10_000)),
    "stop": [f"{n:0400}" for n in range(256)],
    "cache_salt": "s" * 100_000,
    "guided_choice": [f"{n:0100}" for n in range(200)],
}


@pytest.mark.parametrize("field", LARGE)
def test_prompts_and_choices_share_their_settings(server, field):
    def cost(prompts, n, **fields):
        body = CompletionRequest(prompt=[[40]] * prompts, n=n, **fields)
        requests = []
        memory = measure_peak_bytes(lambda: requests.extend(server.service.prepare_completion(body).engine_requests))
        submitted = [NewRequest.from_sequences([choice.sequence for choice in request.choices]) for request in requests]
        return memory, len(frames.encode_frame(frames.AddRequests.from_requests(submitted)))

    setting = {field: LARGE[field]}
    for both, alone, many in zip(cost(32, 4, **setting), cost(1, 1, **setting), cost(32, 4), strict=True):
        assert both < 2 * (alone + many)


def test_the_worker_holds_one_copy_of_the_settings_of_all_prompts(server):
    prompts, bias = [[40], [41] * 16_380], {"7": 1.0}
    assert server.post("completions", prompt=prompts, logit_bias=bias, stop_token_ids=[9], guided_regex="a+").is_success
    first, second = server.received_requests[-2:]
    assert [first.prompt_token_ids, second.prompt_token_ids] == prompts
    assert (first.sampling_params.max_tokens, second.sampling_params.max_tokens) == (16, 4)
    assert second.sampling_params.logit_bias is first.sampling_params.logit_bias == {7: 1.0}
    assert second.sampling_params.stop_token_ids is first.sampling_params.stop_token_ids
    assert second.constraints.grammar is first.constraints.grammar is not None


def test_long_salts_stay_distinct(server):
    for salt in ("s" * 1000 + "a", "s" * 1000 + "b", "s" * 1000 + "a"):
        server.post("completions", prompt="a", cache_salt=salt).raise_for_status()
    first, second, third = (request.cache_salt for request in server.received_requests[-3:])
    assert first == third != second


def test_a_prompt_and_its_scores_are_encoded_once_and_written_in_pieces(server, monkeypatch):
    prompt, ranked = list(range(40, 140)), []
    options = {"echo": True, "logprobs": 5, "prompt_logprobs": 5, "return_token_ids": True}
    answer = server.service.prepare_completion(CompletionRequest(prompt=prompt, n=128, max_tokens=1, **options))
    scores = [TokenLogprobs(token, -1.0, 1, [1, 2, 3, 4, 5], [-2.0] * 5) for token in prompt]
    for index, choice in enumerate(answer.engine_requests[0].choices):
        choice.process(EngineCoreOutput(0, [40], logprobs=scores[:1], prompt_logprobs=None if index else scores[1:]))
    monkeypatch.setattr(
        answers, "build_logprob_dict", lambda *given, real=answers.build_logprob_dict: ranked.append(1) or real(*given)
    )
    sizes = []
    memory = measure_peak_bytes(lambda: sizes.extend(map(len, answer.encode_full_response())))
    assert len(ranked) == len(prompt) - 1
    assert memory < sum(sizes) / 10


def test_an_answer_in_several_writes_is_the_same_json(server, monkeypatch):
    def ask():
        server.set_replies("a", "b", "c")
        return server.post("completions", prompt="Hello", n=3, echo=True, logprobs=2)

    small = ask()
    monkeypatch.setattr(delivery, "_FULL_RESPONSE_WRITE_BYTES", 200)
    large = ask()
    assert int(small.headers["content-length"]) == len(large.content)
    assert large.headers["transfer-encoding"] == "chunked"
    assert large.headers["content-type"] == small.headers["content-type"]
    assert large.json()["choices"] == small.json()["choices"]


def test_a_chats_prompt_is_not_searched_for_each_choice(server, monkeypatch):
    searches, search = [], Tokenizer.ends_in_reasoning
    monkeypatch.setattr(Tokenizer, "ends_in_reasoning", lambda *given: searches.append(1) or search(*given))
    server.service.prepare_chat(ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], n=16))
    assert len(searches) == 1


def test_a_namespace_cannot_multiply_its_description_without_bound(server):
    tools = [{"type": "function", "name": f"f{n}"} for n in range(400)]
    space = {"type": "namespace", "name": "n", "description": "d" * 100_000, "tools": tools}
    response = server.post("responses", input="Hi", tools=[space])
    assert response.status_code == 400
    assert "repeated in each of its tools" in response.json()["error"]["message"]


def test_scores_can_go_beside_text_that_is_not_unicode(server):
    server.set_replies("</think>ab")
    response = server.post("responses", input="Hi", top_logprobs=1, metadata={"half": "\ud83d"})
    assert json.loads(response.content)["output"][0]["content"][0]["logprobs"][0]["token"] == "a"


def status_bytes(process, name):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"prompt": [[40 + n] for n in range(8)], "n": 128, "logit_bias": dict.fromkeys(range(49_000), 1)}, 300),
        ({"prompt": [[40 + n] for n in range(1024)], "logit_bias": dict.fromkeys(range(49_000), 1)}, 300),
        ({"prompt": list(range(320)), "n": 128, "prompt_logprobs": 20}, 250),
        ({"prompt": list(range(320)), "n": 128, "prompt_logprobs": 20, "echo": True, "logprobs": 20}, 250),
    ],
    ids=["choices and a bias", "prompts and a bias", "choices and prompt scores", "choices and an echo"],
)
def test_a_real_server_stays_within_its_memory(tmp_path, body, limit):
    model = write_tokenizer(write_llama(tmp_path, vocab_size=VOCABULARY))
    with run_server(model, "--kv-cache-memory-bytes", "64M") as server:
        server.post("completions", prompt="a", max_tokens=1).raise_for_status()
        processes = [psutil.Process(server.process.pid), server.engine_core]
        before = sum(status_bytes(process, "VmRSS") for process in processes)
        response = server.post("completions", max_tokens=2, **body).raise_for_status()
        growth = sum(status_bytes(process, "VmHWM") for process in processes) - before
    assert response.content.count(b'"finish_reason"') in (128, 1024)
    assert growth < limit * MIB
