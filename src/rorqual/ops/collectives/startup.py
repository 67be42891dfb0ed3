"""Sets up symmetric memory for the sums across ranks, and checks it against NCCL on this machine.

All processes take each step together and then compare their outcomes, so either all use symmetric memory or none does.
"""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor

from rorqual.device.target import can_access_gpu, query_gpu_uuid
from rorqual.errors import EngineError
from rorqual.ops.collectives.reference import sum_ranks
from rorqual.ops.collectives.sums import all_reduce_through_backend
from rorqual.ops.collectives.symmetric_kernels import all_reduce_in_place
from rorqual.ops.common.launch import compile_only
from rorqual.parallel import symmetric_memory
from rorqual.parallel.group import Group
from rorqual.parallel.mesh import Mesh
from rorqual.parallel.symmetric_memory import MAX_RANKS, MAX_SUM_BYTES, SymmetricBuffers
from rorqual.sizes import format_bytes

logger = logging.getLogger(__name__)

# Sums of these sizes are checked and timed. They cover both of the kernel's variants.
_TRIAL_BYTES = (8 << 10, 128 << 10, 1 << 20, 4 << 20, MAX_SUM_BYTES)
_NUM_CHECKED_SUMS = 4  # Each half of the buffer is used again while other ranks may lag behind.
_NUM_TIMED_SUMS = 10
_NUM_TIMINGS = 3
# The ranks start each trial together, so a longer wait means that the GPUs do not see each other's writes.
_TRIAL_TIMEOUT = timedelta(seconds=10)


class _UnusableError(Exception):
    """Says why a group cannot use symmetric memory."""


def enable_symmetric_memory(mesh: Mesh, device: torch.device, dtype: torch.dtype) -> None:
    """Gives symmetric buffers to each group that sums, or logs why it cannot have them. Every process must call it."""
    groups = {"all ranks": mesh.world_group}
    if mesh.tp_group is not mesh.world_group:
        groups["tensor-parallel ranks"] = mesh.tp_group

    for name, group in groups.items():
        if group.size == 1:
            continue
        try:
            group.symmetric_buffers = _create_buffers(mesh, group, device, dtype)
        except _UnusableError as error:
            logger.warning("Sums across %s go through NCCL, and not through symmetric memory: %s", name, error)
        else:
            limit = format_bytes(group.symmetric_buffers.max_sum_bytes)
            logger.info("Sums across %s use symmetric memory up to %s, and NCCL above that", name, limit)


def _create_buffers(mesh: Mesh, group: Group, device: torch.device, dtype: torch.dtype) -> SymmetricBuffers:
    """Returns buffers that have passed the trials. Raises `_UnusableError` in all processes, or in none."""
    locations = mesh.all_gather_object([socket.gethostname(), query_gpu_uuid(device)])
    first_rank = mesh.rendezvous.rank - group.rank  # A group that sums consists of consecutive ranks.
    with _fail_together(mesh):
        _check_locations(locations[first_rank : first_rank + group.size], device)
    with _fail_together(mesh):
        own_buffer = symmetric_memory.allocate_buffer(device)
    with _fail_together(mesh):
        all_buffers = symmetric_memory.map_buffers(own_buffer, group.store, group.rank, group.size)
        buffers = SymmetricBuffers(all_buffers, group.rank, _TRIAL_TIMEOUT)

    # `torch.cuda.device` does nothing for a negative index.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        generator = torch.Generator(device).manual_seed(mesh.rendezvous.rank)
        trial_terms = [
            torch.randn(_NUM_CHECKED_SUMS, num_bytes // dtype.itemsize, dtype=dtype, device=device, generator=generator)
            for num_bytes in _TRIAL_BYTES
        ]
        with _fail_together(mesh), compile_only():
            for terms in trial_terms:
                all_reduce_in_place(terms[0], buffers)
        for terms in trial_terms:
            _check_sums(mesh, group, buffers, terms)
        buffers.max_sum_bytes = _find_max_sum_bytes(mesh, group, buffers, trial_terms)

    buffers.set_timeout(group.timeout)
    return buffers


@contextmanager
def _fail_together(mesh: Mesh) -> Iterator[None]:
    """Waits for all processes after the block, and raises `_UnusableError` in all of them if it failed in any."""
    reason = None
    try:
        yield
    # torch's private API may be missing, or may have changed.
    except (_UnusableError, EngineError, RuntimeError, AttributeError, TypeError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
    for rank, rank_reason in enumerate(mesh.all_gather_object(reason)):
        if rank_reason is not None:
            raise _UnusableError(f"on rank {rank}, {rank_reason}")


def _check_locations(locations: list[list[str]], device: torch.device) -> None:
    """Checks that this rank's GPU can write to those of its group, given each rank's host name and GPU."""
    if len({host_name for host_name, _ in locations}) > 1:
        raise _UnusableError("the group spans several machines")
    if len(locations) > MAX_RANKS:
        raise _UnusableError(f"the group has more than {MAX_RANKS} ranks")
    for _, gpu_uuid in locations:
        if not can_access_gpu(device, gpu_uuid):
            raise _UnusableError(f"GPU {gpu_uuid} is not visible, or allows no peer access")


def _check_sums(mesh: Mesh, group: Group, buffers: SymmetricBuffers, terms: Tensor) -> None:
    """Sums each row of `terms`, and compares the bits with torch's sum of the terms that NCCL gathers."""
    reference_sum = sum_ranks.__wrapped__  # type: ignore[attr-defined]
    expected = torch.stack([reference_sum(group.all_gather(row[None])) for row in terms])
    sums = terms.clone()
    mesh.barrier()
    with _fail_together(mesh):
        for row in sums:
            all_reduce_in_place(row, buffers)
        is_equal = torch.equal(sums, expected)  # This waits for the device.
        buffers.check_health()
        if not is_equal:
            raise _UnusableError(f"a sum of {format_bytes(terms[0].nbytes)} differed from NCCL's")


def _find_max_sum_bytes(mesh: Mesh, group: Group, buffers: SymmetricBuffers, trial_terms: list[Tensor]) -> int:
    """Returns the size up to which symmetric memory is faster than NCCL, which depends on the links between the GPUs.

    Both give the same bits, so noise in the timings cannot change a result.
    """
    max_sum_bytes = 0
    for terms in trial_terms:
        x = torch.zeros_like(terms[0])
        backend_s = _time_sums(mesh, partial(all_reduce_through_backend, x, group), x.device)
        symmetric_s = _time_sums(mesh, partial(all_reduce_in_place, x, buffers), x.device)
        with _fail_together(mesh):
            buffers.check_health()
        if symmetric_s > backend_s:
            break
        max_sum_bytes = x.nbytes

    if not max_sum_bytes:
        raise _UnusableError(f"a small sum took {symmetric_s * 1e6:.0f} us, against NCCL's {backend_s * 1e6:.0f}")
    return max_sum_bytes


def _time_sums(mesh: Mesh, run_sum: Callable[[], object], device: torch.device) -> float:
    """Returns the seconds that one sum takes in the slowest process, so all processes get the same number."""
    timings = []
    for _ in range(_NUM_TIMINGS):
        mesh.barrier()
        start = time.perf_counter()
        for _ in range(_NUM_TIMED_SUMS):
            run_sum()
        torch.get_device_module(device).synchronize(device)
        timings.append((time.perf_counter() - start) / _NUM_TIMED_SUMS)
    return float(max(mesh.all_gather_object(min(timings))))
