"""The embedding and the head, of which each rank of a tensor group holds a run of rows."""

import torch
from torch import Tensor

from rorqual.ops.linear import CpuFp16Weight, LinearWeight, linear
from rorqual.parallel.group import Group


def embed(table: Tensor, token_ids: Tensor, group: Group) -> Tensor:
    if group.backend is None:
        return table.index_select(0, token_ids)
    own = token_ids - group.rank * len(table)
    rows = own.clamp(0, len(table) - 1)
    return group.all_reduce(table.index_select(0, rows).masked_fill_((rows != own)[:, None], 0))


def head_logits(x: Tensor, head: LinearWeight | CpuFp16Weight, group: Group) -> Tensor:
    """float32 [n, vocabulary], on every rank."""
    return group.all_gather(linear(x, head, torch.float32)[None]).transpose(0, 1).flatten(1).contiguous()
