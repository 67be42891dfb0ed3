"""The scheduler of Hopper's MoE matmul, a warp that looks up each work item while the one before it runs."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.launch import pdl_wait
from rorqual.ops.moe.sm90_pipeline import BLOCK_ROWS, ItemRing, wait_for_turn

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
def _draw_item(work_counter_ptr: gl.tensor, num_items: gl.tensor) -> gl.tensor:
    """Returns the index of the next item that no program has taken. Program `i` takes item `i` without drawing.

    A program draws once after each of its items, so the last draw is known. It resets the counter for the next launch.
    """
    num_earlier_draws = gl.atomic_add(work_counter_ptr, 1, sem="relaxed")
    gl.store(work_counter_ptr, 0, mask=num_earlier_draws == num_items - 1)
    return gl.num_programs(0) + num_earlier_draws


@gluon.jit
def _store_field(field: gl.shared_memory_descriptor, entry: gl.tensor, value: gl.tensor) -> None:
    field.index(entry).store(gl.full([1], value, gl.int32, _LAYOUT))


@gluon.jit
def _publish(mbarriers: gl.shared_memory_descriptor, entry: gl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(mbarriers.index(entry))


@gluon.jit
def run_scheduler(
    items: ItemRing, assignments: AssignmentArgs, OUT_FEATURES: gl.constexpr, TILING: gl.constexpr
) -> None:
    """Publishes items until none are left, and then an empty one.

    Consecutive items have the same tile, which keeps its activations in L2. If the items' rows do not divide the
    matrix, a tile's last item overlaps the one before it, and both store the same results there.
    """
    NUM_BLOCKS: gl.constexpr = OUT_FEATURES // BLOCK_ROWS
    ITEM_BLOCKS: gl.constexpr = TILING.item_blocks
    ITEMS_PER_TILE: gl.constexpr = (NUM_BLOCKS + ITEM_BLOCKS - 1) // ITEM_BLOCKS
    IS_X_SORTED: gl.constexpr = assignments.is_down or TILING.uses_tma_for_x
    if not assignments.is_down:
        pdl_wait()
    tile_ends = _count_tiles(assignments, TILING)
    num_items = gl.max(tile_ends, 0) * ITEMS_PER_TILE

    count = gl.to_tensor(0)
    entry = count
    item_idx = gl.program_id(0)
    while item_idx < num_items:
        slot, start, size = _find_tile(assignments, tile_ends, item_idx // ITEMS_PER_TILE, TILING)
        first_block = gl.minimum(item_idx % ITEMS_PER_TILE * ITEM_BLOCKS, NUM_BLOCKS - ITEM_BLOCKS)
        _store_field(items.fields.slot, entry, slot)
        _store_field(items.fields.first_block, entry, first_block)
        _store_field(items.fields.start, entry, start)
        _store_field(items.fields.size, entry, size)
        _publish(items.found_mbarriers, entry)

        offsets = gl.arange(0, TILING.padded_tile_size, _LAYOUT)
        assignment_ids = gl.load(assignments.sorted_ids_ptr + start + offsets, mask=offsets < size, other=-1)
        items.assignment_ids.index(entry).store(assignment_ids)
        x_rows = start + offsets if IS_X_SORTED else assignment_ids // assignments.top_k
        items.x_rows.index(entry).store(gl.where(offsets < size, x_rows, -1))
        _publish(items.listed_mbarriers, entry)

        count += 1
        entry = wait_for_turn(items.done_mbarriers, count, IS_WRITER=True)
        pdl_wait()
        item_idx = _draw_item(assignments.work_counter_ptr, num_items)

    _store_field(items.fields.size, entry, 0)
    _publish(items.found_mbarriers, entry)
    _publish(items.listed_mbarriers, entry)
