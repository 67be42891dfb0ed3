"""Runs each suite of cases in its own process. The suites compile in parallel, and are then timed one at a time."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.peers import attention, fp8_matmul, indexer, moe
from benchmarks.peers.cases import Case, Comparison, compare
from benchmarks.peers.libraries import Peers, load_peers

Suite = Callable[[Peers], Iterator[Case]]

# The suites of a group run at the same time, so together they must fit in the GPU's memory.
SUITE_GROUPS: list[dict[str, Suite]] = [
    {
        "indexer prefill V4": partial(indexer.prefill_cases, model="V4"),
        "indexer prefill V4.1 ratio 2": partial(indexer.prefill_cases, model="V4.1 ratio 2"),
        "indexer prefill V4.1 ratio 1": partial(indexer.prefill_cases, model="V4.1 ratio 1"),
        "indexer decode V4": partial(indexer.decode_cases, model="V4"),
        "indexer decode V4.1 ratio 2": partial(indexer.decode_cases, model="V4.1 ratio 2"),
        "attention prefill": attention.prefill_cases,
        "attention decode": attention.decode_cases,
        "FP8 matmul": fp8_matmul.cases,
    },
    {
        "experts V4": partial(moe.cases, model="V4"),
        "experts V4.1": partial(moe.cases, model="V4.1"),
    },
]


def run_suites(suites: dict[str, Suite], peers_folder: Path, failures: list[str]) -> Iterator[Comparison]:
    """Yields the result of each case. A suite whose process fails is added to `failures`, and the others go on."""
    context = multiprocessing.get_context("spawn")
    workers = {}
    for name, suite in suites.items():
        pipe, worker_pipe = context.Pipe()
        process = context.Process(target=_run_worker, args=(suite, peers_folder, worker_pipe))
        process.start()
        worker_pipe.close()
        workers[name] = (process, pipe)

    # Nothing is timed until every worker has finished compiling or has died.
    for _, pipe in workers.values():
        pipe.poll(timeout=None)

    for name, (process, pipe) in workers.items():
        with suppress(EOFError):
            pipe.recv()
            pipe.send("measure")
            while True:
                yield pipe.recv()
        process.join()
        if process.exitcode:
            failures.append(f"{name} ended with status {process.exitcode}")


def _run_worker(suite: Suite, peers_folder: Path, pipe: Connection) -> None:
    peers = load_peers(peers_folder)
    torch.set_default_device("cuda")
    torch.set_num_threads(1)

    # If the other workers leave too little memory, the remaining kernels compile when they are first measured.
    with suppress(torch.OutOfMemoryError):
        _compile_kernels(suite, peers)
    torch.cuda.empty_cache()
    pipe.send("compiled")

    pipe.recv()
    torch.manual_seed(0)
    for case in suite(peers):
        pipe.send(compare(case))


def _compile_kernels(suite: Suite, peers: Peers) -> None:
    for case in suite(peers):
        case.ours.calls[0]()
        for stage in case.peer_stages:
            for implementation in stage.values():
                implementation.calls[0]()
