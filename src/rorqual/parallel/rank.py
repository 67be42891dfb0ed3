"""Where a process stands among the ranks. No torch."""

from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig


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


def deal(sizes: np.ndarray, ranks: int, strategy: str) -> np.ndarray:
    """The context rank of each token of some chunks. Either way, early and late tokens are spread evenly."""
    if strategy == "interleave":
        return np.arange(sizes.sum()) % ranks
    pieces = np.arange(2 * ranks)  # of each chunk; the first ones take the remainder
    lengths = (sizes[:, None] + pieces[::-1]) // (2 * ranks)
    turns = np.arange(len(sizes)) * (sizes < len(pieces))  # or every decode would go to the first rank
    return ((np.minimum(pieces, pieces[::-1]) + turns[:, None]) % ranks).flatten().repeat(lengths.flatten())
