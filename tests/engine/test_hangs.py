"""Real processes that hang, or are only slow or suspended. Most wait out the real limits."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rorqual.config import EngineConfig
from rorqual.engine import core_process as process
from rorqual.engine import watchdog
from rorqual.engine.core_process import EngineCoreProcess
from rorqual.engine.executor import connection as link
from rorqual.errors import EngineError
from tests.support.driving import generate, random_prompt, start_engine
from tests.support.servers import has_exited, run_server, wait_until

FLAGS = "--skip-tokenizer-init", "--kv-cache-memory-bytes", "32M"
FAULTS = Path(__file__).parents[1] / "support" / "faults"
ENDLESS = {"prompt": [5], "max_tokens": 16_000, "ignore_eos": True}
PAST_THE_LIMIT_S = 25


def fault(kind, rank, **variables):
    """The environment variables that plant it."""
    path = os.pathsep.join(filter(None, (str(FAULTS), os.environ.get("PYTHONPATH"))))
    return {
        "PYTHONPATH": path,
        "FAULT_KIND": kind,
        "FAULT_PROCESS": "executor.worker" if rank else "core_main",
        **variables,
    }


def ranks_of(server):
    return [server.engine_core, *server.engine_core.children()]


def followers():
    children = (child for child in psutil.Process().children() if not has_exited(child))
    return [child for child in children if "engine.executor.worker" in str(child.cmdline())]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "rank", "kind", "busy", "cause"),
    [
        (1, 0, "stop", False, "has not answered"),
        (1, 0, "stop", True, "has not answered"),
        (1, 0, "lock", False, "made no progress"),
        (1, 0, "spin", True, "made no progress"),
        (1, 0, "spin_with_gil", True, "has not answered"),
        (2, 0, "lock", True, "has hung"),
        (2, 1, "spin", True, "made no progress"),
    ],
)
def test_a_hang_fails_health_and_requests_and_ends_every_process(deepseek, size, rank, kind, busy, cause):
    env = None if kind == "stop" else os.environ | fault(kind, rank)
    with ThreadPoolExecutor() as pool, run_server(deepseek, *FLAGS, f"-tp={size}", env=env) as server:
        ranks = ranks_of(server)
        if busy:
            answer = pool.submit(server.post, "completions", **ENDLESS)
            wait_until(lambda: server.health()["steps"] > 2)
        ranks[rank].send_signal(signal.SIGSTOP if kind == "stop" else signal.SIGUSR1)
        if not busy:
            time.sleep(1)
            answer = pool.submit(server.post, "completions", **ENDLESS)
        assert answer.result().status_code == 503
        assert cause in answer.result().text
        health = server.http.get("/health")
        assert health.status_code == 503
        assert cause in health.text
        assert server.process.wait() == 1
        assert all(map(has_exited, ranks))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "rank"), [(1, 0), (2, 1)])
def test_a_step_on_a_slow_disk_may_outlast_the_limit(v41, size, rank):
    prompt, core = random_prompt(400), start_engine(v41)
    [expected] = generate(core, [prompt], 1)
    tables = core.runner.prefetcher.host_embedding
    rows = len(prompt) * len(tables._sources) * tables.hasher.primes.shape[1]
    env = os.environ | fault("slow_tables", rank, FAULT_ROW_S=str(2 * PAST_THE_LIMIT_S / rows))
    with run_server(v41, *FLAGS, f"-tp={size}", env=env) as server:
        answer = server.post("completions", prompt=prompt, max_tokens=1, temperature=0)
        assert answer.status_code == 200
        assert answer.elapsed.total_seconds() > PAST_THE_LIMIT_S  # Otherwise the fault was not planted.
        assert answer.json()["choices"][0]["token_ids"] == expected.tokens


@pytest.mark.slow
@pytest.mark.parametrize(("size", "with_ranks", "tokens"), [(1, False, 1000), (2, True, 100)])
def test_a_suspended_server_goes_on(llama, size, with_ranks, tokens):
    """Ctrl-Z stops only the HTTP process, and the worker then fills their socket. A container's pause stops all."""
    with ThreadPoolExecutor() as pool, run_server(llama, *FLAGS, f"-tp={size}") as server:
        stopped = [psutil.Process(server.process.pid), *(ranks_of(server) if with_ranks else ())]
        body = ENDLESS | {"max_tokens": tokens, "logprobs": 20}
        answer = pool.submit(server.post, "completions", **body)
        wait_until(lambda: server.health()["steps"] > 2)
        for each in stopped:
            each.suspend()
        time.sleep(PAST_THE_LIMIT_S + 10)
        for each in stopped:
            each.resume()
        assert answer.result().status_code == 200
        assert server.http.get("/health").status_code == 200


def test_a_worker_that_is_stopped_while_it_loads_is_given_up(llama, monkeypatch):
    monkeypatch.setattr(process, "HANG_TIMEOUT_S", 0.1)
    with EngineCoreProcess(EngineConfig(model=str(llama), device="cpu"), llama) as worker:
        (child := psutil.Process(worker._process.pid)).suspend()
        with pytest.raises(EngineError, match="while loading: its process has been stopped"):
            worker.wait_until_ready()
    assert not child.is_running()


@pytest.mark.slow
def test_the_stage_follows_a_worker_that_another_thread_waits_for(llama, tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Reading it blocks, as on a stalled network mount.
    config = EngineConfig(model=str(llama), device="cpu")
    with ThreadPoolExecutor() as pool:
        with EngineCoreProcess(config, tmp_path) as worker:
            waiting = pool.submit(worker.wait_until_ready)
            wait_until(lambda: "headers" in worker.startup_stage or waiting.done())
            assert not waiting.done()
        with pytest.raises(EngineError, match="while loading"):
            waiting.result()


@pytest.mark.slow
def test_a_rank_that_is_stopped_while_it_starts_is_given_up(deepseek):
    before = set(threading.enumerate())
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(start_engine, deepseek, tensor_parallel_size=2)
        [follower] = wait_until(followers)
        follower.suspend()
        with pytest.raises(EngineError, match="rank 1 has not answered"):
            starting.result()
    assert not follower.is_running()
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("can_kill", [True, False])
def test_an_engine_in_this_process_notices_a_hung_rank(deepseek, monkeypatch, can_kill):
    """A rank on another machine cannot be killed, so its collective must be given up."""
    monkeypatch.setattr(watchdog, "HANG_TIMEOUT_S", 3)
    monkeypatch.setattr(link, "SILENCE_TIMEOUT_S", 3)
    for name, value in fault("spin", 1).items():
        monkeypatch.setenv(name, value)
    core = start_engine(deepseek, tensor_parallel_size=2, device="cpu")
    [follower] = followers()
    try:
        if not can_kill:
            monkeypatch.setattr(core.executor, "_processes", [])
        follower.send_signal(signal.SIGUSR1 if can_kill else signal.SIGSTOP)
        with pytest.raises(EngineError, match="made no progress" if can_kill else "rank 1 has not answered"):
            generate(core, [[5, 6]], 100)
        core.close()
    finally:
        if not can_kill:
            follower.kill()
    follower.wait(60)


@pytest.mark.slow
def test_closing_ends_the_ranks_and_every_thread(v41):
    generate(warm := start_engine(v41, device="cpu"), [[5, 6]], 2)  # torch keeps its own pools for good.
    warm.close()
    before = {thread.id for thread in psutil.Process().threads()}
    earlier = set(threading.enumerate())  # Other tests leave engines open.
    core = start_engine(v41, tensor_parallel_size=2, device="cpu")
    core.runner.prefetcher.host_embedding._is_cold = True
    generate(core, [random_prompt(40)], 2)
    [follower] = followers()
    core.close()
    assert not follower.is_running()
    assert set(threading.enumerate()) <= earlier
    wait_until(lambda: {thread.id for thread in psutil.Process().threads()} <= before)  # gloo's too
