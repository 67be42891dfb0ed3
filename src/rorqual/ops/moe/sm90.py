"""Hopper's MoE matmul, which runs FP4 experts on the FP8 tensor cores when each expert has many assignments.

The kernel is persistent and warp-specialized. A work item is one tile of an expert's assignments by 128 rows of its
weights. A producer warpgroup copies the item's activations and weights to shared memory, one k-step of 128 channels at
a time. Two consumer warpgroups each convert 64 of the rows to FP8 in registers and multiply them, so that one uses the
tensor cores while the other scales its last result.

A tile's assignments are covered by "subtiles" of 128, 64 and 32, numbered 0 to 2. A tile uses only the subtiles that it
needs, so little work is spent on padding.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from rorqual.ops.common.arithmetic import exponent_to_scale
from rorqual.ops.common.barriers import allocate_mbarriers, arrive, wait_empty, wait_full
from rorqual.ops.common.gluon_compat import async_load
from rorqual.ops.common.launch import SPLIT_SMS, launch, pdl_wait
from rorqual.ops.linear.matmul_loops import ActivationArgs, WeightArgs, locate_matrix
from rorqual.ops.moe.fp4_loop import dequantize_fp4_half

MAX_TILE_SIZE = 128 + 64 + 32
_NUM_STAGES = gl.constexpr(5)

# The producer copies activations and weights in these layouts, 16 bytes to a thread, and scales one to a thread.
_X_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_WEIGHT_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_SCALE_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# A consumer stores [64 features, assignments] in this layout, with 8 consecutive features to a thread.
_OUT_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


class _Buffers(NamedTuple):
    """The shared memory of the pipeline between the producer and the consumers."""

    x: gl.tuple  # [_NUM_STAGES, subtile size, 128] float8_e4m3fn, for each subtile
    x_scales: gl.tuple  # [_NUM_STAGES, subtile size] float32, for each subtile
    packed: gl.shared_memory_descriptor  # [_NUM_STAGES, 128, 64] uint8, the FP4 weights
    shifts: gl.shared_memory_descriptor  # [_NUM_STAGES, 128] int32, their scales
    full_mbarriers: gl.shared_memory_descriptor
    empty_mbarriers: gl.shared_memory_descriptor


class _WorkItem(NamedTuple):
    """One tile of assignments, and the 128 rows of weights that multiply it."""

    slot: gl.tensor  # This is the expert's index in the stacked weights.
    sorted_ids_ptr: gl.tensor  # This points at the tile's first assignment.
    size: gl.tensor  # The tile has this many assignments. It is 0 beyond the last item.
    first_row: gl.tensor


@gluon.constexpr_function
def _acc_layout(subtile_size: int) -> gl.NVMMADistributedLayout:
    """Returns the register layout of a consumer's [64, subtile_size] accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, subtile_size, 32])


@gluon.constexpr_function
def _x_scales_layout(subtile_size: int) -> gl.SharedLinearLayout:
    """Returns the shared-memory layout of the activations' scales.

    A thread's accumulator columns come in pairs that are eight apart. Storing two pairs together halves its reads.
    """
    high_bits = [[1 << bit] for bit in range(4, subtile_size.bit_length() - 1)]
    return gl.SharedLinearLayout([[1], [8], [2], [4], *high_bits])


@gluon.jit
def _load_item(
    tiles_ptr: gl.tensor,
    last_tile: gl.tensor,
    sorted_ids_ptr: gl.tensor,
    item_idx: gl.tensor,
    OUT_FEATURES: gl.constexpr,
) -> _WorkItem:
    """Looks up a work item. Consecutive items have the same tile, which keeps its activations in L2."""
    ITEMS_PER_TILE: gl.constexpr = OUT_FEATURES // 128
    tile_ptr = tiles_ptr + 3 * gl.minimum(item_idx // ITEMS_PER_TILE, last_tile)
    slot = gl.load(tile_ptr)
    sorted_ids_ptr += gl.load(tile_ptr + 1)
    size = gl.load(tile_ptr + 2)
    first_row = item_idx % ITEMS_PER_TILE * 128
    return _WorkItem(slot=slot, sorted_ids_ptr=sorted_ids_ptr, size=size, first_row=first_row)


@gluon.jit
def _has_subtile(item: _WorkItem, subtile: gl.constexpr) -> gl.tensor:
    """Returns whether the item uses a subtile. Its size, rounded up to a multiple of 32, has a bit for each one."""
    return ((item.size + 31) & (128 >> subtile)) != 0


@gluon.jit
def _subtile_offsets(item: _WorkItem, subtile: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Returns the offsets that a subtile covers within the tile. They follow those of the larger subtiles in use."""
    start = (item.size + 31) & -(256 >> subtile)
    return start + gl.arange(0, 128 >> subtile, layout)


@gluon.jit
def _load_assignments(item: _WorkItem, subtile: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Loads a subtile's assignment ids. Offsets beyond the tile repeat its last assignment."""
    return gl.load(item.sorted_ids_ptr + gl.minimum(_subtile_offsets(item, subtile, layout), item.size - 1))


@gluon.jit
def _add_row_offsets(ptrs: gl.tensor, rows: gl.tensor, row_stride: gl.constexpr) -> gl.tensor:
    """Returns `ptrs + rows * row_stride`.

    The assembly keeps the compiler from holding a 64-bit offset for each row across the loop, which would spill.
    """
    offsets = gl.inline_asm_elementwise(
        "mul.wide.u32 $0, $1, $2;", "=l,r,r", [rows, row_stride], dtype=gl.int64, is_pure=False, pack=1
    )
    return ptrs + gl.multiple_of(offsets, [16, 16])


@gluon.jit
def _run_producer(
    x: ActivationArgs,
    weights: WeightArgs,
    sorted_ids_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    last_tile: int,
    ASSIGNMENTS_PER_ROW: gl.constexpr,
    buffers: _Buffers,
) -> None:
    """Copies the weights and gathers the activations of each of this program's items, one k-step to a stage."""
    N: gl.constexpr = weights.out_features
    NUM_K_STEPS: gl.constexpr = weights.in_features // 128
    channels = gl.arange(0, 128, gl.SliceLayout(0, _X_COPY_LAYOUT))[None, :]
    shift_offsets = gl.arange(0, 128, _SCALE_COPY_LAYOUT)
    packed_row_offsets = gl.arange(0, 128, gl.SliceLayout(1, _WEIGHT_COPY_LAYOUT))[:, None] * 64
    packed_offsets = packed_row_offsets + gl.arange(0, 64, gl.SliceLayout(0, _WEIGHT_COPY_LAYOUT))[None, :]

    item_idx = gl.program_id(0)
    iteration = 0
    item = _load_item(tiles_ptr, last_tile, sorted_ids_ptr, item_idx, N)
    while item.size > 0:
        # These hold the same rows of x, in the layouts of the two copies.
        x_rows: gl.tuple = ()
        x_scale_rows: gl.tuple = ()
        for subtile in gl.static_range(3):
            x_rows += (_load_assignments(item, subtile, gl.SliceLayout(1, _X_COPY_LAYOUT)) // ASSIGNMENTS_PER_ROW,)
            x_scale_rows += (_load_assignments(item, subtile, _SCALE_COPY_LAYOUT) // ASSIGNMENTS_PER_ROW,)
        packed_ptr = locate_matrix(weights.values_ptr, item.slot, 64 * NUM_K_STEPS * N, weights.matrix_stride_bytes)
        shifts_ptr = locate_matrix(weights.scales_ptr, item.slot, NUM_K_STEPS * N, weights.matrix_stride_bytes)

        for k_step in range(NUM_K_STEPS):
            stage = iteration % _NUM_STAGES
            row = k_step * N + item.first_row
            wait_empty(buffers.empty_mbarriers, iteration)
            async_load(buffers.packed.index(stage), packed_ptr + row * 64 + packed_offsets)
            async_load(buffers.shifts.index(stage), shifts_ptr + row + shift_offsets)
            for subtile in gl.static_range(3):
                if _has_subtile(item, subtile):
                    step_ptrs = x.values_ptr + k_step * 128 + channels
                    x_ptrs = _add_row_offsets(step_ptrs, x_rows[subtile][:, None], weights.in_features)
                    async_load(buffers.x[subtile].index(stage), x_ptrs)
                    x_scale_ptrs = x.scales_ptr + k_step * x.scale_stride + x_scale_rows[subtile]
                    async_load(buffers.x_scales[subtile].index(stage), x_scale_ptrs)
            async_copy.mbarrier_arrive(buffers.full_mbarriers.index(stage), increment_count=False)
            iteration += 1

        item_idx += gl.num_programs(0)
        item = _load_item(tiles_ptr, last_tile, sorted_ids_ptr, item_idx, N)


@gluon.jit
def _accumulate_subtile(
    acc: gl.tensor, w_halves: gl.tuple, item: _WorkItem, buffers: _Buffers, stage: gl.tensor, subtile: gl.constexpr
) -> gl.tensor:
    """Adds one k-step's matmul to a subtile's accumulator. `w_halves` holds two [64, 64] e4m3 tiles of weights."""
    if _has_subtile(item, subtile):
        x_smem = buffers.x[subtile].index(stage)
        step_acc = gl.zeros_like(acc)
        for half in gl.static_range(2):
            w_tile = gl.convert_layout(w_halves[half], gl.DotOperandLayout(0, acc.type.layout, 4), assert_trivial=True)
            x_tile = x_smem.slice(64 * half, 64, dim=1).permute((1, 0))
            step_acc = warpgroup_mma(w_tile, x_tile, step_acc, use_acc=half > 0, is_async=True)
        step_acc = warpgroup_mma_wait(0, deps=[step_acc])
        x_scales = buffers.x_scales[subtile].index(stage).load(gl.SliceLayout(0, acc.type.layout))
        acc += step_acc * x_scales[None, :]
    return acc


@gluon.jit
def _store_subtile(
    acc: gl.tensor,
    row_max_exponents: gl.tensor,
    assignment_ids: gl.tensor,
    item: _WorkItem,
    out_ptr: gl.tensor,
    OUT_FEATURES: gl.constexpr,
    subtile: gl.constexpr,
) -> None:
    """Applies the weights' row scales to a subtile's accumulator, and stores it as bfloat16."""
    if _has_subtile(item, subtile):
        row_scales = exponent_to_scale(row_max_exponents) * 2.0**-6  # This is the unit of `dequantize_fp4_half`.
        row_scales = gl.convert_layout(row_scales, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)
        values = gl.convert_layout((acc * row_scales[:, None]).to(gl.bfloat16), _OUT_LAYOUT)
        features = gl.arange(0, 64, gl.SliceLayout(1, _OUT_LAYOUT))[:, None]
        out_ptrs = out_ptr + assignment_ids[None, :].to(gl.int64) * OUT_FEATURES + features
        mask = _subtile_offsets(item, subtile, gl.SliceLayout(0, _OUT_LAYOUT))[None, :] < item.size
        gl.store(out_ptrs, values, mask=mask)


@gluon.jit
def _run_consumer(
    weights: WeightArgs,
    sorted_ids_ptr: gl.tensor,
    tiles_ptr: gl.tensor,
    last_tile: int,
    out_ptr: gl.tensor,
    buffers: _Buffers,
    ROW_OFFSET: gl.constexpr,
) -> None:
    """Multiplies and stores 64 of the 128 rows of each of this program's items, starting at ROW_OFFSET."""
    N: gl.constexpr = weights.out_features
    W_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _acc_layout(128), 4)
    item_idx = gl.program_id(0)
    iteration = 0
    byte_offset = gl.arange(0, 64, gl.SliceLayout(0, W_LAYOUT))[None, :]

    item = _load_item(tiles_ptr, last_tile, sorted_ids_ptr, item_idx, N)
    while item.size > 0:
        # The row scales and the next item are loaded first, so that they arrive while the k-steps run.
        item_idx += gl.num_programs(0)
        rows = item.first_row + ROW_OFFSET + gl.arange(0, 64, gl.SliceLayout(1, _acc_layout(128)))
        exponents_ptr = locate_matrix(weights.row_max_exponents_ptr, item.slot, N, weights.matrix_stride_bytes)
        row_max_exponents = gl.load(exponents_ptr + rows)
        next_item = _load_item(tiles_ptr, last_tile, sorted_ids_ptr, item_idx, N)

        acc_128 = gl.zeros((64, 128), gl.float32, _acc_layout(128))
        acc_64 = gl.zeros((64, 64), gl.float32, _acc_layout(64))
        acc_32 = gl.zeros((64, 32), gl.float32, _acc_layout(32))
        for _ in range(weights.in_features // 128):
            stage = iteration % _NUM_STAGES
            # As in Triton's own pipelines, no fence follows the asynchronous copies.
            wait_full(buffers.full_mbarriers, iteration)
            packed = buffers.packed.index(stage).slice(ROW_OFFSET, 64).load(W_LAYOUT)
            shifts = buffers.shifts.index(stage).slice(ROW_OFFSET, 64).load(gl.SliceLayout(1, W_LAYOUT))[:, None]
            w_halves = (
                dequantize_fp4_half(packed, shifts, byte_offset, half=0, has_wide_scales=False),
                dequantize_fp4_half(packed, shifts, byte_offset, half=1, has_wide_scales=False),
            )
            acc_128 = _accumulate_subtile(acc_128, w_halves, item, buffers, stage, subtile=0)
            acc_64 = _accumulate_subtile(acc_64, w_halves, item, buffers, stage, subtile=1)
            acc_32 = _accumulate_subtile(acc_32, w_halves, item, buffers, stage, subtile=2)
            arrive(buffers.empty_mbarriers, iteration)
            iteration += 1

        assignment_ids: gl.tuple = ()
        for subtile in gl.static_range(3):
            assignment_ids += (_load_assignments(item, subtile, gl.SliceLayout(0, _OUT_LAYOUT)),)
        for subtile in gl.static_range(3):
            acc = (acc_128, acc_64, acc_32)[subtile]
            rows_ptr = out_ptr + item.first_row + ROW_OFFSET
            _store_subtile(acc, row_max_exponents, assignment_ids[subtile], item, rows_ptr, N, subtile)
        item = next_item


@gluon.jit(do_not_specialize=["last_tile"])
def _moe_matmul_sm90_kernel(
    x: ActivationArgs,  # [num_assignments / ASSIGNMENTS_PER_ROW, in_features] FP8
    weights: WeightArgs,  # [num_slots, out_features, in_features] FP4
    sorted_ids_ptr: gl.tensor,  # [num_assignments] int32
    tiles_ptr: gl.tensor,  # [last_tile + 1, 3] int32, the slot, offset and size of each tile
    last_tile: int,
    out_ptr: gl.tensor,  # [num_assignments, out_features] bfloat16
    ASSIGNMENTS_PER_ROW: gl.constexpr,
) -> None:
    """Programs take the work items round-robin, until they meet an empty item. The grid is (SPLIT_SMS,)."""
    x_smem: gl.tuple = ()
    x_scales_smem: gl.tuple = ()
    for subtile in gl.static_range(3):
        x_smem += (
            gl.allocate_shared_memory(gl.float8e4nv, [_NUM_STAGES, 128 >> subtile, 128], gl.NVMMASharedLayout(128, 8)),
        )
        x_scales_smem += (
            gl.allocate_shared_memory(gl.float32, [_NUM_STAGES, 128 >> subtile], _x_scales_layout(128 >> subtile)),
        )
    packed_smem = gl.allocate_shared_memory(gl.uint8, [_NUM_STAGES, 128, 64], gl.NVMMASharedLayout(64, 8))
    shifts_smem = gl.allocate_shared_memory(gl.int32, [_NUM_STAGES, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full_mbarriers = allocate_mbarriers(_NUM_STAGES, num_arrivals=128)  # Each of the producer's threads arrives.
    empty_mbarriers = allocate_mbarriers(_NUM_STAGES, num_arrivals=2)  # Each consumer arrives once.
    buffers = _Buffers(
        x=x_smem,
        x_scales=x_scales_smem,
        packed=packed_smem,
        shifts=shifts_smem,
        full_mbarriers=full_mbarriers,
        empty_mbarriers=empty_mbarriers,
    )

    pdl_wait()
    gl.warp_specialize(
        [
            (_run_consumer, (weights, sorted_ids_ptr, tiles_ptr, last_tile, out_ptr, buffers, 0)),
            (_run_consumer, (weights, sorted_ids_ptr, tiles_ptr, last_tile, out_ptr, buffers, 64)),
            (_run_producer, (x, weights, sorted_ids_ptr, tiles_ptr, last_tile, ASSIGNMENTS_PER_ROW, buffers)),
        ],
        # The lists describe the last two warpgroups. The first consumer gets the remaining 224 registers per thread.
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


def moe_matmul(
    x: ActivationArgs, weights: WeightArgs, sorted_ids: Tensor, tile_list: Tensor, out: Tensor, assignments_per_row: int
) -> None:
    """Writes the rows of `out` for the assignments in `tile_list`, which `kernels._list_tiles` makes."""
    launch(
        _moe_matmul_sm90_kernel,
        (SPLIT_SMS,),
        x,
        weights,
        sorted_ids,
        tile_list,
        len(tile_list) - 1,
        out,
        ASSIGNMENTS_PER_ROW=assignments_per_row,
        maxnreg=168,  # This is the mean over the three warpgroups, which then redistribute their registers.
    )
