"""Symmetric memory: one buffer on each GPU of a group, which the kernels of all its ranks can address.

torch allocates and maps the buffers. `ops/collectives/symmetric_kernels.py` describes how a sum uses them.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from rorqual.errors import EngineError

# The module is untyped here, because its classes are private and depend on how torch was built.
c10d: Any = torch._C._distributed_c10d

MAX_RANKS = 16
MAX_PROGRAMS = 64  # So many programs can fill a GPU's links.
MAX_SUM_BYTES = 16 << 20  # This is 2,048 tokens of V4-Flash.

# A buffer starts with [2 phases, MAX_PROGRAMS, MAX_RANKS] int64 flags, which two halves for the data follow. A half has
# room for the terms and the sums of the largest all-reduce, and for the padding of their slices.
FLAG_BYTES = 2 * MAX_PROGRAMS * MAX_RANKS * 8
HALF_BYTES = 2 * MAX_SUM_BYTES + 4096
BUFFER_BYTES = FLAG_BYTES + 2 * HALF_BYTES

STATUS_TIMED_OUT = 1
STATUS_ABORTED = 2

_MAPPING_TIMEOUT = timedelta(seconds=30)


class SymmetricBuffers:
    """The buffers of a group as one rank sees them, and that rank's state of the sums that use them."""

    def __init__(self, buffers: Sequence[Tensor], rank: int, timeout: timedelta) -> None:
        """Takes each rank's [BUFFER_BYTES] uint8 buffer, whose flags must be zero."""
        device = buffers[rank].device
        self.rank = rank
        self.num_ranks = len(buffers)
        self.max_sum_bytes = MAX_SUM_BYTES  # Larger sums go through the group's backend.
        self.set_timeout(timeout)

        self._buffers = buffers
        self.addresses = torch.tensor([buffer.data_ptr() for buffer in buffers], dtype=torch.int64, device=device)
        self.epochs = torch.zeros(MAX_PROGRAMS, dtype=torch.int64, device=device)  # Each is the number of sums so far.
        self.failed_epoch = torch.zeros(1, dtype=torch.int64, device=device)  # It is 0 until a wait fails.
        # The status is in the host's memory, so that either side can write it while a kernel waits. 0 means healthy.
        self.status = torch.zeros(1, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._host_status = self.status.numpy()

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the deadline of each wait for another rank. A CUDA graph keeps the one with which it was captured."""
        self.timeout_ms = timeout // timedelta(milliseconds=1)

    def abort(self) -> None:
        """Ends the wait in progress, and makes its sum fail. Any thread may call it."""
        self._host_status[0] = STATUS_ABORTED

    def check_health(self) -> None:
        """Raises `EngineError` if a sum has failed. It does not wait for the device."""
        status = self._host_status[0]
        if status == STATUS_TIMED_OUT:
            raise EngineError(f"a sum across ranks waited {self.timeout_ms / 1000:g} s for another rank, in vain")
        if status == STATUS_ABORTED:
            raise EngineError("the sums across ranks were aborted")


def allocate_buffer(device: torch.device) -> Tensor:
    """Returns this rank's zeroed [BUFFER_BYTES] uint8 buffer. It involves no other rank."""
    backend = c10d._SymmetricMemory.get_backend(device)
    if backend != "CUDA":
        # The other backends allocate collectively, and need torch.distributed's default group.
        raise RuntimeError(f"torch's symmetric memory is set to the backend {backend}, and not to CUDA")
    buffer: Tensor = c10d._SymmetricMemory.empty_strided_p2p((BUFFER_BYTES,), (1,), torch.uint8, device)
    buffer.zero_()
    torch.cuda.synchronize(device)
    return buffer


def map_buffers(own_buffer: Tensor, store: Any, rank: int, num_ranks: int) -> list[Tensor]:
    """Returns the buffers of all ranks, which stay mapped as long as `own_buffer` lives. Every rank must call it."""
    # torch finds the store and the ranks through a registered process group, which needs no backend. It keeps neither
    # that group nor the Python store alive, so both need a variable.
    group_name = "rorqual_symmetric_memory"
    renumbering_store = _RenumberingStore(store)
    process_group = c10d.ProcessGroup(renumbering_store, rank, num_ranks)
    c10d._register_process_group(group_name, process_group)
    try:
        with _disable_multicast():
            handle = c10d._SymmetricMemory.rendezvous(own_buffer, group_name)
    finally:
        c10d._unregister_process_group(group_name)
    return [
        own_buffer if peer == rank else handle.get_buffer(peer, (BUFFER_BYTES,), torch.uint8)
        for peer in range(num_ranks)
    ]


@contextmanager
def _disable_multicast() -> Iterator[None]:
    """Keeps torch from setting up the switch's multicast, which the sums do not use and which can fail."""
    name = "TORCH_SYMM_MEM_DISABLE_MULTICAST"
    previous = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


class _RenumberingStore(c10d.Store):  # type: ignore[misc]
    """The store for one rendezvous. It limits each wait, and counts torch's exchanges from zero.

    torch's keys have the form PREFIX/EXCHANGE/RANK, where EXCHANGE counts over the life of a process. Rank 0 is the
    user's process and may have run another engine, so its count can be ahead of those of its new workers.
    """

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self._first_exchange: int | None = None

    def set(self, key: str, value: bytes) -> None:
        self._store.set(self._renumber(key), value)

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._renumber(key), amount))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(self._renumber(key)))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait([self._renumber(key) for key in keys], _MAPPING_TIMEOUT)

    def _renumber(self, key: str) -> str:
        match = re.search(r"/(\d+)", key)
        if match is None:
            return key
        exchange = int(match[1])
        if self._first_exchange is None:
            self._first_exchange = exchange
        return f"{key[: match.start()]}/{exchange - self._first_exchange}{key[match.end() :]}"
