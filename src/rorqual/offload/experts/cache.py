"""Holds routed experts in device and host memory, and transfers them. `ops.expert_moves` decides which go where.

An expert's tensors are packed into one row of bytes. On the device, those rows are the slots of one tensor: first each
layer's resident slots, and then the staging buffers. Each layer has a buffer of host memory for its other experts.
Transfers run on their own CUDA stream, beside the step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Literal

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

# A step with at least this many tokens per expert, on average, needs even the rare experts, so all are prefetched.
_PREFETCH_ALL_THRESHOLD = 16
# The index in `ExpertCache.counters` of the experts that were copied as part of a whole host buffer.
_BULK_COPY_COUNTER = 3


class ExpertCache:
    """The device slots, counters and streams that all layers share. Each `CachedLayer` manages its own experts."""

    def __init__(self, allocation: SlotAllocation, device: torch.device) -> None:
        self.allocation = allocation
        with explain_oom(f"the expert cache of {format_bytes(allocation.device_bytes)}", "lower expert_cache_bytes"):
            self.slots = torch.empty(allocation.num_slots, allocation.expert_bytes, dtype=torch.uint8, device=device)
        # [4] int64. It counts hits, misses, experts that were moved one by one, and experts that were copied in bulk.
        self.counters = torch.zeros(4, dtype=torch.int64, device=device)
        on_gpu = device.type == "cuda"
        self.transfer_stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None
        self._counter_stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None
        self.is_warming_up = False
        # `defer_prefetches` sets these: the layers that must not prefetch, and the prefetches that they have put off.
        self.deferred_layers: set[CachedLayer] = set()
        self.deferred_prefetches: list[Callable[[], None]] = []

        self.layers: dict[str, CachedLayer] = {}
        num_resident_slots = sum(allocation.num_resident)
        next_slot = 0
        for layer_idx, (layer, num_resident) in enumerate(zip(allocation.layers, allocation.num_resident, strict=True)):
            # Consecutive layers alternate between the staging buffers.
            buffer_idx = layer_idx % allocation.num_staging_buffers
            self.layers[layer.name] = CachedLayer(
                self,
                resident_slots=range(next_slot, next_slot + num_resident),
                num_host_experts=layer.num_experts - num_resident,
                first_staging_slot=num_resident_slots + buffer_idx * allocation.slots_per_staging_buffer,
            )
            next_slot += num_resident

        if allocation.num_staging_buffers > 1:
            for name, next_name in pairwise(self.layers):
                # Draft layers come last and have another prefix. They run on another batch, so the chain breaks there.
                if name.partition(".")[0] == next_name.partition(".")[0]:
                    self.layers[name].next_layer = self.layers[next_name]

    def read_traffic(self) -> tuple[int, int, int]:
        """Returns the hits, misses and fetched bytes so far, without waiting for the step."""
        with torch.cuda.stream(self._counter_stream):
            hits, misses, num_moved, num_bulk_copied = self.counters.tolist()
        return hits, misses, (num_moved + num_bulk_copied) * self.allocation.expert_bytes

    @contextmanager
    def defer_prefetches(self, first_layer_idx: int) -> Iterator[list[Callable[[], None]]]:
        """Puts off the prefetches of the model's layers from this one on, and yields the list that collects them.

        A forward pass that pauses before that layer calls them when it resumes. The steps that run during the pause
        use the staging buffers and swap experts, which would spoil what had been fetched.
        """
        for name, layer in self.layers.items():
            prefix, layer_idx, *_ = name.split(".")
            if prefix == "layers" and int(layer_idx) >= first_layer_idx:
                self.deferred_layers.add(layer)
        try:
            yield self.deferred_prefetches
        finally:
            self.deferred_layers = set()
            self.deferred_prefetches = []

    @contextmanager
    def warm_up_mode(self) -> Iterator[None]:
        """Skips bulk copies outside graph captures. Warm-up steps are all padding, so the copies would waste time."""
        self.is_warming_up = True
        try:
            yield
        finally:
            self.is_warming_up = False


class CachedLayer:
    """The routed experts of one MoE layer: its resident slots, its staging buffer and its host buffer."""

    def __init__(
        self, cache: ExpertCache, resident_slots: range, num_host_experts: int, first_staging_slot: int
    ) -> None:
        self.cache = cache
        self.resident_slots = resident_slots
        # Both are [num_host_experts, expert_bytes] uint8. `load_experts` allocates the real host buffer.
        self.staging_buffer = cache.slots[first_staging_slot : first_staging_slot + num_host_experts]
        self.host_buffer = self.staging_buffer

        # The first experts start on the device. The location of an expert on the host is -1 - host_slot.
        host_locations = [-1 - host_slot for host_slot in range(num_host_experts)]
        locations = torch.tensor([*resident_slots, *host_locations], dtype=torch.int32).to(cache.slots.device)
        num_experts = len(locations)
        self.residency = ExpertResidency(
            locations=locations,
            usage=cache.counters.new_zeros(num_experts),
            # Each row is aligned to 16 bytes, since Triton compiles another variant for an unaligned pointer.
            slot_maps=locations.new_zeros(3, round_up(num_experts, 4)),
            moves=locations.new_zeros(1 + num_host_experts, 2),
            counters=cache.counters,
            first_staging_slot=first_staging_slot,
        )

        # The MoE layer sets its router here when it is built.
        self.router: Router | None = None
        # The layer whose experts are prefetched while this one runs.
        self.next_layer: CachedLayer | None = None
        self._transfer_done = torch.cuda.Event() if cache.transfer_stream else None
        # Which experts have been prefetched for the current step, if any.
        self._prefetch_kind: Literal["all", "needed"] | None = None

    @property
    def loaded_slots(self) -> list[int]:
        """The slot to which `load_experts` writes each expert."""
        first_staging_slot = self.residency.first_staging_slot
        staging_slots = range(first_staging_slot, first_staging_slot + len(self.staging_buffer))
        return [*self.resident_slots, *staging_slots]

    def load_experts(self, experts: Iterable[list[LinearWeight]]) -> list[LinearWeight]:
        """Stores each expert's weights, and returns those weights as views that are stacked over all slots.

        Until the next layer is loaded, the views hold all of this layer's experts, at `loaded_slots`.
        """
        stacked_weights: list[LinearWeight] = []
        for slot, weights in zip(self.loaded_slots, experts, strict=True):
            if not stacked_weights:
                stacked_weights = _view_slots_as_weights(self.cache.slots, weights)
            for stacked_weight, weight in zip(stacked_weights, weights, strict=True):
                for stacked_tensor, tensor in zip(stacked_weight.tensors, weight.tensors, strict=True):
                    stacked_tensor[slot] = tensor

        if self.staging_buffer.is_cuda and len(self.staging_buffer):
            pinned = allocate_pinned(self.staging_buffer.nbytes, self.staging_buffer.device)
            self.host_buffer = pinned.view_as(self.staging_buffer).copy_(self.staging_buffer)
        else:
            self.host_buffer = self.staging_buffer.clone()
        return stacked_weights

    def prefetch(self, batch: Batch) -> None:
        """Starts to transfer experts before the layer runs, if the batch alone shows which of them it will need."""
        router = self.router
        assert router is not None
        self._prefetch_kind = None
        if not len(self.staging_buffer):
            return
        if self in self.cache.deferred_layers:
            self.cache.deferred_prefetches.append(partial(self.prefetch, batch))
            return

        num_tokens = len(batch.seq_indices)
        is_large = num_tokens * router.top_k >= _PREFETCH_ALL_THRESHOLD * router.num_experts
        # Most of a decode's tokens may be padding for drafts, and it has little work to hide a transfer behind.
        if is_large and not batch.descriptor.is_decode:
            self._prefetch_kind = "all"
            with self._on_transfer_stream():
                self._copy_host_buffer()
        elif router.hash_table is not None:
            self._prefetch_kind = "needed"
            with self._on_transfer_stream():
                # A hash router's choice of experts does not depend on its logits.
                dummy_logits = self.staging_buffer.new_zeros(num_tokens, router.num_experts, dtype=torch.float32)
                self._fetch_assigned(route(dummy_logits, router, batch).assignments)

    def fetch(self, topk_indices: Tensor) -> None:
        """Moves the missing experts among `topk_indices`, which is [num_tokens, top_k] int32, to the device."""
        self._fetch_assigned(group_by_expert(topk_indices, len(self.residency.locations)))

    def _fetch_assigned(self, assignments: ExpertAssignments) -> None:
        self._plan_moves(assignments, is_all_staged=False)
        move_experts(self.cache.slots, self.host_buffer, self.residency)

    def iter_passes(self, assignments: ExpertAssignments, batch: Batch) -> Iterator[ExpertAssignments]:
        """Yields the assignments with a slot map, once for each pass that the MoE layer must make over its experts.

        After a prefetch there is one pass. Otherwise the resident experts run first, while the missing ones are
        transferred, and those run in a second pass.
        """
        if self._prefetch_kind is None:
            self.prefetch(batch)
        prefetch_kind = self._prefetch_kind
        self._prefetch_kind = None
        is_on_demand = prefetch_kind is None and len(self.staging_buffer) > 0

        # A prefetch of the needed experts has planned the moves already.
        if prefetch_kind != "needed":
            self._plan_moves(assignments, is_all_staged=not is_on_demand)
        if is_on_demand:
            with self._on_transfer_stream():
                move_experts(self.cache.slots, self.host_buffer, self.residency)
        if self.next_layer:
            self.next_layer.prefetch(batch)

        all_slots, hit_slots, miss_slots = self.residency.slot_maps
        if is_on_demand:
            yield assignments._replace(slot_map=hit_slots)
            self._wait_for_transfer()
            yield assignments._replace(slot_map=miss_slots)
        else:
            if prefetch_kind:
                self._wait_for_transfer()
            yield assignments._replace(slot_map=all_slots)

    def skip(self) -> None:
        """Waits for any prefetch, so that a step that ends before this layer leaves no transfer in flight."""
        if self._prefetch_kind:
            self._wait_for_transfer()
        self._prefetch_kind = None

    def _plan_moves(self, assignments: ExpertAssignments, is_all_staged: bool) -> None:
        plan_expert_moves(assignments.expert_offsets, self.residency, is_all_staged)

    def _copy_host_buffer(self) -> None:
        """Copies all host experts to the staging buffer. The copy engine does it, which leaves the SMs free."""
        if self.cache.is_warming_up:
            is_capturing = self.cache.transfer_stream is not None and torch.cuda.is_current_stream_capturing()
            if not is_capturing:
                return
        self.staging_buffer.copy_(self.host_buffer, non_blocking=True)
        self.cache.counters[_BULK_COPY_COUNTER] += len(self.staging_buffer)

    def _wait_for_transfer(self) -> None:
        if self._transfer_done:
            torch.cuda.current_stream().wait_event(self._transfer_done)

    @contextmanager
    def _on_transfer_stream(self) -> Iterator[None]:
        """Queues work on the transfer stream, behind the earlier layers, so that it overwrites no expert in use."""
        stream = self.cache.transfer_stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        if self._transfer_done:
            self._transfer_done.record(stream)


def _view_slots_as_weights(slots: Tensor, weights: list[LinearWeight]) -> list[LinearWeight]:
    """Views the [num_slots, expert_bytes] uint8 slots as one expert's `weights`, with a leading axis of slots added."""
    stacked_weights = []
    offset = 0
    for weight in weights:
        stacked_tensors = []
        for tensor in weight.tensors:
            tensor_bytes = slots[:, offset : offset + tensor.nbytes]
            stacked_tensors.append(tensor_bytes.view(tensor.dtype).view(len(slots), *tensor.shape))
            offset += round_up(tensor.nbytes, TENSOR_ALIGNMENT_BYTES)
        stacked_weights.append(LinearWeight.from_tensors(stacked_tensors))
    return stacked_weights
