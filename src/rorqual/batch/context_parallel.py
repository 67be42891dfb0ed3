"""Describes how context parallelism splits a batch."""

from typing import NamedTuple

from torch import Tensor


class CPIndices(NamedTuple):
    """How the context ranks' parts, end to end, relate to the whole batch."""

    token_to_gathered: Tensor  # by token of the whole: its place among the parts
    gathered_to_token: Tensor  # by place: its token, or any token for padding
    local_to_token: Tensor  # by place of this rank: its token, or -1
    tile_indices: Tensor  # of this rank's part
    tile_starts: Tensor
