"""Describes how the ranks' processes find each other."""

import os
from typing import NamedTuple

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError


class Rendezvous(NamedTuple):
    """How the processes find each other."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # on this machine
    local_world_size: int = 1
    store_path: str | None = None  # a file, if one of them started the others; otherwise torchrun's

    @classmethod
    def from_torchrun(cls, config: EngineConfig) -> "Rendezvous | None":
        if (size := int(os.environ.get("WORLD_SIZE") or 1)) == 1 or "RANK" not in os.environ:
            return None
        if config.world_size not in (1, size):
            needs = f"tensor_parallel_size times prefill_context_parallel_size is {config.world_size}"
            raise ConfigError(f"torchrun started {size} ranks, but {needs}")
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(int(os.environ["RANK"]), size, *local)

    @property
    def is_single_node(self) -> bool:
        return self.local_world_size == self.world_size or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
