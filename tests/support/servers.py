"""Real `rorqual serve` processes, on free loopback ports."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import write_llama
from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE, write_tokenizer

GRAPH_MODES = "full", "piecewise", "eager"
MAX_MODEL_LEN = 140_000
SERVE_COMMAND = [sys.executable, "-m", "rorqual", "serve", "--port", "0", "--device", "cpu"]


def write_chat_model(folder):
    """A tiny random Llama with a tokenizer and a chat template."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "max_position_embeddings": MAX_MODEL_LEN,
    }
    return write_tokenizer(write_llama(folder, **settings))


def wait_until(condition):
    """Waits for a true value. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def parse_events(response):
    """A stream's JSON events, which must be followed by [DONE]."""
    *payloads, last = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert last == "[DONE]"
    return [json.loads(payload) for payload in payloads]


def parse_metrics(text):
    """Metrics by name, or by name and the values of their own labels. Subtract two readings to see what moved."""
    found = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = sample.name.removeprefix("rorqual:")
            labels = [value for label, value in sample.labels.items() if label not in ("model_name", "engine")]
            found[(name, *labels) if labels else name] = sample.value
    return found


def assert_metrics_consistent(counts):
    """What the metrics of an idle server must show, whatever it has served."""
    ended = sum(counts["request_success_total", reason] for reason in ("stop", "length", "abort", "error"))
    for name in "e2e_request_latency_seconds", "request_queue_time_seconds", "request_generation_tokens":
        assert counts[f"{name}_count"] == ended == counts["request_params_n_sum"]
    assert counts["request_generation_tokens_sum"] == counts["generation_tokens_total"]
    assert counts["request_prompt_tokens_sum"] == counts["prompt_tokens_total"]
    computed = counts["prompt_tokens_total"] - counts["prefix_cache_hits_total"]
    assert counts["request_prefill_kv_computed_tokens_sum"] == computed
    assert counts["iteration_tokens_total_count"] == sum(counts["steps_total", mode] for mode in GRAPH_MODES)
    assert counts["num_requests_running"] == counts["num_requests_waiting"] == counts["kv_cache_usage_perc"] == 0


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log: Path
    http: httpx.Client
    key: str

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.http.base_url}/v1", api_key=self.key, max_retries=0)

    @property
    def engine_core(self):
        [child] = [c for c in psutil.Process(self.process.pid).children() if "engine.core_main" in str(c.cmdline())]
        return child

    def health(self):
        return self.http.get("/health").json()

    def idle(self):
        """Waits until nothing runs, waits or holds a page."""
        wait_until(lambda: not any(map(self.health().get, ("running", "waiting", "used_pages"))))

    def metrics(self):
        return parse_metrics(self.http.get("/metrics", headers={"authorization": ""}).raise_for_status().text)

    def open(self, route, **body):
        """Sends a request, and reads nothing."""
        connection = http.client.HTTPConnection(self.http.base_url.host, self.http.base_url.port)
        headers = {"content-type": "application/json", "authorization": f"Bearer {self.key}"}
        connection.request("POST", f"/v1/{route}", json.dumps(body), headers)
        return connection

    def post(self, route, /, **body):
        """Unlike httpx's own JSON, this can send NaN and half a surrogate pair."""
        path = route if route.startswith("/") else f"/v1/{route}"
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})


@contextmanager
def run_server(*arguments, key="none", env=None):
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen([*SERVE_COMMAND, *map(str, arguments)], stdout=output, stderr=output, env=env)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Ready on (\S+)\n", log.read_text())

        try:
            url = wait_until(address)[1]
            headers = {"authorization": f"Bearer {key}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield ServerProcess(process, log, http, key)
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
            process.wait()
