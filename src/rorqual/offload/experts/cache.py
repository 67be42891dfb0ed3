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
from rorqual.device.pinned import allocate_pinned
from rorqual.errors import explain_oom
from rorqual.offload.experts.slots import TENSOR_ALIGNMENT_BYTES, SlotAllocation
from rorqual.ops.expert_moves import ExpertResidency, move_experts, plan_expert_moves
from rorqual.ops.linear import LinearWeight
from rorqual.ops.moe import ExpertAssignments, Router, group_by_expert, route
from rorqual.sizes import format_bytes, round_up

_PREFETCH_ALL_THRESHOLD = 16  # assignments to an expert, on average, from which even the rare ones are fetched unasked


class ExpertCache:
    def __init__(self, shares: SlotAllocation, device: torch.device) -> None:
        self.allocation, on_gpu = shares, device.type == "cuda"
        with explain_oom(f"the expert cache of {format_bytes(shares.device_bytes)}", "lower expert_cache_bytes"):
            self.slots = torch.empty(shares.num_slots, shares.expert_bytes, dtype=torch.uint8, device=device)
        self.counters = torch.zeros(4, dtype=torch.int64, device=device)  # those of `Residency`, then experts in blocks
        self.transfer_stream, self._counter_stream = (
            torch.cuda.Stream(device, priority=-1) if on_gpu else None for _ in range(2)
        )
        self.is_warming_up = False
        self.layers, firsts = {}, accumulate(shares.num_resident, initial=0)
        for index, (layer, kept, first) in enumerate(zip(shares.layers, shares.num_resident, firsts, strict=False)):
            staging = sum(shares.num_resident) + index % shares.num_staging_buffers * shares.slots_per_staging_buffer
            self.layers[layer.name] = CachedLayer(self, range(first, first + kept), layer.num_experts - kept, staging)
        for (name, before), (next_name, after) in pairwise(self.layers.items()):
            same_model = name.partition(".")[0] == next_name.partition(".")[0]  # the drafter's come after the trunk's
            before.next_layer = after if same_model and shares.num_staging_buffers > 1 else None

    def read_traffic(self) -> tuple[int, int, int]:
        """Hits, misses and bytes fetched so far. It does not wait for the step."""
        with torch.cuda.stream(self._counter_stream):
            hits, misses, singly, in_blocks = self.counters.tolist()
        return hits, misses, (singly + in_blocks) * self.allocation.expert_bytes

    @contextmanager
    def warm_up_mode(self) -> Iterator[None]:
        """Inside, steps are all padding, so whole blocks are not worth their time."""
        self.is_warming_up = True
        try:
            yield
        finally:
            self.is_warming_up = False


class CachedLayer:
    def __init__(self, cache: ExpertCache, kept: range, places: int, staging: int) -> None:
        self.cache, self.resident_slots, self.staging_buffer = cache, kept, cache.slots[staging : staging + places]
        self.host_buffer = self.staging_buffer  # until it is filled
        homes = torch.tensor([*kept, *range(-1, -1 - places, -1)], dtype=torch.int32).to(cache.slots.device)
        members, moves = homes.new_zeros(3, round_up(len(homes), 4)), homes.new_zeros(1 + places, 2)
        self.residency = ExpertResidency(
            homes, cache.counters.new_zeros(len(homes)), members, moves, cache.counters, staging
        )
        self.router: Router | None = None
        self.next_layer: CachedLayer | None = None
        self._transfer_done = torch.cuda.Event() if cache.transfer_stream else None
        self._prefetch_kind: str | None = None  # "all" or "needed", if this step has sent for experts already

    def load_experts(self, experts: Iterable[list[LinearWeight]]) -> list[LinearWeight]:
        """Returns each of an expert's matrices as a stack of all slots. Until the next layer is filled, they hold all
        of this one's experts."""
        stacks: list[LinearWeight] = []
        for slot, matrices in zip(self.loaded_slots, experts, strict=True):
            stacks = stacks or _view_slots_as_weights(self.cache.slots, matrices)
            for stack, matrix in zip(stacks, matrices, strict=True):
                for whole, part in zip(stack.tensors, matrix.tensors, strict=True):
                    whole[slot] = part
        if self.staging_buffer.is_cuda and len(self.staging_buffer):
            self.host_buffer = (
                allocate_pinned(self.staging_buffer.nbytes, self.staging_buffer.device)
                .view_as(self.staging_buffer)
                .copy_(self.staging_buffer)
            )
        else:
            self.host_buffer = self.staging_buffer.clone()
        return stacks

    @property
    def loaded_slots(self) -> list[int]:
        """The slots that `fill` writes."""
        return [
            *self.resident_slots,
            *range(self.residency.first_staging_slot, self.residency.first_staging_slot + len(self.staging_buffer)),
        ]

    def prefetch(self, batch: Batch) -> None:
        """Sends for experts ahead of the layer, if the batch alone tells which it will need."""
        router, tokens, self._prefetch_kind = self.router, len(batch.seq_indices), None
        assert router is not None
        if not len(self.staging_buffer):
            return
        # Most of a decode's rows may be padding for drafts, and it has little work to hide a transfer behind.
        if tokens * router.top_k >= _PREFETCH_ALL_THRESHOLD * router.num_experts and not batch.descriptor.is_decode:
            self._prefetch_kind = "all"
            with self._on_transfer_stream():
                if not self.cache.is_warming_up or (self._transfer_done and torch.cuda.is_current_stream_capturing()):
                    self.staging_buffer.copy_(
                        self.host_buffer, non_blocking=True
                    )  # by the copy engine, which leaves the GPU free
                    self.cache.counters[3] += len(self.staging_buffer)
        elif router.hash_table is not None:
            self._prefetch_kind = "needed"
            with self._on_transfer_stream():
                experts, _ = route(
                    self.staging_buffer.new_zeros(tokens, router.num_experts, dtype=torch.float32), router, batch
                )
                self.fetch(experts)

    def fetch(self, experts: Tensor) -> None:
        """As `route` returns them."""
        plan_expert_moves(group_by_expert(experts, len(self.residency.locations)).expert_offsets, self.residency, False)
        move_experts(self.cache.slots, self.host_buffer, self.residency)

    def iter_passes(self, groups: ExpertAssignments, batch: Batch) -> Iterator[ExpertAssignments]:
        """The groups, with each expert's slot. Unless all are on their way, those that are there come first."""
        if self._prefetch_kind is None:
            self.prefetch(batch)
        coming, self._prefetch_kind = self._prefetch_kind, None
        everyone, present, late = (groups._replace(slot_map=members) for members in self.residency.slot_maps)
        on_demand = coming is None and len(self.staging_buffer) > 0
        if coming != "needed":
            plan_expert_moves(groups.expert_offsets, self.residency, not on_demand)
        if on_demand:
            with self._on_transfer_stream():
                move_experts(self.cache.slots, self.host_buffer, self.residency)
        if self.next_layer:
            self.next_layer.prefetch(batch)
        if on_demand:
            yield present
        if coming or on_demand:
            self._wait_for_transfer()
        yield late if on_demand else everyone

    def skip(self) -> None:
        """For a step that ends before this layer. It must not leave a transfer behind."""
        if self._prefetch_kind:
            self._wait_for_transfer()
        self._prefetch_kind = None

    def _wait_for_transfer(self) -> None:
        if self._transfer_done:
            torch.cuda.current_stream().wait_event(self._transfer_done)

    @contextmanager
    def _on_transfer_stream(self) -> Iterator[None]:
        """It starts after all earlier layers, so no expert that they read is overwritten."""
        stream = self.cache.transfer_stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        if self._transfer_done:
            self._transfer_done.record(stream)


def _view_slots_as_weights(slots: Tensor, matrices: list[LinearWeight]) -> list[LinearWeight]:
    """Views of every record, as matrices like these."""
    start, stacks = 0, []
    for matrix in matrices:
        parts = []
        for part in matrix.tensors:
            parts.append(slots[:, start : start + part.nbytes].view(part.dtype).view(len(slots), *part.shape))
            start += round_up(part.nbytes, TENSOR_ALIGNMENT_BYTES)
        stacks.append(LinearWeight.from_tensors(parts))
    return stacks
