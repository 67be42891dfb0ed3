"""Where a process stands among the ranks. No torch."""

import os
from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError


class Part(NamedTuple):
    """One of some equal parts."""

    number: int = 0
    of: int = 1


class Place(NamedTuple):
    """A rank's share of the model. Neighbouring ranks form a tensor group, which runs the same tokens."""

    tensor: Part = Part()  # of the heads and the vocabulary
    context: Part = Part()  # of a prefill's tokens
    whole_experts: bool = False  # each expert lies on one rank, rather than a slice of it on every rank

    @classmethod
    def of(cls, config: EngineConfig, rank: int, whole_by_default: bool = False) -> "Place":
        """The default depends on the model, so the engine calls this through `Architecture.place`."""
        context, tensor = divmod(rank % config.ranks, config.tensor_parallel_size)
        parts = Part(tensor, config.tensor_parallel_size), Part(context, config.prefill_context_parallel_size)
        chosen = config.enable_expert_parallel
        return cls(*parts, whole_by_default if chosen is None else chosen)

    @property
    def world(self) -> Part:
        """Of the experts."""
        return Part(self.context.number * self.tensor.of + self.tensor.number, self.context.of * self.tensor.of)


class Venue(NamedTuple):
    """How the processes find each other."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1
    store: str | None = None  # a file, if one of them started the others; otherwise torchrun's

    @classmethod
    def from_torchrun(cls, config: EngineConfig) -> "Venue | None":
        if (size := int(os.environ.get("WORLD_SIZE") or 1)) == 1 or "RANK" not in os.environ:
            return None
        if config.ranks not in (1, size):
            needs = f"tensor_parallel_size times prefill_context_parallel_size is {config.ranks}"
            raise ConfigError(f"torchrun started {size} ranks, but {needs}")
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(int(os.environ["RANK"]), size, *local)

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.size or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")


def deal(sizes: np.ndarray, ranks: int, strategy: str) -> np.ndarray:
    """The context rank of each token of some chunks. Either way, early and late tokens are spread evenly."""
    if strategy == "interleave":
        return np.arange(sizes.sum()) % ranks
    pieces = np.arange(2 * ranks)  # of each chunk; the first ones take the remainder
    lengths = (sizes[:, None] + pieces[::-1]) // (2 * ranks)
    turns = np.arange(len(sizes)) * (sizes < len(pieces))  # or every decode would go to the first rank
    return ((np.minimum(pieces, pieces[::-1]) + turns[:, None]) % ranks).flatten().repeat(lengths.flatten())
