"""The server and its worker end together, and clients are told."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rorqual.frontend.output_processor import OutputProcessor
from rorqual.frontend.prompts import PromptEncoder
from tests.support.scripted import run_scripted_server
from tests.support.servers import SERVE_COMMAND, has_exited, parse_events, run_server, wait_until

ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture
def bare_model(chat_model, tmp_path):
    """Flags for a model that is only a config.json."""
    shutil.copy(chat_model / "config.json", tmp_path)
    return [str(tmp_path), "--load-format", "dummy", "--kv-cache-memory-bytes", "512M"]


@pytest.fixture
def server(bare_model):
    with run_server(*bare_model) as server:
        yield server


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def start_whole_and_streamed(server, pool, **options):
    futures = [pool.submit(server.post, "completions", **ENDLESS | options, stream=stream) for stream in (False, True)]
    wait_until(lambda: server.health()["running"] == 2)
    return futures


def assert_both_fail(whole, streamed, reason):
    assert whole.result().status_code == 503
    assert reason in whole.result().json()["error"]["message"]
    assert reason in parse_events(streamed.result())[-1]["error"]["message"]


def test_token_ids_work_without_a_tokenizer_beside_a_huge_prompt(server, pool):
    huge = pool.submit(server.post, "completions", prompt=[5] * 131_072)
    wait_until(lambda: server.health()["running"] == 1)
    [choice] = server.post("completions", prompt=[3, 4], max_tokens=5, ignore_eos=True, logprobs=0).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert (len(choice["token_ids"]), choice["text"], huge.done()) == (5, "", False)

    assert "no tokenizer" in server.post("completions", prompt="text").json()["error"]["message"]
    assert server.post("chat/completions", messages=[{"role": "user", "content": "a"}]).status_code == 400


def test_the_workers_death_fails_requests_health_and_the_server(server, pool):
    in_flight = start_whole_and_streamed(server, pool)
    server.engine_core.kill()
    assert_both_fail(*in_flight, "the engine has died: its process was killed")
    assert server.http.get("/health").status_code == server.post("completions", prompt=[5]).status_code == 503
    assert server.process.wait() == 1
    assert server.log.read_text().splitlines()[-1].startswith("rorqual: error: the engine has died")


def test_a_fault_in_reading_one_reply_ends_only_its_request(chat_model, monkeypatch):
    with run_scripted_server(chat_model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(OutputProcessor, "process", lambda *_: 1 / 0)
            assert "cannot be read" in server.post("completions", prompt="a", n=2).json()["error"]["message"]
        assert server.post("completions", prompt="a").is_success


def test_running_out_of_memory_for_one_request_is_put_into_words(chat_model, monkeypatch):
    def exhausted(*arguments, **keywords):
        raise MemoryError

    with run_scripted_server(chat_model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(PromptEncoder, "encode", exhausted)
            refused = server.post("/tokenize", prompt="a")
        assert refused.status_code == 503
        assert "ran out of host memory while allocating this request" in refused.text
        assert server.post("completions", prompt="a").is_success


def test_the_worker_dies_with_a_killed_server(server):
    worker = server.engine_core
    server.process.kill()
    assert wait_until(lambda: has_exited(worker))


def test_sigterm_to_every_process_lets_requests_finish_and_refuses_new_ones(server, pool):
    worker, (whole, streamed) = server.engine_core, start_whole_and_streamed(server, pool, max_tokens=1000)
    worker.suspend()  # so that they cannot finish early
    server.process.terminate()
    worker.terminate()
    wait_until(lambda: server.http.get("/health").status_code == 503)
    server.process.terminate()  # as when a wrapper passes its own signal on
    refused = server.post("completions", prompt=[5])
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, "the server is stopping")
    assert server.metrics()["num_requests_running"] == 2

    worker.resume()
    assert whole.result().json()["usage"]["completion_tokens"] == 1000
    assert sum(len(event["choices"][0]["token_ids"]) for event in parse_events(streamed.result())) == 1000
    assert (server.process.wait(), has_exited(worker)) == (0, True)


@pytest.mark.parametrize(("number", "limit"), [(signal.SIGTERM, 0.2), (signal.SIGINT, 1000)])
def test_the_limit_or_a_second_signal_ends_requests_and_both_processes(bare_model, pool, number, limit):
    with run_server(*bare_model, "--shutdown-timeout", limit) as server:
        worker, in_flight = server.engine_core, start_whole_and_streamed(server, pool)
        server.process.send_signal(number)
        if number == signal.SIGINT:
            wait_until(lambda: server.http.get("/health").status_code == 503)
            server.process.send_signal(number)
        assert_both_fail(*in_flight, "the server is stopping")
        assert (server.process.wait(), has_exited(worker)) == (0, True)


def test_a_signal_while_loading_is_quiet(bare_model):
    command = [*SERVE_COMMAND, *bare_model, "--log-level", "warning"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        [worker] = wait_until(psutil.Process(process.pid).children)
        process.terminate()
        assert process.stderr.read() == ""
    assert wait_until(lambda: has_exited(worker))
