"""Index maps between a batch and its context-parallel shards.

Context parallelism (CP) assigns each token of a step to one rank. A token then has an index in three orders:

* The unsharded order is that of the batch as the scheduler built it.
* The local order holds one rank's tokens, followed by padding, so that all shards are as long as the longest.
* The gathered order is what an all-gather returns: the ranks' padded shards, concatenated by rank.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class CPIndices(NamedTuple):
    """The device tensors that convert between the three orders, and the tiles of this rank's shard."""

    # [num_unsharded_tokens] int32. Each token's index in the gathered order.
    token_to_gathered: Tensor
    # [cp_size * shard_len] int32. The unsharded index of each gathered row. Padding maps to token 0.
    gathered_to_token: Tensor
    # [shard_len] int32. The unsharded index of each of this rank's rows. Padding maps to -1.
    local_to_token: Tensor
    # [shard_len] int32. The shard's `Batch.tile_indices`.
    tile_indices: Tensor
    # [num_tiles + 1] int32. The shard's `Batch.tile_starts`.
    tile_starts: Tensor


def compute_gathered_order(cp_ranks: np.ndarray, cp_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Computes the maps between the unsharded order and the gathered order.

    Args:
        cp_ranks: [num_tokens] int. The rank to which each token is assigned.
        cp_size: The number of context-parallel ranks.

    Returns:
        [num_tokens] int, each token's index in the gathered order, and [cp_size, shard_len] int, the token in each
        row of each shard, or -1 for padding.
    """
    tokens_per_rank = np.bincount(cp_ranks, minlength=cp_size)
    shard_len = tokens_per_rank.max()
    holds_token = np.arange(shard_len) < tokens_per_rank[:, None]

    # A stable sort keeps each rank's tokens in the order of the batch.
    token_to_gathered = np.empty_like(cp_ranks)
    token_to_gathered[cp_ranks.argsort(kind="stable")] = np.flatnonzero(holds_token)

    gathered_to_token = np.full(cp_size * shard_len, -1)
    gathered_to_token[token_to_gathered] = np.arange(len(cp_ranks))
    return token_to_gathered, gathered_to_token.reshape(cp_size, shard_len)
