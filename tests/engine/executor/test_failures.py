"""Tests how servers and benchmarks with several ranks start, and how they end when a rank fails."""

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
from tests.support.driving import generate, start_engine
from tests.support.servers import has_exited, run_server, wait_until

SERVE_FLAGS = ["--skip-tokenizer-init", "--kv-cache-memory-bytes=32M", "--tensor-parallel-size=2"]


def find_listening_addresses(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}


@pytest.mark.parametrize(
    ("rank", "signal_number", "is_busy", "cause"),
    [
        (1, signal.SIGKILL, True, "rank 1 has died"),
        pytest.param(1, signal.SIGSTOP, True, "rank 1 has not answered", marks=pytest.mark.slow),
        pytest.param(1, signal.SIGKILL, False, "rank 1 has died", marks=pytest.mark.slow),
        pytest.param(0, signal.SIGKILL, True, "killed", marks=pytest.mark.slow),
        pytest.param(0, signal.SIGSTOP, False, "its process has hung", marks=pytest.mark.slow),
    ],
)
def test_every_process_ends_when_a_rank_dies_or_hangs(deepseek, rank, signal_number, is_busy, cause):
    with run_server(deepseek, *SERVE_FLAGS) as server, ThreadPoolExecutor() as pool:
        rank_processes = [server.engine_core, *server.engine_core.children()]
        assert len(rank_processes) == 2
        assert find_listening_addresses(rank_processes) <= {"127.0.0.1"}
        if is_busy:
            response_future = pool.submit(server.post, "completions", prompt=[5], max_tokens=16_000, ignore_eos=True)
            wait_until(lambda: server.health()["steps"] > 2)

        def get_failed_health_text():
            response = server.http.get("/health")
            return response.text if response.status_code == 503 else None

        rank_processes[rank].send_signal(signal_number)
        assert cause in wait_until(get_failed_health_text)
        if is_busy:
            assert cause in response_future.result().json()["error"]["message"]
        assert server.process.wait() == 1
        wait_until(lambda: all(has_exited(process) for process in rank_processes))


@contextmanager
def run_torchrun_nodes(log_path, folders):
    """Starts one server on two torchrun nodes, both on loopback, and yields their processes.

    `folders` has the model's path on each node.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    torchrun_command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun_command += ["--master-addr=127.0.0.1", f"--master-port={free_port}"]
    serve_command = ["-m", "rorqual", "serve", "--port=0", "--device=cpu", *SERVE_FLAGS]
    serve_command += ["--ep-size=2", "--enable-prefill-cp"]

    with log_path.open("w") as log_file, ExitStack() as cleanup:
        nodes = []
        for node_rank, folder in enumerate(folders):
            command = [*torchrun_command, f"--node-rank={node_rank}", *serve_command, "--model", folder]
            node = subprocess.Popen(command, stderr=log_file)
            cleanup.callback(node.terminate)
            nodes.append(node)
        yield nodes


def test_two_torchrun_nodes_serve_one_engine_and_end_together(deepseek, tmp_path):
    log_path = tmp_path / "log"
    prompt = list(range(2, 60))
    with run_torchrun_nodes(log_path, [deepseek, deepseek]) as nodes:
        [expected] = generate(start_engine(deepseek), [prompt], max_tokens=6)
        url = wait_until(lambda: re.search(r"Ready on (?P<url>\S+)\n", log_path.read_text()))["url"]
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        response = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
        assert response.json()["choices"][0]["token_ids"] == expected.tokens
        assert "tensor 1 x context 2 (interleave), whole experts" in log_path.read_text()

        processes = [child for node in nodes for child in psutil.Process(node.pid).children(recursive=True)]
        server_process = psutil.Process(nodes[0].pid).children()[0]
        server_process.terminate()
        wait_until(lambda: all(has_exited(process) for process in processes))


@pytest.mark.slow
def test_a_node_that_lacks_the_model_ends_the_other_node(deepseek, tmp_path):
    log_path = tmp_path / "log"
    with run_torchrun_nodes(log_path, [deepseek, tmp_path]) as nodes:
        for node in nodes:
            assert node.wait(timeout=120) != 0
    assert f"rank 1 failed: {tmp_path} has no config.json" in log_path.read_text()


def test_bench_forward_starts_its_own_ranks(deepseek, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The command must not replace pytest's signal handlers.
    result_path = tmp_path / "result.json"
    case_flags = ["--case=d=3*1@50", "--case=p=21", "--iters=1", "--samples=2", "--routing=balanced"]
    engine_flags = ["--device=cpu", "--kv-cache-memory-bytes=32M", "-pcp=2", "-ep"]
    assert main(["bench", "forward", str(deepseek), *case_flags, *engine_flags, f"--output-json={result_path}"]) == 0

    decode_entry, prefill_entry = json.loads(result_path.read_text())
    assert [rank["num_local_tokens"] for rank in decode_entry["ranks"]] == [3, 3]
    assert [rank["num_local_tokens"] for rank in prefill_entry["ranks"]] == [11, 10]
    assert all(rank["finite"] for rank in decode_entry["ranks"] + prefill_entry["ranks"])
