"""Routed experts in device memory and in the host's. `ops.residency` decides which are where.

An expert is one record of bytes. The device has one pool of slots: each layer's own, then the staging buffers. Each
layer has a block of host memory for the rest. Transfers run on a stream of their own, beside the step.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.device.pinned import pinned_bytes
from rorqual.errors import allocating
from rorqual.offload.experts.slots import ALIGNMENT, ExpertShares
from rorqual.ops.expert_moves import Residency, move_experts, place_experts
from rorqual.ops.linear import Matrix
from rorqual.ops.moe import Groups, Router, group_by_expert, route
from rorqual.sizes import in_units, round_up

_NEEDS_ALL = 16  # assignments to an expert, on average, from which even the rare ones are fetched unasked


class ExpertCache:
    def __init__(self, shares: ExpertShares, device: torch.device) -> None:
        self.shares, on_gpu = shares, device.type == "cuda"
        with allocating(f"the expert cache of {in_units(shares.device_bytes)}", "lower expert_cache_bytes"):
            self.slots = torch.empty(shares.slots, shares.record_bytes, dtype=torch.uint8, device=device)
        self.counts = torch.zeros(4, dtype=torch.int64, device=device)  # those of `Residency`, then experts in blocks
        self.transfers, self._reads = (torch.cuda.Stream(device, priority=-1) if on_gpu else None for _ in range(2))
        self.rehearsing = False
        self.layers, firsts = {}, accumulate(shares.kept, initial=0)
        for index, (layer, kept, first) in enumerate(zip(shares.layers, shares.kept, firsts, strict=False)):
            staging = sum(shares.kept) + index % shares.buffers * shares.buffer_slots
            self.layers[layer.name] = CachedLayer(self, range(first, first + kept), layer.experts - kept, staging)
        for (name, before), (next_name, after) in pairwise(self.layers.items()):
            same_model = name.partition(".")[0] == next_name.partition(".")[0]  # the drafter's come after the trunk's
            before.following = after if same_model and shares.buffers > 1 else None

    def traffic(self) -> tuple[int, int, int]:
        """Hits, misses and bytes fetched so far. It does not wait for the step."""
        with torch.cuda.stream(self._reads):
            hits, misses, singly, in_blocks = self.counts.tolist()
        return hits, misses, (singly + in_blocks) * self.shares.record_bytes

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Inside, steps are all padding, so whole blocks are not worth their time."""
        self.rehearsing = True
        try:
            yield
        finally:
            self.rehearsing = False


class CachedLayer:
    def __init__(self, cache: ExpertCache, kept: range, places: int, staging: int) -> None:
        self.cache, self.kept, self.staged = cache, kept, cache.slots[staging : staging + places]
        self.host = self.staged  # until it is filled
        homes = torch.tensor([*kept, *range(-1, -1 - places, -1)], dtype=torch.int32).to(cache.slots.device)
        members, moves = homes.new_zeros(3, round_up(len(homes), 4)), homes.new_zeros(1 + places, 2)
        self.residency = Residency(homes, cache.counts.new_zeros(len(homes)), members, moves, cache.counts, staging)
        self.router: Router | None = None
        self.following: CachedLayer | None = None
        self._arrived = torch.cuda.Event() if cache.transfers else None
        self._coming: str | None = None  # "all" or "needed", if this step has sent for experts already

    def fill(self, experts: Iterable[list[Matrix]]) -> list[Matrix]:
        """Returns each of an expert's matrices as a stack of all slots. Until the next layer is filled, they hold all
        of this one's experts."""
        stacks: list[Matrix] = []
        for slot, matrices in zip(self.filled, experts, strict=True):
            stacks = stacks or _carve(self.cache.slots, matrices)
            for stack, matrix in zip(stacks, matrices, strict=True):
                for whole, part in zip(stack.tensors, matrix.tensors, strict=True):
                    whole[slot] = part
        if self.staged.is_cuda and len(self.staged):
            self.host = pinned_bytes(self.staged.nbytes, self.staged.device).view_as(self.staged).copy_(self.staged)
        else:
            self.host = self.staged.clone()
        return stacks

    @property
    def filled(self) -> list[int]:
        """The slots that `fill` writes."""
        return [*self.kept, *range(self.residency.staging, self.residency.staging + len(self.staged))]

    def expect(self, batch: Batch) -> None:
        """Sends for experts ahead of the layer, if the batch alone tells which it will need."""
        router, tokens, self._coming = self.router, len(batch.rows), None
        assert router is not None
        if not len(self.staged):
            return
        # Most of a decode's rows may be padding for drafts, and it has little work to hide a transfer behind.
        if tokens * router.choices >= _NEEDS_ALL * router.experts and not batch.outline.decoding:
            self._coming = "all"
            with self._transfer():
                if not self.cache.rehearsing or (self._arrived and torch.cuda.is_current_stream_capturing()):
                    self.staged.copy_(self.host, non_blocking=True)  # by the copy engine, which leaves the GPU free
                    self.cache.counts[3] += len(self.staged)
        elif router.table is not None:
            self._coming = "needed"
            with self._transfer():
                experts, _ = route(self.staged.new_zeros(tokens, router.experts, dtype=torch.float32), router, batch)
                self.fetch(experts)

    def fetch(self, experts: Tensor) -> None:
        """As `route` returns them."""
        place_experts(group_by_expert(experts, len(self.residency.homes)).starts, self.residency, False)
        move_experts(self.cache.slots, self.host, self.residency)

    def passes(self, groups: Groups, batch: Batch) -> Iterator[Groups]:
        """The groups, with each expert's slot. Unless all are on their way, those that are there come first."""
        if self._coming is None:
            self.expect(batch)
        coming, self._coming = self._coming, None
        everyone, present, late = (groups._replace(members=members) for members in self.residency.members)
        on_demand = coming is None and len(self.staged) > 0
        if coming != "needed":
            place_experts(groups.starts, self.residency, not on_demand)
        if on_demand:
            with self._transfer():
                move_experts(self.cache.slots, self.host, self.residency)
        if self.following:
            self.following.expect(batch)
        if on_demand:
            yield present
        if coming or on_demand:
            self._await_transfer()
        yield late if on_demand else everyone

    def skip(self) -> None:
        """For a step that ends before this layer. It must not leave a transfer behind."""
        if self._coming:
            self._await_transfer()
        self._coming = None

    def _await_transfer(self) -> None:
        if self._arrived:
            torch.cuda.current_stream().wait_event(self._arrived)

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        """It starts after all earlier layers, so no expert that they read is overwritten."""
        stream = self.cache.transfers
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        if self._arrived:
            self._arrived.record(stream)


def _carve(slots: Tensor, matrices: list[Matrix]) -> list[Matrix]:
    """Views of every record, as matrices like these."""
    start, stacks = 0, []
    for matrix in matrices:
        parts = []
        for part in matrix.tensors:
            parts.append(slots[:, start : start + part.nbytes].view(part.dtype).view(len(slots), *part.shape))
            start += round_up(part.nbytes, ALIGNMENT)
        stacks.append(Matrix.of(parts))
    return stacks
