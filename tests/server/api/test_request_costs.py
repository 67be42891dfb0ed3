"""Tests that a request's cost grows with what it sends and receives, and not with its fields multiplied together."""

import json
from pathlib import Path
from unittest import mock

import psutil
import pytest

from rorqual.engine.messages import AddRequests, encode_frame
from rorqual.frontend.outputs import build_logprob_dict
from rorqual.scheduler.messages import EngineCoreOutput, NewRequest, TokenLogprobs
from rorqual.server.api.openai.request import ChatCompletionRequest, CompletionRequest
from rorqual.text.tokenizer import Tokenizer
from tests.support.allocations import measure_peak_bytes
from tests.support.checkpoints import write_llama
from tests.support.scripted import run_scripted_server, write_deepseek_text_files
from tests.support.servers import run_server
from tests.support.tokenizers import write_tokenizer

VOCAB_SIZE = 49_152
MIB = 1 << 20
LARGE_FIELDS = {
    "logit_bias": {str(token_id): 0.5 for token_id in range(5000)},
    "stop_token_ids": list(range(10, 10_000)),
    "stop": [str(number).zfill(400) for number in range(256)],
    "cache_salt": "s" * 100_000,
    "guided_choice": [str(number).zfill(100) for number in range(200)],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_deepseek_text_files(tmp_path_factory.mktemp("model"))
    with run_scripted_server(folder, vocab_size=VOCAB_SIZE) as server:
        yield server


def measure_completion_costs(server, num_prompts, n, **fields):
    """Returns the peak memory for preparing a completion, and the size of its message to the engine core."""
    api_request = CompletionRequest(prompt=[[40]] * num_prompts, n=n, **fields)
    engine_requests = []

    def prepare():
        engine_requests.extend(server.service.prepare_completion(api_request).engine_requests)

    peak_bytes = measure_peak_bytes(prepare)
    new_requests = []
    for request in engine_requests:
        new_requests.append(NewRequest.from_sequences([choice.sequence for choice in request.choices]))
    message_bytes = len(encode_frame(AddRequests.from_requests(new_requests)))
    return {"peak_bytes": peak_bytes, "message_bytes": message_bytes}


@pytest.mark.parametrize("field", LARGE_FIELDS)
def test_large_field_is_not_copied_for_each_prompt_and_choice(server, field):
    large_field = {field: LARGE_FIELDS[field]}
    combined = measure_completion_costs(server, num_prompts=32, n=4, **large_field)
    field_alone = measure_completion_costs(server, num_prompts=1, n=1, **large_field)
    choices_alone = measure_completion_costs(server, num_prompts=32, n=4)
    for cost in ("peak_bytes", "message_bytes"):
        assert combined[cost] < 2 * (field_alone[cost] + choices_alone[cost]), cost


def test_engine_core_holds_one_copy_of_the_settings_for_all_prompts(server):
    prompts = [[40], [41] * 16_380]
    response = server.post("completions", prompt=prompts, logit_bias={"7": 1.0}, stop_token_ids=[9], guided_regex="a+")
    assert response.is_success

    first, second = server.received_requests[-2:]
    assert [first.prompt_token_ids, second.prompt_token_ids] == prompts
    assert first.sampling_params.max_tokens == 16
    assert second.sampling_params.max_tokens == 4  # This prompt nearly fills the context.

    assert first.sampling_params.logit_bias == {7: 1.0}
    assert first.constraints.grammar is not None
    assert second.sampling_params.logit_bias is first.sampling_params.logit_bias
    assert second.sampling_params.stop_token_ids is first.sampling_params.stop_token_ids
    assert second.constraints.grammar is first.constraints.grammar


def test_long_cache_salts_stay_distinct(server):
    for last_char in "aba":
        server.post("completions", prompt="a", cache_salt="s" * 1000 + last_char).raise_for_status()
    first, second, third = (request.cache_salt for request in server.received_requests[-3:])
    assert first == third
    assert first != second


def test_prompt_logprobs_are_encoded_once_and_written_in_pieces(server, monkeypatch):
    prompt = list(range(40, 140))
    api_request = CompletionRequest(
        prompt=prompt, n=128, max_tokens=1, echo=True, logprobs=5, prompt_logprobs=5, return_token_ids=True
    )
    builder = server.service.prepare_completion(api_request)

    logprobs = [
        TokenLogprobs(token_id=token_id, logprob=-1.0, rank=1, top_token_ids=[1, 2, 3, 4, 5], top_logprobs=[-2.0] * 5)
        for token_id in prompt
    ]
    for index, choice in enumerate(builder.engine_requests[0].choices):
        prompt_logprobs = logprobs[1:] if index == 0 else None
        choice.process(
            EngineCoreOutput(seq_id=0, new_token_ids=[40], logprobs=logprobs[:1], prompt_logprobs=prompt_logprobs)
        )

    spy = mock.Mock(wraps=build_logprob_dict)
    monkeypatch.setattr("rorqual.server.api.openai.response.build_logprob_dict", spy)
    piece_sizes = []
    peak_bytes = measure_peak_bytes(lambda: piece_sizes.extend(map(len, builder.encode_full_response())))
    assert spy.call_count == len(prompt) - 1
    assert peak_bytes < sum(piece_sizes) / 10


def test_response_sent_in_several_writes_is_the_same_json(server, monkeypatch):
    def complete():
        server.set_replies("a", "b", "c")
        return server.post("completions", prompt="Hello", n=3, echo=True, logprobs=2)

    single_write = complete()
    monkeypatch.setattr("rorqual.server.http.responses._FULL_RESPONSE_WRITE_BYTES", 200)
    chunked = complete()

    assert chunked.headers["transfer-encoding"] == "chunked"
    assert chunked.headers["content-type"] == single_write.headers["content-type"]
    assert len(chunked.content) == int(single_write.headers["content-length"])
    assert chunked.json()["choices"] == single_write.json()["choices"]


def test_chat_prompt_is_searched_for_reasoning_markers_once_for_all_choices(server):
    api_request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], n=16)
    with mock.patch.object(Tokenizer, "ends_in_reasoning", wraps=server.tokenizer.ends_in_reasoning) as spy:
        server.service.prepare_chat(api_request)
    assert spy.call_count == 1


def test_namespace_cannot_repeat_its_description_without_limit(server):
    tools = [{"type": "function", "name": f"f{number}"} for number in range(400)]
    namespace = {"type": "namespace", "name": "n", "description": "d" * 100_000, "tools": tools}
    response = server.post("responses", input="Hi", tools=[namespace])
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert "repeated in each of its tools" in response.json()["error"]["message"]


def test_pre_encoded_logprobs_survive_an_unpaired_surrogate_in_the_response(server):
    server.set_replies("</think>ab")
    response = server.post("responses", input="Hi", top_logprobs=1, metadata={"half": "\ud83d"})
    [message] = json.loads(response.content)["output"]
    assert message["content"][0]["logprobs"][0]["token"] == "a"


def read_memory_bytes(process, field):
    """Reads VmRSS (the resident size) or VmHWM (its peak) from /proc."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    [line] = [line for line in lines if line.startswith(field)]
    _, size_kib, _ = line.split()
    return int(size_kib) * 1024


LARGE_BIAS = dict.fromkeys(range(49_000), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "num_choices", "max_growth_mib"),
    [
        ({"prompt": [[40 + i] for i in range(8)], "n": 128, "logit_bias": LARGE_BIAS}, 1024, 300),
        ({"prompt": [[40 + i] for i in range(1024)], "logit_bias": LARGE_BIAS}, 1024, 300),
        ({"prompt": list(range(320)), "n": 128, "prompt_logprobs": 20}, 128, 250),
        ({"prompt": list(range(320)), "n": 128, "prompt_logprobs": 20, "echo": True, "logprobs": 20}, 128, 250),
    ],
    ids=["choices and a bias", "prompts and a bias", "choices and prompt logprobs", "choices and an echo"],
)
def test_memory_of_a_real_server_stays_bounded(tmp_path, body, num_choices, max_growth_mib):
    model = write_tokenizer(write_llama(tmp_path, vocab_size=VOCAB_SIZE))
    with run_server(model, "--kv-cache-memory-bytes", "64M") as server:
        server.post("completions", prompt="a", max_tokens=1).raise_for_status()
        processes = [psutil.Process(server.process.pid), server.engine_core]
        initial_bytes = sum(read_memory_bytes(process, "VmRSS") for process in processes)
        response = server.post("completions", max_tokens=2, **body).raise_for_status()
        peak_bytes = sum(read_memory_bytes(process, "VmHWM") for process in processes)

    assert response.content.count(b'"finish_reason"') == num_choices
    assert peak_bytes - initial_bytes < max_growth_mib * MIB
