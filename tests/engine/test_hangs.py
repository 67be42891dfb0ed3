"""Tests real processes that hang, or that are only slow or suspended. Most of them wait for the real timeouts."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rorqual.config import EngineConfig
from rorqual.engine import core_process, watchdog
from rorqual.engine.core_process import EngineCoreProcess
from rorqual.engine.executor import connection
from rorqual.errors import EngineError
from tests.support.driving import generate, random_prompt, start_engine
from tests.support.servers import has_exited, run_server, wait_until

SERVE_FLAGS = ["--skip-tokenizer-init", "--kv-cache-memory-bytes=32M"]
FAULTS_FOLDER = Path(__file__).parents[1] / "support" / "faults"
ENDLESS_REQUEST = {"prompt": [5], "max_tokens": 16_000, "ignore_eos": True}
LONGER_THAN_TIMEOUT_S = watchdog.HANG_TIMEOUT_S + 5


def build_fault_env(kind, rank):
    """Returns the environment variables that inject a fault into one rank. See `support/faults/sitecustomize.py`."""
    python_path = str(FAULTS_FOLDER)
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    return {
        "PYTHONPATH": python_path,
        "FAULT_KIND": kind,
        "FAULT_PROCESS": "core_main" if rank == 0 else "executor.worker",
    }


def get_rank_processes(server):
    return [server.engine_core, *server.engine_core.children()]


def find_worker_processes():
    """Returns the live workers of the engines that run in this process."""
    children = [child for child in psutil.Process().children() if not has_exited(child)]
    return [child for child in children if "engine.executor.worker" in str(child.cmdline())]


def get_native_thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp_size", "rank", "kind", "is_busy", "cause"),
    [
        (1, 0, "stop", False, "has not answered"),
        (1, 0, "stop", True, "has not answered"),
        (1, 0, "deadlock", False, "made no progress"),
        (1, 0, "spin", True, "made no progress"),
        (1, 0, "spin_with_gil", True, "has not answered"),
        (2, 0, "deadlock", True, "has hung"),
        (2, 1, "spin", True, "made no progress"),
    ],
)
def test_a_hang_fails_health_checks_and_requests_and_ends_every_process(deepseek, tp_size, rank, kind, is_busy, cause):
    env = None if kind == "stop" else os.environ | build_fault_env(kind, rank)
    with ThreadPoolExecutor() as pool, run_server(deepseek, *SERVE_FLAGS, f"-tp={tp_size}", env=env) as server:
        rank_processes = get_rank_processes(server)
        if is_busy:
            response_future = pool.submit(server.post, "completions", **ENDLESS_REQUEST)
            wait_until(lambda: server.health()["steps"] > 2)
        rank_processes[rank].send_signal(signal.SIGSTOP if kind == "stop" else signal.SIGUSR1)
        if not is_busy:
            time.sleep(1)  # The hang must have begun before the request arrives.
            response_future = pool.submit(server.post, "completions", **ENDLESS_REQUEST)

        response = response_future.result()
        assert response.status_code == 503
        assert cause in response.text
        health_response = server.http.get("/health")
        assert health_response.status_code == 503
        assert cause in health_response.text
        assert server.process.wait() == 1
        assert all(has_exited(process) for process in rank_processes)


@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "rank"), [(1, 0), (2, 1)])
def test_a_step_that_reads_a_slow_disk_may_take_longer_than_the_timeout(v41, tp_size, rank):
    prompt = random_prompt(400)
    core = start_engine(v41)
    [expected] = generate(core, [prompt], max_tokens=1)
    engram_tables = core.runner.prefetcher.host_embedding
    num_tables = sum(map(len, engram_tables.tables_by_layer))
    num_rows = len(prompt) * num_tables * engram_tables.hasher.primes.shape[1]

    seconds_per_row = 2 * LONGER_THAN_TIMEOUT_S / num_rows
    env = os.environ | build_fault_env("slow_tables", rank) | {"FAULT_ROW_S": str(seconds_per_row)}
    with run_server(v41, *SERVE_FLAGS, f"-tp={tp_size}", env=env) as server:
        response = server.post("completions", prompt=prompt, max_tokens=1, temperature=0)
        assert response.status_code == 200
        assert response.elapsed.total_seconds() > LONGER_THAN_TIMEOUT_S  # Otherwise the fault was not injected.
        assert response.json()["choices"][0]["token_ids"] == expected.tokens


@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "suspends_ranks", "max_tokens"), [(1, False, 1000), (2, True, 100)])
def test_a_suspended_server_continues_when_it_is_resumed(llama, tp_size, suspends_ranks, max_tokens):
    """Ctrl-Z stops only the HTTP process, whose socket the engine core then fills. Pausing a container stops all."""
    with ThreadPoolExecutor() as pool, run_server(llama, *SERVE_FLAGS, f"-tp={tp_size}") as server:
        processes = [psutil.Process(server.process.pid)]
        if suspends_ranks:
            processes += get_rank_processes(server)
        body = ENDLESS_REQUEST | {"max_tokens": max_tokens, "logprobs": 20}
        response_future = pool.submit(server.post, "completions", **body)
        wait_until(lambda: server.health()["steps"] > 2)

        for process in processes:
            process.suspend()
        time.sleep(LONGER_THAN_TIMEOUT_S + 10)
        for process in processes:
            process.resume()
        assert response_future.result().status_code == 200
        assert server.http.get("/health").status_code == 200


def test_an_engine_core_that_is_stopped_while_it_loads_is_killed(llama, monkeypatch):
    monkeypatch.setattr(core_process, "HANG_TIMEOUT_S", 0.1)
    with EngineCoreProcess(EngineConfig(model=str(llama), device="cpu"), llama) as engine_core:
        child = psutil.Process(engine_core._process.pid)
        child.suspend()
        with pytest.raises(EngineError, match="while loading: its process has been stopped"):
            engine_core.wait_until_ready()
    assert not child.is_running()


@pytest.mark.slow
def test_the_startup_stage_is_updated_while_another_thread_waits_for_the_engine(llama, tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Reading it blocks, as on a stalled network mount.
    config = EngineConfig(model=str(llama), device="cpu")
    with ThreadPoolExecutor() as pool:
        with EngineCoreProcess(config, tmp_path) as engine_core:
            ready_future = pool.submit(engine_core.wait_until_ready)
            wait_until(lambda: "headers" in engine_core.startup_stage or ready_future.done())
            assert not ready_future.done()
        with pytest.raises(EngineError, match="while loading"):
            ready_future.result()


@pytest.mark.slow
def test_a_worker_that_is_stopped_while_it_starts_is_killed(deepseek):
    earlier_threads = set(threading.enumerate())
    with ThreadPoolExecutor() as pool:
        engine_future = pool.submit(start_engine, deepseek, tensor_parallel_size=2)
        [worker] = wait_until(find_worker_processes)
        worker.suspend()
        with pytest.raises(EngineError, match="rank 1 has not answered"):
            engine_future.result()
    assert not worker.is_running()
    assert set(threading.enumerate()) <= earlier_threads


@pytest.mark.slow
@pytest.mark.parametrize("can_kill", [True, False])
def test_an_engine_in_this_process_detects_a_hung_worker(deepseek, monkeypatch, can_kill):
    """A worker on another machine cannot be killed, so rank 0 must abort the collective in which it waits."""
    monkeypatch.setattr(watchdog, "HANG_TIMEOUT_S", 3)
    monkeypatch.setattr(connection, "SILENCE_TIMEOUT_S", 3)
    for name, value in build_fault_env("spin", rank=1).items():
        monkeypatch.setenv(name, value)
    core = start_engine(deepseek, tensor_parallel_size=2, device="cpu")
    [worker] = find_worker_processes()
    try:
        if can_kill:
            worker.send_signal(signal.SIGUSR1)
            cause = "made no progress"
        else:
            monkeypatch.setattr(core.executor._launcher, "processes", {})
            worker.suspend()
            cause = "rank 1 has not answered"
        with pytest.raises(EngineError, match=cause):
            generate(core, [[5, 6]], max_tokens=100)
        core.close()
    finally:
        if not can_kill:
            worker.kill()
    worker.wait(60)


@pytest.mark.slow
def test_closing_ends_the_workers_and_every_thread(v41, monkeypatch):
    # torch never ends its own thread pools, so a first engine starts them.
    first_core = start_engine(v41, device="cpu")
    generate(first_core, [[5, 6]], max_tokens=2)
    first_core.close()
    earlier_native_thread_ids = get_native_thread_ids()
    earlier_threads = set(threading.enumerate())  # Other tests leave engines open.

    core = start_engine(v41, tensor_parallel_size=2, device="cpu")
    monkeypatch.setattr("rorqual.models.deepseek_v41.engram_tables._MIN_THREADED_ROWS", 0)
    generate(core, [random_prompt(40)], max_tokens=2)
    [worker] = find_worker_processes()
    core.close()

    assert not worker.is_running()
    assert set(threading.enumerate()) <= earlier_threads
    wait_until(lambda: get_native_thread_ids() <= earlier_native_thread_ids)  # This includes gloo's threads.
