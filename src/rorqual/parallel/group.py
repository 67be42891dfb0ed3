"""Collectives. Every rank of a group gets the same bits, so what ranks compute for themselves never drifts apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Group:
    rank: int = 0
    size: int = 1
    backend: Any = None  # torch.distributed's, for gloo or NCCL; None for a rank alone

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.backend is not None:
            self.backend.allreduce([x]).wait()
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[n, ...] on each rank -> [size * n, ...]."""
        if self.backend is None:
            return x
        out = x.new_empty(self.size, *x.shape)
        if self.backend.name() == "nccl":
            self.backend._allgather_base(out, x.contiguous()).wait()
        else:
            self.backend.allgather([list(out)], [x.contiguous()]).wait()
        return out.flatten(0, 1)

    def sum_own(self, x: Tensor) -> Tensor:
        """[size * n, ...] on each rank -> this rank's n rows of their sum."""
        if self.backend is None or self.backend.name() != "nccl":
            return self.sum(x).chunk(self.size)[self.rank]
        out = torch.empty_like(x[: len(x) // self.size])
        self.backend._reduce_scatter_base(out, x).wait()
        return out
