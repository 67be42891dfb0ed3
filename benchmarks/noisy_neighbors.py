"""Measures a well-behaved client's latency while another client sends costly requests.

The model is one narrow random layer behind SmolLM2's tokenizer, so that any delay comes from the server and not from
the model. The well-behaved client sends one-token requests back to back. The other client runs in its own process.
"""

import argparse
import http.client
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.results import Results
from benchmarks.servers import run_server
from benchmarks.timing import time_call

MODEL_OVERRIDES = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1 << 20,
}
SENTENCE = "Rorquals are the largest group of baleen whales. "


def post(port: int, route: str, body: str) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", route, body, {"content-type": "application/json"})
    return connection


def post_concurrently(port: int, route: str, body: dict[str, Any], num_clients: int) -> list[int]:
    """Sends the body from several threads at once, and returns the distinct HTTP statuses."""
    encoded = json.dumps(body)
    with ThreadPoolExecutor(num_clients) as pool:
        statuses = pool.map(lambda _: post(port, route, encoded).getresponse().status, range(num_clients))
        return sorted(set(statuses))


def no_neighbor(port: int) -> list[int]:
    time.sleep(3)
    return []


def stream_that_is_never_read(port: int) -> list[int]:
    body = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True, "logprobs": 20}
    connection = post(port, "/v1/completions", json.dumps(body))
    time.sleep(30)  # The socket's buffers fill well within this time.
    connection.close()
    return []


def eight_texts_of_30_mb(port: int) -> list[int]:
    body = {"prompt": SENTENCE * (30_000_000 // len(SENTENCE))}
    return post_concurrently(port, "/v1/completions", body, num_clients=8)


def eight_texts_of_a_million_tokens(port: int) -> list[int]:
    return post_concurrently(port, "/tokenize", {"prompt": SENTENCE * 80_000}, num_clients=8)


def two_million_token_ids(port: int) -> list[int]:
    return post_concurrently(port, "/v1/completions", {"prompt": [12345] * 2_000_000}, num_clients=1)


def fifty_thousand_messages(port: int) -> list[int]:
    body = {"messages": [{"role": "user", "content": SENTENCE}] * 50_000, "max_tokens": 1 << 20}
    return post_concurrently(port, "/v1/chat/completions", body, num_clients=1)


def eight_grammars_too_costly_to_compile(port: int) -> list[int]:
    body = {"prompt": "a", "structured_outputs": {"regex": "a?" * 30_000}}
    return post_concurrently(port, "/v1/completions", body, num_clients=8)


def eight_grammars_with_slow_masks(port: int) -> list[int]:
    body = {"prompt": "a", "max_tokens": 100, "structured_outputs": {"regex": r"[\w ,.]{1000,3000}"}}
    return post_concurrently(port, "/v1/completions", body, num_clients=8)


NEIGHBORS = {
    neighbor.__name__.replace("_", "-"): neighbor
    for neighbor in (
        no_neighbor,
        stream_that_is_never_read,
        eight_texts_of_30_mb,
        eight_texts_of_a_million_tokens,
        two_million_token_ids,
        fifty_thousand_messages,
        eight_grammars_too_costly_to_compile,
        eight_grammars_with_slow_masks,
    )
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--neighbors", nargs="+", choices=NEIGHBORS, default=list(NEIGHBORS))


def run(args: argparse.Namespace, results: Results) -> None:
    flags = [
        "--load-format=dummy",
        "--device=cpu",
        f"--hf-overrides={json.dumps(MODEL_OVERRIDES)}",
        "--kv-cache-memory-bytes=1G",
    ]
    with multiprocessing.Pool(1) as pool, run_server(flags) as (_, port):

        def request_one_token() -> int:
            return post(port, "/v1/completions", '{"prompt": "a", "max_tokens": 1}').getresponse().status

        for name in args.neighbors:
            neighbor = pool.apply_async(NEIGHBORS[name], [port])
            latencies_s = []
            while not neighbor.ready():
                status, latency_s = time_call(request_one_token)
                assert status == 200, f"the well-behaved client got status {status}"
                latencies_s.append(latency_s)
            results.add(
                neighbor=name,
                duration_s=sum(latencies_s),
                median_ms=statistics.median(latencies_s) * 1e3,
                max_ms=max(latencies_s) * 1e3,
                neighbor_statuses=neighbor.get(),
            )
