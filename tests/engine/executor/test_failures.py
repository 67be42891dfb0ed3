"""Servers of several ranks: how they start, and how they end."""

import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from rorqual.cli.main import main
from tests.support.driving import EXHAUSTIVE, generate, start_engine
from tests.support.servers import has_exited, run_server, wait_until

FLAGS = "--skip-tokenizer-init", "--kv-cache-memory-bytes", "32M", "--tensor-parallel-size", "2"
SLOW = pytest.mark.skipif(not EXHAUSTIVE, reason="it waits; set RORQUAL_EXHAUSTIVE=1")


@pytest.mark.parametrize(
    ("rank", "number", "busy", "cause"),
    [
        (1, signal.SIGKILL, True, "rank 1 has died"),
        pytest.param(1, signal.SIGSTOP, True, "rank 1 has not answered", marks=SLOW),
        pytest.param(1, signal.SIGKILL, False, "rank 1 has died", marks=SLOW),
        pytest.param(0, signal.SIGKILL, True, "killed", marks=SLOW),
        pytest.param(0, signal.SIGSTOP, False, "its process has hung", marks=SLOW),
    ],
)
def test_when_a_rank_dies_or_hangs_everything_ends(deepseek, rank, number, busy, cause):
    with run_server(deepseek, *FLAGS) as server, ThreadPoolExecutor() as pool:
        ranks = [server.engine_core, *server.engine_core.children()]
        listening = [c.laddr.ip for process in ranks for c in process.net_connections() if c.status == "LISTEN"]
        assert len(ranks) == 2 and set(listening) <= {"127.0.0.1"}
        answer = busy and pool.submit(server.post, "completions", prompt=[5], max_tokens=16_000, ignore_eos=True)
        wait_until(lambda: not busy or server.health()["steps"] > 2)
        ranks[rank].send_signal(number)
        health = wait_until(lambda: (response := server.http.get("/health")).status_code == 503 and response)
        assert cause in health.text and (not answer or cause in answer.result().json()["error"]["message"])
        assert server.process.wait() == 1 and wait_until(lambda: all(map(has_exited, ranks)))


@contextmanager
def torchrun_nodes(log, *models):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = ["-m", "rorqual", "serve", "--port=0", "--device=cpu", *FLAGS, "--ep-size=2", "--enable-prefill-cp"]
    with log.open("w") as output, ExitStack() as cleanup:
        nodes = [
            subprocess.Popen(
                [*launcher, f"--master-port={port}", f"--node-rank={node}", *command, "--model", model], stderr=output
            )
            for node, model in enumerate(models)
        ]
        for node in nodes:
            cleanup.callback(node.terminate)
        yield nodes


def test_two_torchrun_nodes_on_loopback(deepseek, tmp_path):
    with torchrun_nodes(log := tmp_path / "log", deepseek, deepseek) as nodes:
        url = wait_until(lambda: re.search(r"Ready on (\S+)\n", log.read_text()))[1]
        body = {"prompt": list(range(2, 60)), "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        answer = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False).json()
        assert answer["choices"][0]["token_ids"] == generate(start_engine(deepseek), [body["prompt"]], 6)[0].tokens
        assert "tensor 1 x context 2 (interleave), whole experts" in log.read_text()
        processes = [child for node in nodes for child in psutil.Process(node.pid).children(recursive=True)]
        psutil.Process(nodes[0].pid).children()[0].terminate()
        assert wait_until(lambda: all(map(has_exited, processes)))


@SLOW
def test_a_node_that_lacks_the_model_ends_the_other(deepseek, tmp_path):
    with torchrun_nodes(log := tmp_path / "log", deepseek, tmp_path) as nodes:
        assert all(node.wait(timeout=120) for node in nodes)
    assert f"rank 1 failed: {tmp_path} has no config.json" in log.read_text()


def test_bench_forward_starts_its_own_ranks(deepseek, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    cases = "--case=d=3*1@50", "--case=p=21", "--iters=1", "--samples=2", "--routing=balanced"
    flags = "--device=cpu", "--kv-cache-memory-bytes=32M", "-pcp=2", "-ep", f"--output-json={tmp_path / 'r.json'}"
    assert main(["bench", "forward", str(deepseek), *cases, *flags]) == 0
    entries = json.loads((tmp_path / "r.json").read_text())
    assert [[rank["num_local_tokens"] for rank in entry["ranks"]] for entry in entries] == [[3, 3], [11, 10]]
    assert all(rank["finite"] for entry in entries for rank in entry["ranks"])
