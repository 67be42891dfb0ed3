"""Under torchrun, every rank runs each case, and a replay takes as long as it does on the slowest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import torch
from torch import distributed


class Ranks(NamedTuple):
    own: int = 0
    local: int = 0  # on this machine
    size: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Everyone's JSON value, by rank. It also lines the ranks up."""
        if self.size == 1:
            return [value]
        data = msgspec.json.encode(value)
        longest = torch.tensor(len(data))
        distributed.all_reduce(longest, distributed.ReduceOp.MAX)
        own = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(parts, own)
        return [msgspec.json.decode(part.numpy().tobytes()) for part in parts]


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    distributed.init_process_group("gloo")
    try:
        yield Ranks(distributed.get_rank(), int(os.environ.get("LOCAL_RANK", 0)), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
