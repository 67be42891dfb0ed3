"""Runs several ranks as threads of one process, to test collectives without a model."""

import threading
import time
from concurrent.futures import Future, as_completed
from contextlib import contextmanager

import torch

from rorqual.parallel.mesh import init_mesh, open_store
from rorqual.parallel.rank import ParallelRank, Shard
from rorqual.parallel.rendezvous import Rendezvous


def run_in_threads(work, *arguments_by_rank):
    """Calls `work` for all ranks at once, like `map`, and returns the list of results.

    The first error is raised at once. The other ranks may then wait for that rank forever, so the threads are daemons.
    """

    def run(future, arguments):
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    futures = []
    for arguments in zip(*arguments_by_rank, strict=True):
        futures.append(Future())
        threading.Thread(target=run, args=(futures[-1], arguments), daemon=True).start()
    for future in as_completed(futures):
        future.result()
    return [future.result() for future in futures]


def join_mesh(rank, store_path, tp_size, cp_size=1, device="cpu"):
    """Returns one rank's mesh. All ranks must call it at once."""
    size = tp_size * cp_size
    rendezvous = Rendezvous(
        rank=rank, world_size=size, local_rank=rank, local_world_size=size, store_path=str(store_path)
    )
    parallel_rank = ParallelRank(tp=Shard(rank % tp_size, tp_size), cp=Shard(rank // tp_size, cp_size))
    return init_mesh(parallel_rank, rendezvous, open_store(rendezvous), torch.device(device))


@contextmanager
def open_meshes(folder, tp_size, cp_size=1):
    """Yields the meshes of all ranks, which communicate through gloo."""
    meshes = run_in_threads(lambda rank: join_mesh(rank, folder / "store", tp_size, cp_size), range(tp_size * cp_size))
    try:
        yield meshes
    finally:
        for mesh in meshes:
            mesh.close()


def random_terms(num_ranks, *shape, dtype, device="cpu", seed=0):
    """Returns [num_ranks, *shape] terms whose sums depend on the order, even after rounding to 16 bits."""
    generator = torch.Generator(device).manual_seed(seed)
    terms = torch.randn(num_ranks, *shape, device=device, generator=generator)
    if num_ranks > 2:
        # The first two terms cancel. Added in another order, they absorb the low bits of the others.
        terms[0] *= 8192
        terms[1] = -terms[0]
    return terms.to(dtype)


def sum_in_order(terms):
    return sum(terms.float()).to(terms.dtype)


def let_interpreted_ranks_run_in_threads(monkeypatch):
    """Lets Triton's interpreter run the symmetric all-reduce in several threads. It does nothing on a GPU."""
    import triton.language as tl
    from triton.runtime import interpreter

    from rorqual.ops.collectives import symmetric_kernels
    from rorqual.ops.common.launch import IS_INTERPRETED

    if not IS_INTERPRETED:
        return

    def read_clock():
        time.sleep(1e-3)  # A rank that waits lets the others run.
        return tl.full((), time.monotonic_ns(), tl.int64)

    # The interpreter runs no inline assembly. The GIL orders plain loads and stores.
    monkeypatch.setattr(symmetric_kernels, "globaltimer", read_clock)
    monkeypatch.setattr(symmetric_kernels, "_load_acquire", lambda ptrs: tl.load(ptrs))
    monkeypatch.setattr(symmetric_kernels, "_store_release", lambda ptrs, value, mask: tl.store(ptrs, value, mask))

    # At a function's first call, the interpreter parses it and patches the language. Neither is thread-safe.
    lock = threading.RLock()

    def serialize(function):
        def call_with_lock(*args):
            with lock:
                return function(*args)

        return call_with_lock

    monkeypatch.setattr(interpreter, "_patch_lang", serialize(interpreter._patch_lang))
    monkeypatch.setattr(interpreter.InterpretedFunction, "rewrite", serialize(interpreter.InterpretedFunction.rewrite))

    # The interpreter has one current program, and each thread needs its own.
    current = threading.local()
    for name in ("grid_idx", "grid_dim"):
        attribute = property(
            lambda _, name=name: getattr(current, name), lambda _, value, name=name: setattr(current, name, value)
        )
        monkeypatch.setattr(interpreter.InterpreterBuilder, name, attribute, raising=False)
