"""Jobs compile side by side, each in a process of its own, and are then timed one at a time."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from . import attention, experts, indexer, libraries, matrices
from .timing import Case, measure

Job = Callable[[SimpleNamespace], Iterator[Case]]
Row = dict[str, Any]

# The jobs of a wave share the GPU's memory.
WAVES: list[dict[str, Job]] = [
    {f"indexer prefill {model}": partial(indexer.prefill, model=model) for model in indexer.MODELS}
    | {f"indexer decode {model}": partial(indexer.decode, model=model) for model in list(indexer.MODELS)[:2]}
    | {"attention prefill": attention.prefill, "attention decode": attention.decode, "matrices": matrices.products},
    {f"experts {model}": partial(experts.layers, model=model) for model in experts.MODELS},
]


def compare(case: Case) -> Row:
    stages = [{name: measure(entrant) for name, entrant in stage.items()} for stage in case.stages]
    best = [min(stage, key=lambda name, stage=stage: stage[name]["us"]) for stage in stages]
    peer_us, ours = sum(stage[name]["us"] for stage, name in zip(stages, best, strict=True)), measure(case.ours)
    entrants = {name: result for stage in stages for name, result in stage.items()} | {"rorqual": ours}
    times = {"floor_us": case.floor_s * 1e6, "peer_us": peer_us, "us": ours["us"], "ratio": ours["us"] / peer_us}
    return {"operation": case.operation, "shape": case.shape, "best": best, **times, "entrants": entrants}


def work(job: Job, root: Path, parent: Connection) -> None:
    peers = libraries.load(root)
    torch.set_default_device("cuda")
    torch.set_num_threads(1)
    with suppress(torch.OutOfMemoryError):  # what the neighbours leave no room for compiles later
        for case in job(peers):
            for entrant in case.ours, *(entrant for stage in case.stages for entrant in stage.values()):
                entrant.calls[0]()
    case = entrant = None
    torch.cuda.empty_cache()
    parent.send("compiled")
    parent.recv()
    torch.manual_seed(0)
    for case in job(peers):
        parent.send(compare(case))


def run(jobs: dict[str, Job], root: Path, failures: list[str]) -> Iterator[Row]:
    context, workers = multiprocessing.get_context("spawn"), {}
    for name, job in jobs.items():
        pipe, far_end = context.Pipe()
        workers[name] = context.Process(target=work, args=(job, root, far_end)), pipe
        workers[name][0].start()
        far_end.close()
    for _, pipe in workers.values():
        pipe.poll(None)
    for name, (process, pipe) in workers.items():
        with suppress(EOFError):
            pipe.send(pipe.recv())
            while True:
                yield pipe.recv()
        process.join()
        if process.exitcode:
            failures.append(f"{name} ended with status {process.exitcode}")
