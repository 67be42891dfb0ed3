"""Chooses how the terms of a sum travel between the ranks. Every way gives the same bits.

NCCL's own reductions choose their order from the tensor's size and from an element's place in it. A token's sum would
then depend on its batch, so with more than two ranks the backend only moves the terms, and `sum_ranks` adds them.
"""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.collectives.reference import sum_ranks
from rorqual.parallel.group import Group
from rorqual.parallel.mesh import Mesh

# Up to this size of all the ranks' terms together, a sum is bound by latency. Every rank then receives all the terms,
# which takes one exchange. Above it, each rank sums one slice and shares the result, which takes two.
MAX_ONE_SHOT_BYTES = 2 << 20
# Slices are a multiple of this many elements long, so that the kernels use wide accesses and need only one variant.
SLICE_ALIGNMENT = 16


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Returns the sum of the ranks' contiguous [num_tokens, width] tensors on every rank. It may overwrite `x`."""
    if group.backend is None:
        return x
    buffers = group.symmetric_buffers
    if buffers is not None and 0 < x.nbytes <= buffers.max_sum_bytes and x.shape[-1] % SLICE_ALIGNMENT == 0:
        _import_symmetric_kernels().all_reduce_in_place(x, buffers)
        return x
    return all_reduce_through_backend(x, group)


def all_reduce_through_backend(x: Tensor, group: Group) -> Tensor:
    """Does what `all_reduce` does, without symmetric memory."""
    if group.size <= 2:
        return group.all_reduce(x)  # Two terms have the same sum in either order.
    if x.nbytes * group.size <= MAX_ONE_SHOT_BYTES:
        return sum_ranks(group.all_gather(x.view(1, -1))).view_as(x)
    return _sum_slices_and_share(x[None], group, sharing_group=group)


def reduce_scatter(x: Tensor, mesh: Mesh) -> Tensor:
    """Sums contiguous tensors over all ranks of the model, and returns this context-parallel rank's rows of the sum.

    `x` is [cp_size * num_tokens, width], and the result is [num_tokens, width]. A row has the bits that `all_reduce`
    over the world group would give it, so it does not matter whether a step's tokens are sharded.
    """
    shards = x.unflatten(0, (mesh.cp_group.size, -1))
    return _sum_slices_and_share(shards, mesh.world_group, sharing_group=mesh.tp_group)


def _sum_slices_and_share(shards: Tensor, group: Group, sharing_group: Group) -> Tensor:
    """Sums [num_shards, ...] over `group`, and returns one shard of the sum.

    `group` consists of one sharing group of consecutive ranks for each shard. A rank sums one slice of its shard.
    """
    flat_shards = shards.flatten(1)
    shard_numel = flat_shards.shape[1]
    num_padding = -shard_numel % (sharing_group.size * SLICE_ALIGNMENT)
    if num_padding:
        flat_shards = pad(flat_shards, (0, num_padding))

    own_slice = sum_ranks(group.all_to_all(flat_shards.view(group.size, -1)))
    return sharing_group.all_gather(own_slice)[:shard_numel].view(shards.shape[1:])


@cache
def _import_symmetric_kernels() -> Any:
    """Imports the kernel on first use, so that the CPU path needs no Triton."""
    return import_module("rorqual.ops.collectives.symmetric_kernels")
