"""Describes how the ranks' processes find each other."""

import os
from typing import NamedTuple

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError


class Rendezvous(NamedTuple):
    """A process's rank among all processes and among those on its machine, and the store through which they meet."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # The file of the store, if rank 0 started the other processes. It is None for torchrun's store.
    store_path: str | None = None

    @classmethod
    def from_torchrun(cls, config: EngineConfig) -> "Rendezvous | None":
        """Reads torchrun's environment variables. Returns None unless torchrun started several processes."""
        world_size = int(os.environ.get("WORLD_SIZE") or 1)
        if world_size == 1 or "RANK" not in os.environ:
            return None
        if config.world_size not in (1, world_size):
            raise ConfigError(
                f"torchrun started {world_size} ranks, "
                f"but tensor_parallel_size times prefill_context_parallel_size is {config.world_size}"
            )
        return cls(
            rank=int(os.environ["RANK"]),
            world_size=world_size,
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )

    @property
    def is_single_node(self) -> bool:
        return self.local_world_size == self.world_size or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
