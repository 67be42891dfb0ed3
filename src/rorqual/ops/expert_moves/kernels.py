"""The Triton kernels and launchers of the expert cache. The host never learns which experts were missing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.expert_moves.reference import MAX_STEP_WEIGHT, USAGE_DECAY_ASSIGNMENTS, USAGE_UNIT, ExpertResidency

# A kernel can read a global only if it is a constexpr.
_USAGE_UNIT = tl.constexpr(USAGE_UNIT)
_USAGE_DECAY_ASSIGNMENTS = tl.constexpr(USAGE_DECAY_ASSIGNMENTS)
_MAX_STEP_WEIGHT = tl.constexpr(MAX_STEP_WEIGHT)
_NOT_EVICTABLE = tl.constexpr(1 << 62)  # This key is above that of any idle expert.

# The copy keeps enough bytes in flight to fill PCIe, with so few programs that resident experts can run meanwhile.
_MOVE_PROGRAMS = 8
_MOVE_WARPS = 8
_MOVE_BLOCK_WORDS = 8192


@triton.jit(do_not_specialize=["first_staging_slot", "all_staged"])
def _plan_expert_moves_kernel(
    expert_offsets_ptr: tl.tensor,  # [NUM_EXPERTS + 1] int32
    locations_ptr: tl.tensor,  # [NUM_EXPERTS] int32
    usage_ptr: tl.tensor,  # [NUM_EXPERTS] int64
    slot_maps_ptr: tl.tensor,  # [3, SLOT_MAP_STRIDE] int32
    moves_ptr: tl.tensor,  # [1 + num_host_slots, 2] int32
    counters_ptr: tl.tensor,  # [at least 3] int64
    first_staging_slot: int,
    all_staged: int,
    NUM_EXPERTS: tl.constexpr,
    SLOT_MAP_STRIDE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """A single program plans the moves of all of a layer's experts. The grid is (1,)."""
    pdl_wait()
    experts = tl.arange(0, BLOCK_EXPERTS)
    mask = experts < NUM_EXPERTS
    total_assigned = tl.load(expert_offsets_ptr + NUM_EXPERTS).to(tl.int64)
    ends = tl.load(expert_offsets_ptr + experts + 1, mask=mask, other=0)
    starts = tl.load(expert_offsets_ptr + experts, mask=mask, other=0)
    num_assigned = ends - starts
    locations = tl.load(locations_ptr + experts, mask=mask, other=-1)
    usage = tl.load(usage_ptr + experts, mask=mask, other=0)

    step_weight = tl.minimum(total_assigned, _MAX_STEP_WEIGHT * NUM_EXPERTS)
    gain = num_assigned * step_weight * _USAGE_UNIT // tl.maximum(total_assigned, 1)
    decay = usage * step_weight // (_USAGE_DECAY_ASSIGNMENTS * NUM_EXPERTS)
    usage += gain - decay

    is_missing = (num_assigned > 0) & (locations < 0)
    host_slots = -1 - locations
    device_slots = tl.where(locations >= 0, locations, first_staging_slot + host_slots)
    is_moved = is_missing & (all_staged == 0)

    # A key has the usage in its high part and the expert in its low part, so that a tie goes to the lowest expert.
    admit_keys = tl.where(is_moved, usage * BLOCK_EXPERTS + (BLOCK_EXPERTS - 1 - experts), 0)
    is_idle = (num_assigned == 0) & (locations >= 0)
    evict_keys = tl.where(is_idle, usage * BLOCK_EXPERTS + experts, _NOT_EVICTABLE)
    max_admit_key = tl.max(admit_keys)
    min_evict_key = tl.min(evict_keys)

    # Each iteration swaps the locations of the most used missing expert and the least used idle one.
    while max_admit_key // BLOCK_EXPERTS > min_evict_key // BLOCK_EXPERTS + _USAGE_UNIT:
        is_admitted = admit_keys == max_admit_key
        is_evicted = evict_keys == min_evict_key
        device_location = tl.sum(tl.where(is_evicted, locations, 0))
        host_location = tl.sum(tl.where(is_admitted, locations, 0))
        locations = tl.where(is_evicted, host_location, locations)
        locations = tl.where(is_admitted, device_location, locations)
        device_slots = tl.where(is_admitted, device_location, device_slots)
        admit_keys = tl.where(is_admitted, 0, admit_keys)
        evict_keys = tl.where(is_evicted, _NOT_EVICTABLE, evict_keys)
        max_admit_key = tl.max(admit_keys)
        min_evict_key = tl.min(evict_keys)

    tl.debug_barrier()  # Several threads may load the same element, and all must do so before one overwrites it.
    tl.store(locations_ptr + experts, locations, mask=mask)
    tl.store(usage_ptr + experts, usage, mask=mask)
    tl.store(slot_maps_ptr + experts, device_slots, mask=mask)
    tl.store(slot_maps_ptr + SLOT_MAP_STRIDE + experts, tl.where(is_missing, -1, device_slots), mask=mask)
    tl.store(slot_maps_ptr + 2 * SLOT_MAP_STRIDE + experts, tl.where(is_missing, device_slots, -1), mask=mask)

    move_rows = tl.cumsum(is_moved.to(tl.int32), 0)
    num_moves = tl.sum(is_moved.to(tl.int32))
    tl.store(moves_ptr, num_moves)
    tl.store(moves_ptr + 2 * move_rows, host_slots, mask=is_moved)
    tl.store(moves_ptr + 2 * move_rows + 1, device_slots, mask=is_moved)

    # All layers share the counters, and the next layer's moves may be planned at the same time on another stream.
    is_hit = (num_assigned > 0) & ~is_missing
    tl.atomic_add(counters_ptr, tl.sum(is_hit.to(tl.int64)), sem="relaxed")
    tl.atomic_add(counters_ptr + 1, tl.sum(is_missing.to(tl.int64)), sem="relaxed")
    tl.atomic_add(counters_ptr + 2, num_moves.to(tl.int64), sem="relaxed")


def plan_expert_moves(expert_offsets: Tensor, residency: ExpertResidency, all_staged: bool) -> None:
    num_experts = len(residency.locations)
    launch(
        _plan_expert_moves_kernel,
        (1,),
        expert_offsets,
        residency.locations,
        residency.usage,
        residency.slot_maps,
        residency.moves,
        residency.counters,
        residency.first_staging_slot,
        int(all_staged),
        NUM_EXPERTS=num_experts,
        SLOT_MAP_STRIDE=residency.slot_maps.stride(0),
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        num_warps=4,
    )


@triton.jit(do_not_specialize=["first_staging_slot"])
def _move_experts_kernel(
    device_experts_ptr: tl.tensor,  # [num_device_slots, EXPERT_WORDS] int32
    host_experts_ptr: tl.tensor,  # [num_host_slots, EXPERT_WORDS] int32, in pinned host memory
    moves_ptr: tl.tensor,  # [1 + num_host_slots, 2] int32
    first_staging_slot: int,
    EXPERT_WORDS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program copies every `num_programs`-th block of BLOCK_SIZE words, counting through all the moves.

    The grid is (_MOVE_PROGRAMS,).
    """
    pdl_wait()
    BLOCKS_PER_EXPERT: tl.constexpr = (EXPERT_WORDS + BLOCK_SIZE - 1) // BLOCK_SIZE
    first_block = tl.program_id(0)
    num_blocks = tl.load(moves_ptr) * BLOCKS_PER_EXPERT
    for block in range(first_block, num_blocks, tl.num_programs(0)):
        move_ptr = moves_ptr + 2 * (1 + block // BLOCKS_PER_EXPERT)
        words = block % BLOCKS_PER_EXPERT * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        device_slot = tl.load(move_ptr + 1)
        host_slot = tl.load(move_ptr)
        host_ptrs = host_experts_ptr + host_slot.to(tl.int64) * EXPERT_WORDS + words
        device_ptrs = device_experts_ptr + device_slot.to(tl.int64) * EXPERT_WORDS + words

        incoming = tl.load(host_ptrs, mask=words < EXPERT_WORDS)
        if device_slot < first_staging_slot:
            evicted = tl.load(device_ptrs, mask=words < EXPERT_WORDS)
            tl.store(host_ptrs, evicted, mask=words < EXPERT_WORDS)
        tl.store(device_ptrs, incoming, mask=words < EXPERT_WORDS)


def move_experts(device_experts: Tensor, host_experts: Tensor, residency: ExpertResidency) -> None:
    device_words = device_experts.view(torch.int32)
    host_words = host_experts.view(torch.int32)
    launch(
        _move_experts_kernel,
        (_MOVE_PROGRAMS,),
        device_words,
        host_words,
        residency.moves,
        residency.first_staging_slot,
        EXPERT_WORDS=device_words.shape[1],
        BLOCK_SIZE=_MOVE_BLOCK_WORDS,
        num_warps=_MOVE_WARPS,
        pdl=False,
    )
