"""Describes which shard of the model and of a batch each rank has. It imports no torch."""

from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig


class Shard(NamedTuple):
    """The part that one rank has of something that is divided equally between `num_ranks` ranks."""

    rank: int = 0
    num_ranks: int = 1


class ParallelRank(NamedTuple):
    """A rank's position along each axis of parallelism.

    Neighboring ranks form a tensor-parallel group, whose members all run the same tokens.
    """

    tp: Shard = Shard()  # Tensor parallelism divides the attention heads and the vocabulary.
    cp: Shard = Shard()  # Context parallelism divides a prefill's tokens.
    enable_expert_parallel: bool = False  # Each expert is on one rank. Otherwise every rank has a slice of each.

    @classmethod
    def from_config(cls, config: EngineConfig, rank: int, expert_parallel_by_default: bool = False) -> "ParallelRank":
        """Finds a process's position. The default for expert parallelism depends on the model.

        The engine therefore calls this through `Architecture.build_parallel_rank`.
        """
        # Processes beyond the model's number of ranks are replicas.
        cp_rank, tp_rank = divmod(rank % config.world_size, config.tensor_parallel_size)
        enable_expert_parallel = config.enable_expert_parallel
        if enable_expert_parallel is None:
            enable_expert_parallel = expert_parallel_by_default
        return cls(
            tp=Shard(tp_rank, config.tensor_parallel_size),
            cp=Shard(cp_rank, config.prefill_context_parallel_size),
            enable_expert_parallel=enable_expert_parallel,
        )

    @property
    def world(self) -> Shard:
        """The position among all ranks, between which the routed experts are divided."""
        return Shard(
            rank=self.cp.rank * self.tp.num_ranks + self.tp.rank, num_ranks=self.cp.num_ranks * self.tp.num_ranks
        )


def assign_cp_ranks(chunk_lens: np.ndarray, cp_size: int, strategy: str) -> np.ndarray:
    """Returns [num_tokens] int64: the context-parallel rank of each token of chunks that lie end to end.

    Late tokens attend to more keys than early ones, so both strategies give every rank some of each. "interleave"
    assigns tokens round-robin. "zigzag" cuts each chunk into 2 * cp_size pieces, and gives a rank two mirrored pieces.
    """
    if strategy == "interleave":
        return np.arange(chunk_lens.sum()) % cp_size

    num_pieces = 2 * cp_size
    piece_indices = np.arange(num_pieces)
    mirrored_indices = piece_indices[::-1]
    # [num_chunks, num_pieces]. The first pieces of a chunk take the remainder.
    piece_lens = (chunk_lens[:, None] + mirrored_indices) // num_pieces
    # Short chunks start on different ranks. Otherwise every decode would go to the first rank.
    first_ranks = np.where(chunk_lens < num_pieces, np.arange(len(chunk_lens)), 0)
    piece_ranks = (np.minimum(piece_indices, mirrored_indices) + first_ranks[:, None]) % cp_size
    return np.repeat(piece_ranks.flatten(), piece_lens.flatten())
