"""The scheduler of Hopper's MoE matmul, a warp that looks up each work item while the one before it runs."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.launch import pdl_wait
from rorqual.ops.moe.sm90_pipeline import BLOCK_ROWS, ItemRing, WorkItem, wait_for_turn

_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class AssignmentArgs(NamedTuple):
    """`ExpertAssignments` as a kernel argument."""

    sorted_ids_ptr: gl.tensor  # [num_assignments] int32
    expert_offsets_ptr: gl.tensor  # [num_experts + 1] int32
    slot_map_ptr: gl.tensor  # [num_experts] int32. Another tensor stands in for it unless `has_slot_map`.
    work_counter_ptr: gl.tensor  # [1] int32
    has_slot_map: gl.constexpr
    num_experts: gl.constexpr
    block_experts: gl.constexpr  # This is `num_experts`, rounded up to a power of two.
    top_k: gl.constexpr
    # The down projection's input has a row for each sorted id, and its assignments may be read before `pdl_wait`.
    is_down: gl.constexpr


@gluon.jit
def _count_tiles(assignments: AssignmentArgs, TILING: gl.constexpr) -> gl.tensor:
    """Returns the [block_experts] int32 numbers of tiles up to and including each expert. Skipped experts have none."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([(assignments.block_experts + 31) // 32], [32], [1], [0])
    experts = gl.arange(0, assignments.block_experts, LAYOUT)
    mask = experts < assignments.num_experts
    starts = gl.load(assignments.expert_offsets_ptr + experts, mask=mask, other=0)
    ends = gl.load(assignments.expert_offsets_ptr + experts + 1, mask=mask, other=0)
    num_tiles = gl.cdiv((ends - starts).to(gl.uint32), TILING.max_tile_size).to(gl.int32)
    if assignments.has_slot_map:
        slots = gl.load(assignments.slot_map_ptr + experts, mask=mask, other=0)
        num_tiles = gl.where(slots >= 0, num_tiles, 0)
    return tl.cumsum(num_tiles, 0)


@gluon.jit
def _find_tile(
    assignments: AssignmentArgs, tile_ends: gl.tensor, tile_idx: gl.tensor, TILING: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns a tile's index in the stacked weights, its offset in `sorted_ids`, and its number of assignments."""
    is_before = tile_ends <= tile_idx
    expert = gl.sum(is_before.to(gl.int32), 0)
    tile_in_expert = tile_idx - gl.max(gl.where(is_before, tile_ends, 0), 0)
    slot = gl.load(assignments.slot_map_ptr + expert) if assignments.has_slot_map else expert

    # An expert's tiles have similar sizes, since a small tile leaves the tensor cores waiting for its weights.
    SIZE_STEP: gl.constexpr = TILING.tile_sizes[0]
    expert_start = gl.load(assignments.expert_offsets_ptr + expert)
    expert_end = gl.load(assignments.expert_offsets_ptr + expert + 1)
    full_size = SIZE_STEP
    if TILING.max_tile_size > SIZE_STEP:
        num_tiles = gl.cdiv(expert_end - expert_start, TILING.max_tile_size)
        full_size = gl.cdiv(expert_end - expert_start, num_tiles * SIZE_STEP) * SIZE_STEP
    start = expert_start + tile_in_expert * full_size
    return slot, start, gl.minimum(expert_end - start, full_size)


@gluon.jit
def _draw(work_counter_ptr: gl.tensor, num_draws: gl.tensor) -> gl.tensor:
    """Returns the index of the next draw that no program has taken. Program `i` starts with draw `i` without asking.

    A program asks once after each draw, so the last request is known. It resets the counter for the next launch.
    """
    num_earlier_requests = gl.atomic_add(work_counter_ptr, 1, sem="relaxed")
    gl.store(work_counter_ptr, 0, mask=num_earlier_requests == num_draws - 1)
    return gl.num_programs(0) + num_earlier_requests


@gluon.jit
def _store_field(field: gl.shared_memory_descriptor, entry: gl.tensor, value: gl.tensor) -> None:
    field.index(entry).store(gl.full([1], value, gl.int32, _LAYOUT))


@gluon.jit
def _publish(mbarriers: gl.shared_memory_descriptor, entry: gl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(mbarriers.index(entry))


@gluon.jit
def _publish_item(
    items: ItemRing, entry: gl.tensor, item: WorkItem, assignments: AssignmentArgs, TILING: gl.constexpr
) -> None:
    """Writes an item to the ring. Its weights can be fetched while its assignments are still being read."""
    _store_field(items.fields.slot, entry, item.slot)
    _store_field(items.fields.first_block, entry, item.first_block)
    _store_field(items.fields.start, entry, item.start)
    _store_field(items.fields.size, entry, item.size)
    _publish(items.found_mbarriers, entry)

    IS_X_SORTED: gl.constexpr = assignments.is_down or TILING.uses_tma_for_x
    offsets = gl.arange(0, TILING.padded_tile_size, _LAYOUT)
    is_in_tile = offsets < item.size
    assignment_ids = gl.load(assignments.sorted_ids_ptr + item.start + offsets, mask=is_in_tile, other=-1)
    items.assignment_ids.index(entry).store(assignment_ids)
    x_rows = item.start + offsets if IS_X_SORTED else assignment_ids // assignments.top_k
    items.x_rows.index(entry).store(gl.where(is_in_tile, x_rows, -1))
    _publish(items.listed_mbarriers, entry)


@gluon.jit
def run_scheduler(
    items: ItemRing, assignments: AssignmentArgs, OUT_FEATURES: gl.constexpr, TILING: gl.constexpr
) -> None:
    """Publishes items until none are left, and then an empty one.

    Consecutive draws have the same tile, which keeps its activations in L2. If the items' rows do not divide the
    matrix, a tile's last item overlaps the one before it, and both store the same results there.
    """
    NUM_BLOCKS: gl.constexpr = OUT_FEATURES // BLOCK_ROWS
    ITEM_BLOCKS: gl.constexpr = TILING.item_blocks
    DRAW_BLOCKS: gl.constexpr = TILING.items_per_draw * ITEM_BLOCKS
    DRAWS_PER_TILE: gl.constexpr = (NUM_BLOCKS + DRAW_BLOCKS - 1) // DRAW_BLOCKS
    if not assignments.is_down:
        pdl_wait()
    tile_ends = _count_tiles(assignments, TILING)
    num_draws = gl.max(tile_ends, 0) * DRAWS_PER_TILE

    count = gl.to_tensor(0)
    entry = count
    draw = gl.program_id(0)
    while draw < num_draws:
        slot, start, size = _find_tile(assignments, tile_ends, draw // DRAWS_PER_TILE, TILING)
        first_block = draw % DRAWS_PER_TILE * DRAW_BLOCKS
        for block in range(first_block, gl.minimum(first_block + DRAW_BLOCKS, NUM_BLOCKS), ITEM_BLOCKS):
            item = WorkItem(slot=slot, first_block=gl.minimum(block, NUM_BLOCKS - ITEM_BLOCKS), start=start, size=size)
            _publish_item(items, entry, item, assignments, TILING)
            count += 1
            entry = wait_for_turn(items.done_mbarriers, count, IS_WRITER=True)
        pdl_wait()
        draw = _draw(assignments.work_counter_ptr, num_draws)

    _store_field(items.fields.size, entry, 0)
    _publish(items.found_mbarriers, entry)
    _publish(items.listed_mbarriers, entry)
