"""Tests that the server and its engine core exit together, and that clients are told why."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import SERVE_COMMAND, has_exited, parse_events, run_server, wait_until


@pytest.fixture
def model_flags(chat_model, tmp_path):
    """Flags for a one-layer model with random weights and no tokenizer, which starts and steps quickly."""
    shutil.copy(chat_model / "config.json", tmp_path)
    return [
        str(tmp_path),
        *("--load-format", "dummy"),
        *("--hf-overrides", '{"num_hidden_layers": 1}'),
        *("--kv-cache-memory-bytes", "512M"),
    ]


@pytest.fixture
def server(model_flags):
    with run_server(*model_flags) as server:
        yield server


@pytest.fixture
def pool():
    """A thread pool that is not joined, since a failed test can leave a request hanging until its server is killed."""
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def start_requests(server, pool, max_tokens=100_000):
    """Starts a non-streaming and a streaming request, and returns their futures once both are running."""
    body = {"prompt": [5], "max_tokens": max_tokens, "ignore_eos": True}
    full = pool.submit(server.post, "completions", **body)
    streamed = pool.submit(server.post, "completions", **body, stream=True)
    wait_until(lambda: server.health()["running"] == 2)
    return full, streamed


def wait_until_stopping(server):
    wait_until(lambda: server.http.get("/health").status_code == 503)


def assert_both_fail(full, streamed, reason):
    assert full.result().status_code == 503
    assert reason in full.result().json()["error"]["message"]
    assert reason in parse_events(streamed.result())[-1]["error"]["message"]


def test_engine_core_death_fails_requests_and_stops_the_server(server, pool):
    full, streamed = start_requests(server, pool)
    server.engine_core.kill()
    assert_both_fail(full, streamed, "the engine has died: its process was killed")
    assert server.http.get("/health").status_code == 503
    assert server.post("completions", prompt=[5]).status_code == 503

    assert server.process.wait() == 1
    assert server.log.read_text().splitlines()[-1].startswith("rorqual: error: the engine has died")


def test_engine_core_exits_when_the_server_is_killed(server):
    engine_core = server.engine_core
    server.process.kill()
    assert wait_until(lambda: has_exited(engine_core))


def test_sigterm_to_every_process_drains_requests_and_rejects_new_ones(server, pool):
    max_tokens = 1000
    engine_core = server.engine_core
    full, streamed = start_requests(server, pool, max_tokens)
    engine_core.suspend()  # This keeps the requests from finishing early.

    server.process.terminate()
    engine_core.terminate()
    wait_until_stopping(server)
    server.process.terminate()  # A wrapper script may forward its own SIGTERM, which must not cut the drain short.
    rejected = server.post("completions", prompt=[5])
    assert rejected.status_code == 503
    assert rejected.json()["error"]["message"] == "the server is stopping"
    assert server.metrics()["num_requests_running"] == 2

    engine_core.resume()
    assert full.result().json()["usage"]["completion_tokens"] == max_tokens
    events = parse_events(streamed.result())
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == max_tokens
    assert server.process.wait() == 0
    assert has_exited(engine_core)


@pytest.mark.parametrize(
    ("signum", "shutdown_timeout_s", "repeats_signal"),
    [(signal.SIGTERM, 0.2, False), (signal.SIGINT, 1000, True)],
    ids=["timeout", "second signal"],
)
def test_shutdown_aborts_the_requests_that_remain(model_flags, pool, signum, shutdown_timeout_s, repeats_signal):
    with run_server(*model_flags, "--shutdown-timeout", shutdown_timeout_s) as server:
        engine_core = server.engine_core
        full, streamed = start_requests(server, pool)
        server.process.send_signal(signum)
        if repeats_signal:
            wait_until_stopping(server)
            server.process.send_signal(signum)

        assert_both_fail(full, streamed, "the server is stopping")
        assert server.process.wait() == 0
        assert has_exited(engine_core)


def test_signal_during_loading_exits_quietly(model_flags):
    command = [*SERVE_COMMAND, *model_flags, "--log-level", "warning"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        [engine_core] = wait_until(psutil.Process(process.pid).children)
        process.terminate()
        assert process.stderr.read() == ""
    assert wait_until(lambda: has_exited(engine_core))
