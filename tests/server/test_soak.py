"""Sends rounds of mixed requests from 200 clients to a real server whose KV cache is too small for them.

After each round, the metrics must agree with what the clients saw. Over many rounds, memory must not grow.
"""

import asyncio
import json
import random
import re
from collections import Counter

import aiohttp
import psutil
import pytest

from tests.support.checkpoints import write_deepseek_chat
from tests.support.servers import (
    FINISH_REASONS,
    JSON_HEADERS,
    assert_metrics_consistent,
    run_server,
    wait_until,
    write_chat_model,
)

NUM_CLIENTS = 200
MAX_MODEL_LEN = 2048
MAX_OUTPUT_LEN = 24

# The salts are long, so that a request that is never freed shows in the memory readings.
CACHE_SALTS = [letter * 16_000 for letter in "abc"]
# Allocator noise in a reading is up to 7 MiB. Leaking the salts of the last three rounds would add 14 MiB.
MAX_GROWTH_BYTES = 10 << 20

TOOL_PARAMETERS = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": TOOL_PARAMETERS}}]
STRUCTURED_OUTPUTS = [{"regex": "[ab]{3}"}, {"choice": ["aab", "bbb"]}, {"json": {"enum": ["a", "b"]}}]
STRUCTURED_OUTPUT_PATTERN = '[ab]{3}|"[ab]"'

# Each entry has a path, a body and the expected status.
INVALID_REQUESTS = [
    ("/v1/completions", '{"prompt": "a", "temperature": NaN}', 400),
    ("/v1/completions", '{"prompt": ""}', 400),
    ("/v1/completions", '{"prompt": "a", "structured_outputs": {"regex": "("}}', 400),
    ("/v1/completions", json.dumps({"prompt": [5] * 3000}), 400),
    ("/v1/chat/completions", '{"messages": [', 400),
    ("/v1/messages", "[" * 1000, 400),
    ("/v1/responses", '{"input": "a", "model": "other"}', 404),
    ("/tokenize", " " * 70_000, 413),
]
# Each entry has a weight, and then a method, a path and a body.
AUXILIARY_REQUESTS = [
    (3, ("POST", "/tokenize", {"prompt": "hello"})),
    (3, ("POST", "/detokenize", {"tokens": [40, 41]})),
    (3, ("POST", "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]})),
    (1, ("POST", "/reset_prefix_cache", None)),
    (2, ("GET", "/health", None)),
    (2, ("GET", "/metrics", None)),
    (2, ("GET", "/v1/models", None)),
]


def choose_weighted(rng, weighted_options):
    """Chooses from pairs of a weight and an option."""
    weights, options = zip(*weighted_options, strict=True)
    [option] = rng.choices(options, weights)
    return option


def sample_generation_request(rng):
    """Returns the path and body of a random request. Prompts share three prefixes, so some hit the prefix cache."""
    text = rng.choice("xyz") * 24 + "".join(rng.choices("abcdef", k=rng.randrange(1, 16)))
    messages = [{"role": "user", "content": text}]
    max_tokens = rng.randrange(1, MAX_OUTPUT_LEN)

    openai_fields = {"max_tokens": max_tokens, "stream_options": {"include_usage": True}}
    with_stop_strings = openai_fields | {"prompt": text, "n": rng.choice([1, 1, 3]), "stop": ["a", "b"]}
    with_logprobs = openai_fields | {"prompt": [text, text + "!"], "logprobs": 2, "echo": rng.random() < 0.2}
    with_grammar = openai_fields | {
        "prompt": text,
        "structured_outputs": rng.choice(STRUCTURED_OUTPUTS),
        "max_tokens": 8,
    }
    chat = openai_fields | {"messages": messages}
    weighted_requests = [
        (4, ("/v1/completions", with_stop_strings)),
        (4, ("/v1/completions", with_logprobs)),
        (4, ("/v1/completions", with_grammar)),
        (8, ("/v1/chat/completions", chat)),
        (0.5, ("/v1/chat/completions", chat | {"tools": TOOLS, "tool_choice": "required"})),
        (4, ("/v1/messages", {"messages": messages, "max_tokens": max_tokens})),
        (4, ("/v1/responses", {"input": text, "max_output_tokens": max_tokens})),
    ]
    path, body = choose_weighted(rng, weighted_requests)
    return path, body | {"stream": rng.random() < 0.6, "cache_salt": rng.choice(CACHE_SALTS)}


def count_sequences(body):
    prompt = body.get("prompt")
    num_prompts = len(prompt) if isinstance(prompt, list) else 1
    return num_prompts * body.get("n", 1)


def find_last_count(text, field_pattern):
    """Returns the last value of a usage field in a response or stream, or 0 if it has none."""
    values = re.findall(rf'"(?:{field_pattern})":(\d+)', text)
    return int(values[-1]) if values else 0


async def send_and_finish(session, rng, totals):
    path, body = sample_generation_request(rng)
    async with session.post(path, json=body) as response:
        text = await response.text()

    assert response.status == 200, text
    assert '"error":{' not in text.replace(" ", ""), text
    if body["stream"]:
        assert re.search(r"\[DONE]|message_stop|response\.(in)?complete", text), text
    elif "structured_outputs" in body:
        assert re.fullmatch(STRUCTURED_OUTPUT_PATTERN, json.loads(text)["choices"][0]["text"]), text

    totals["finished_seqs"] += count_sequences(body)
    totals["prompt_tokens"] += find_last_count(text, "prompt_tokens|input_tokens")
    totals["prompt_tokens"] += find_last_count(text, "cache_read_input_tokens")
    totals["output_tokens"] += find_last_count(text, "completion_tokens|output_tokens")


async def send_and_disconnect(session, rng, totals):
    """Disconnects while sending the body, while the request is queued, or after the first bytes of its response."""
    path, body = sample_generation_request(rng)
    totals["abandoned_seqs"] += count_sequences(body)

    if rng.random() < 0.2:
        # The response to /health supplies the server's address for a raw connection.
        async with session.get("/health") as response:
            _, writer = await asyncio.open_connection(response.url.host, response.url.port)
        writer.write(b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\n{" % path.encode())
        writer.close()
        await writer.wait_closed()
        return

    async with session.post(path, json=body | {"stream": True}) as response:
        assert response.status == 200
        totals["abandoned_seqs_after_submission"] += count_sequences(body)
        if rng.random() < 0.7:
            await response.content.readany()
        response.close()


async def send_invalid(session, rng, totals):
    path, body, expected_status = rng.choice(INVALID_REQUESTS)
    async with session.post(path, data=body, headers=JSON_HEADERS) as response:
        assert response.status == expected_status
        assert "error" in await response.json()
    totals["rejected_requests"] += 1


async def send_auxiliary(session, rng, totals):
    method, path, body = choose_weighted(rng, AUXILIARY_REQUESTS)
    async with session.request(method, path, json=body) as response:
        assert response.status == 200
        assert await response.read()


async def run_round(url, round_idx, requests_per_client, totals):
    """Runs all the clients concurrently. Nobody disconnects in the first round, so its counters must agree exactly."""
    weights_by_action = {
        send_and_finish: 12,
        send_and_disconnect: 0 if round_idx == 0 else 4,
        send_invalid: 2,
        send_auxiliary: 2,
    }

    async def run_client(client_idx):
        rng = random.Random(round_idx * NUM_CLIENTS + client_idx)
        actions = rng.choices(list(weights_by_action), list(weights_by_action.values()), k=requests_per_client)
        async with aiohttp.ClientSession(url) as session:
            for action in actions:
                await action(session, rng, totals)
                totals["requests"] += 1

    await asyncio.gather(*map(run_client, range(NUM_CLIENTS)))


def assert_metrics_match_clients(metrics, totals):
    """Checks the metrics against the clients' totals. Abandoned requests may add to them, within known bounds."""
    assert_metrics_consistent(metrics)
    num_abandoned = totals["abandoned_seqs"]

    num_finished = sum(metrics["request_success_total", reason] for reason in FINISH_REASONS)
    assert totals["abandoned_seqs_after_submission"] <= num_finished - totals["finished_seqs"] <= num_abandoned
    assert metrics["request_success_total", "abort"] <= num_abandoned
    assert metrics["request_success_total", "error"] == 0
    assert 0 <= metrics["generation_tokens_total"] - totals["output_tokens"] <= MAX_OUTPUT_LEN * num_abandoned
    assert 0 <= metrics["prompt_tokens_total"] - totals["prompt_tokens"] <= MAX_MODEL_LEN * num_abandoned

    # The key of a response counter is its name, its handler and its status.
    num_errors = sum(count for key, count in metrics.items() if key[0] == "http_requests_total" and key[-1] != "200")
    assert num_errors == totals["rejected_requests"]


def start_server(folder, family):
    """Writes a tiny model of the family, and returns the context manager of a server with a small KV cache."""
    flags = ["--max-model-len", MAX_MODEL_LEN, "--max-body-bytes", "64K", "--max-num-seqs", 128]
    if family == "llama":
        write_chat_model(folder)
        speculative_config = json.dumps({"method": "ngram", "num_speculative_tokens": 2})
        flags += ["--kv-cache-memory-bytes", "1200K", "--speculative-config", speculative_config]
    elif family == "v4":
        # DeepSeek's pages are made small, so that even short outputs need new pages.
        write_deepseek_chat(folder, "v4", num_hidden_layers=2, compress_ratios=[0, 4])
        flags += ["--kv-cache-memory-bytes", "600K", "--block-size", 16]
    else:
        write_deepseek_chat(folder, "v4.1")
        flags += ["--kv-cache-memory-bytes", "3M", "--block-size", 16]
    return run_server(folder, *flags)


def run_rounds(server, num_rounds, requests_per_client):
    """Runs and checks the rounds. Returns the resident bytes of each of the server's processes after each round."""
    processes = {"http": psutil.Process(server.process.pid), "engine core": server.engine_core}
    resident_bytes = {name: [] for name in processes}
    totals = Counter()

    for round_idx in range(num_rounds):
        asyncio.run(run_round(str(server.http.base_url), round_idx, requests_per_client, totals))
        server.wait_until_idle()
        metrics = server.metrics()
        assert_metrics_match_clients(metrics, totals)
        for name, process in processes.items():
            resident_bytes[name].append(process.memory_info().rss)

    # The workload must have exercised everything that it is meant to.
    assert totals["requests"] == num_rounds * NUM_CLIENTS * requests_per_client
    for reason in ("stop", "length", "abort"):
        assert metrics["request_success_total", reason] > 0, reason
    assert metrics["num_preemptions_total"] > 0
    assert metrics["prefix_cache_hits_total"] > 0
    return resident_bytes


def assert_exits_with_nothing_in_flight(server):
    server.process.terminate()
    assert server.process.wait() == 0
    assert "Requests in flight: 0," in server.log.read_text()


def test_short_soak(tmp_path):
    with start_server(tmp_path, "llama") as server:
        run_rounds(server, num_rounds=2, requests_per_client=1)
        assert_exits_with_nothing_in_flight(server)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "v4", "v4.1"])
def test_long_soak_leaks_no_memory(tmp_path, family):
    with start_server(tmp_path, family) as server:
        resident_bytes = run_rounds(server, num_rounds=5, requests_per_client=2)
        for readings in resident_bytes.values():
            # Memory may grow during the first two rounds, while pools and caches fill.
            assert readings[-1] - max(readings[:2]) < MAX_GROWTH_BYTES, resident_bytes

        wait_until(lambda: re.search(r"Prefill [\d.]+ tokens/s, output", server.log.read_text()))
        assert_exits_with_nothing_in_flight(server)
