"""Where a process stands among the ranks. No torch."""

from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig


class Shard(NamedTuple):
    """One of some equal parts."""

    rank: int = 0
    num_ranks: int = 1


class ParallelRank(NamedTuple):
    """A rank's share of the model. Neighbouring ranks form a tensor group, which runs the same tokens."""

    tp: Shard = Shard()  # of the heads and the vocabulary
    cp: Shard = Shard()  # of a prefill's tokens
    enable_expert_parallel: bool = False  # each expert lies on one rank, rather than a slice of it on every rank

    @classmethod
    def from_config(cls, config: EngineConfig, rank: int, expert_parallel_by_default: bool = False) -> "ParallelRank":
        """The default depends on the model, so the engine calls this through `Architecture.place`."""
        context, tensor = divmod(rank % config.world_size, config.tensor_parallel_size)
        parts = Shard(tensor, config.tensor_parallel_size), Shard(context, config.prefill_context_parallel_size)
        chosen = config.enable_expert_parallel
        return cls(*parts, expert_parallel_by_default if chosen is None else chosen)

    @property
    def world(self) -> Shard:
        """Of the experts."""
        return Shard(self.cp.rank * self.tp.num_ranks + self.tp.rank, self.cp.num_ranks * self.tp.num_ranks)


def assign_cp_ranks(sizes: np.ndarray, ranks: int, strategy: str) -> np.ndarray:
    """The context rank of each token of some chunks. Either way, early and late tokens are spread evenly."""
    if strategy == "interleave":
        return np.arange(sizes.sum()) % ranks
    pieces = np.arange(2 * ranks)  # of each chunk; the first ones take the remainder
    lengths = (sizes[:, None] + pieces[::-1]) // (2 * ranks)
    turns = np.arange(len(sizes)) * (sizes < len(pieces))  # or every decode would go to the first rank
    return ((np.minimum(pieces, pieces[::-1]) + turns[:, None]) % ranks).flatten().repeat(lengths.flatten())
