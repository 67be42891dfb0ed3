"""Collectives. Every rank of a group gets the same bits, so what ranks compute for themselves never drifts apart."""

import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from rorqual.heartbeat import waiting_for_ranks

_POLL_INTERVAL = timedelta(seconds=0.5)


@dataclass
class Group:
    rank: int = 0
    size: int = 1
    backend: Any = None  # torch.distributed's, for gloo or NCCL; None for a rank alone
    _aborted: bool = False
    _pending_work: Any = None  # the gloo collective that is being waited for, or was given up

    @property
    def uses_nccl(self) -> bool:
        return _is_nccl(self.backend)

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place."""
        if self.backend is not None:
            self._wait(self.backend.allreduce([x]))
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[n, ...] on each rank -> [size * n, ...]."""
        if self.backend is None:
            return x
        out = x.new_empty(self.size, *x.shape)
        if self.uses_nccl:
            self.backend._allgather_base(out, x.contiguous()).wait()
        else:
            self._wait(self.backend.allgather([list(out)], [x.contiguous()]))
        return out.flatten(0, 1)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """[size * n, ...] on each rank -> this rank's n rows of their sum."""
        if not self.uses_nccl:
            return self.all_reduce(x).chunk(self.size)[self.rank]
        out = torch.empty_like(x[: len(x) // self.size])
        self.backend._reduce_scatter_base(out, x).wait()
        return out

    def abort(self) -> None:
        """Makes the collective in progress fail. Any thread may call it."""
        if (backend := self.backend) is None or self._aborted:
            return
        self._aborted = True
        if _is_nccl(backend):
            backend.abort()

    def close(self) -> None:
        """gloo's threads end with the last reference. If they outlive the interpreter, the process aborts."""
        self.abort()
        if self._pending_work is not None and not _poll_work(self._pending_work):
            # A rank on another machine is stopped or cut off. Dropping the backend would wait for it.
            threading.Thread(target=_keep_backend_alive, args=(self.backend, self._pending_work), daemon=True).start()
        self.backend = self._pending_work = None

    def _wait(self, work: Any) -> None:
        """NCCL makes only the stream wait. gloo blocks this thread and has no abort, so it is waited for in turns."""
        if not self.uses_nccl:
            self._pending_work = work
            with waiting_for_ranks():
                while not _poll_work(work):
                    if self._aborted:
                        raise RuntimeError("the collective was aborted")
            self._pending_work = None
        work.wait()


def _is_nccl(backend: Any) -> bool:
    """Torch 2.16 calls the backend "nccl2"."""
    return backend is not None and str(backend.name()).startswith("nccl")


def _poll_work(work: Any) -> bool:
    """Waits a short while for a gloo collective to succeed or fail. torch raises one type for a timeout and a fault."""
    try:
        work.wait(_POLL_INTERVAL)
    except RuntimeError:
        return bool(work.is_completed())
    return True


def _keep_backend_alive(backend: Any, work: Any) -> None:
    """Keeps a reference to the backend until its collective ends."""
    while not work.is_completed():
        time.sleep(_POLL_INTERVAL.total_seconds())
