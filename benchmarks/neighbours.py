"""How long a client waits for the server while another one misbehaves.

The model is one narrow random layer behind SmolLM2's tokenizer, so that any delay is the server's and not the model's.
A probe sends one-token requests back to back. Each nuisance comes from a process of its own.
"""

import http.client
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

MODEL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 1 << 20}
MODEL |= {"num_attention_heads": 1, "num_key_value_heads": 1}
SENTENCE = "Rorquals are the largest group of baleen whales. "


def post(port, route, body):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", route, body, {"content-type": "application/json"})
    return connection


def repeat(port, route, body, clients):
    """Returns the statuses that it got."""
    data = json.dumps(body).encode()
    with ThreadPoolExecutor(clients) as pool:
        return sorted(set(pool.map(lambda _: post(port, route, data).getresponse().status, range(clients))))


def nobody(port):
    time.sleep(3)


def reader_that_never_reads(port):
    body = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True, "logprobs": 20}
    connection = post(port, "/v1/completions", json.dumps(body))
    time.sleep(30)  # the socket's buffers are full well before this
    connection.close()


def eight_texts_of_30_mb(port):
    return repeat(port, "/v1/completions", {"prompt": SENTENCE * (30_000_000 // len(SENTENCE))}, 8)


def eight_texts_of_a_million_tokens(port):
    return repeat(port, "/tokenize", {"prompt": SENTENCE * 80_000}, 8)


def two_million_token_ids(port):
    return repeat(port, "/v1/completions", {"prompt": [12345] * 2_000_000}, 1)


def fifty_thousand_messages(port):
    body = {"messages": [{"role": "user", "content": SENTENCE}] * 50_000, "max_tokens": 1 << 20}
    return repeat(port, "/v1/chat/completions", body, 1)


def eight_grammars_too_costly_to_compile(port):
    return repeat(port, "/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "a?" * 30_000}}, 8)


def eight_grammars_with_slow_masks(port):
    body = {"prompt": "a", "max_tokens": 100, "structured_outputs": {"regex": r"[\w ,.]{1000,3000}"}}
    return repeat(port, "/v1/completions", body, 8)


def main():
    command = [sys.executable, "-m", "rorqual", "serve", "--port", "0", "--load-format", "dummy", "--device", "cpu"]
    command += ["--hf-overrides", json.dumps(MODEL), "--kv-cache-memory-bytes", "1G", "--disable-log-stats"]
    nuisances = nobody, reader_that_never_reads, eight_texts_of_30_mb, eight_texts_of_a_million_tokens
    nuisances += two_million_token_ids, fifty_thousand_messages
    nuisances += eight_grammars_too_costly_to_compile, eight_grammars_with_slow_masks
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, multiprocessing.Pool(1) as pool:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"Ready on .*:(\d+)", line)))
            # Unread, the pipe would hide the server's errors, and stall it once full.
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            print(f"{'beside':38}{'lasted':>8}{'median':>10}{'worst':>10}  its answers")
            for nuisance in nuisances:
                job, waits = pool.apply_async(nuisance, [port]), []
                while not job.ready():
                    start = time.perf_counter()
                    assert post(port, "/v1/completions", '{"prompt": "a", "max_tokens": 1}').getresponse().status == 200
                    waits.append(time.perf_counter() - start)
                figures = f"{sum(waits):6.1f} s{statistics.median(waits) * 1e3:7.1f} ms{max(waits) * 1e3:7.0f} ms"
                print(f"{nuisance.__name__.replace('_', ' '):38}{figures}  {job.get() or ''}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
