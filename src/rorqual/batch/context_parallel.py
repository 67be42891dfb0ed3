"""Describes how context parallelism splits a batch."""

from typing import NamedTuple

from torch import Tensor


class Dealing(NamedTuple):
    """How the context ranks' parts, end to end, relate to the whole batch."""

    order: Tensor  # by token of the whole: its place among the parts
    dealt: Tensor  # by place: its token, or any token for padding
    own: Tensor  # by place of this rank: its token, or -1
    tile_of: Tensor  # of this rank's part
    tile_starts: Tensor
