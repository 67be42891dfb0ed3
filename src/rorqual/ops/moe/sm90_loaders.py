"""The loaders of Hopper's MoE matmul, which copy each work item's weights and activations to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from rorqual.ops.common.gluon_compat import async_load, tma_async_load
from rorqual.ops.common.launch import pdl_wait
from rorqual.ops.linear.matmul_loops import ActivationArgs, WeightArgs, locate_matrix
from rorqual.ops.moe.sm90_pipeline import (
    BLOCK_ROWS,
    ItemRing,
    Pipeline,
    load_field,
    slice_x,
    wait_for_turn,
)

_WEIGHT_SCALES_LAYOUT = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))


@gluon.constexpr_function
def _piece_layout(num_rows: int, num_warps: int) -> gl.BlockedLayout:
    """Returns the layout in which [num_rows, 128] activations are copied. A thread takes 16 bytes of adjacent rows."""
    return gl.BlockedLayout([num_rows // (4 * num_warps), 16], [4, 8], [num_warps, 1], [1, 0])


@gluon.jit
def run_weight_loader(
    items: ItemRing,
    pipeline: Pipeline,
    weights: WeightArgs,
    packed_desc: tma.tensor_descriptor,
    TILING: gl.constexpr,
) -> None:
    """Copies each item's FP4 values and their scales, with one warp."""
    N: gl.constexpr = weights.out_features
    NUM_K_STEPS: gl.constexpr = weights.in_features // 128
    STRIDE_BYTES: gl.constexpr = weights.matrix_stride_bytes
    LINES_PER_MATRIX: gl.constexpr = (STRIDE_BYTES or NUM_K_STEPS * N * 64) // 128
    K_STEPS: gl.constexpr = TILING.k_steps_per_stage
    NUM_BLOCKS: gl.constexpr = TILING.item_blocks
    row_offsets = gl.arange(0, TILING.padded_item_rows, _WEIGHT_SCALES_LAYOUT)
    mask = row_offsets < TILING.item_rows

    count = gl.to_tensor(0)
    iteration = gl.to_tensor(0)
    entry = wait_for_turn(items.found_mbarriers, count, IS_WRITER=False)
    while load_field(items.fields.size, entry) > 0:
        slot = load_field(items.fields.slot, entry)
        first_row = load_field(items.fields.first_block, entry) * BLOCK_ROWS
        shifts_ptr = locate_matrix(weights.scales_ptr, slot, NUM_K_STEPS * N, STRIDE_BYTES)
        exponents_ptr = locate_matrix(weights.row_max_exponents_ptr, slot, N, STRIDE_BYTES)
        async_load(items.row_max_exponents.index(entry), exponents_ptr + first_row + row_offsets, mask=mask)

        for first_k_step in range(0, NUM_K_STEPS, K_STEPS):
            stage = wait_for_turn(pipeline.empty_mbarriers, iteration, IS_WRITER=True)
            full_mbarrier = pipeline.full_mbarriers.index(stage)
            mbarrier.expect(full_mbarrier, K_STEPS * NUM_BLOCKS * BLOCK_ROWS * 64)
            for k_step in gl.static_range(K_STEPS):
                buffer = stage * K_STEPS + k_step
                row = (first_k_step + k_step) * N + first_row
                for block in gl.static_range(NUM_BLOCKS):
                    line = slot * LINES_PER_MATRIX + (row >> 1) + block * BLOCK_ROWS // 2
                    packed_smem = pipeline.packed.index(buffer * NUM_BLOCKS + block)
                    tma_async_load(packed_desc, [line, 0], full_mbarrier, packed_smem)
                async_load(pipeline.shifts.index(buffer), shifts_ptr + row + row_offsets, mask=mask)
            async_copy.mbarrier_arrive(full_mbarrier, increment_count=False)
            iteration += 1

        count += 1
        entry = wait_for_turn(items.found_mbarriers, count, IS_WRITER=False)


@gluon.jit
def _gather_piece(
    pipeline: Pipeline,
    stage: gl.tensor,
    rows_smem: gl.shared_memory_descriptor,
    stage_ptr: gl.tensor,
    IN_FEATURES: gl.constexpr,
    START: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """Starts to gather a piece of one stage's activations: the assignments from START, as many as the smallest tile."""
    K_STEPS: gl.constexpr = TILING.k_steps_per_stage
    SIZE: gl.constexpr = TILING.tile_sizes[0]
    LAYOUT: gl.constexpr = _piece_layout(SIZE, TILING.x_loader_warps)
    channel_ptrs = stage_ptr + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    # The rows are read again for every stage, since a large tile's would not fit in the registers.
    rows = rows_smem.slice(START, SIZE).load(gl.SliceLayout(1, LAYOUT))[:, None]
    # The compiler would take three instructions for each pointer, and the assembly takes one.
    offsets = gl.inline_asm_elementwise(
        "mul.wide.u32 $0, $1, $2;", "=l,r,r", [rows, IN_FEATURES], dtype=gl.int64, is_pure=True, pack=1
    )
    x_ptrs = channel_ptrs[None, :] + gl.multiple_of(offsets, [16, 16])
    for k_step in gl.static_range(K_STEPS):
        x_smem = slice_x(pipeline, stage * K_STEPS + k_step, START, SIZE)
        async_load(x_smem, x_ptrs + k_step * 128, mask=rows >= 0)


@gluon.jit
def _copy_sorted_tile(
    pipeline: Pipeline,
    stage: gl.tensor,
    x_desc: tma.tensor_descriptor,
    tile_start: gl.tensor,
    tile_size: gl.tensor,
    first_channel: gl.tensor,
    TILING: gl.constexpr,
) -> None:
    """Starts to copy one stage's activations with TMA, in pieces. The last may include rows of the next tile."""
    K_STEPS: gl.constexpr = TILING.k_steps_per_stage
    PIECE_SIZE: gl.constexpr = TILING.tile_sizes[0]
    MAX_SIZE: gl.constexpr = TILING.max_tile_size
    full_mbarrier = pipeline.full_mbarriers.index(stage)
    for start in gl.static_range(0, MAX_SIZE, PIECE_SIZE):
        is_needed = tile_size > start
        is_last = is_needed & (tile_size <= start + PIECE_SIZE)
        for k_step in gl.static_range(K_STEPS):
            tma_async_load(
                x_desc,
                [tile_start + start, first_channel + 128 * k_step],
                full_mbarrier,
                slice_x(pipeline, stage * K_STEPS + k_step, start, PIECE_SIZE),
                pred=is_needed,
            )
        mbarrier.expect(full_mbarrier, (start + PIECE_SIZE) * K_STEPS * 128, pred=is_last)


@gluon.jit
def run_x_loader(
    items: ItemRing,
    pipeline: Pipeline,
    x: ActivationArgs,
    x_desc: tma.tensor_descriptor | None,
    IN_FEATURES: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """Copies each item's activations and their scales."""
    PIECE_SIZE: gl.constexpr = TILING.tile_sizes[0]
    MAX_SIZE: gl.constexpr = TILING.max_tile_size
    SCALES_LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [TILING.x_loader_warps], [0])

    pdl_wait()
    count = gl.to_tensor(0)
    iteration = gl.to_tensor(0)
    entry = wait_for_turn(items.listed_mbarriers, count, IS_WRITER=False)
    tile_size = load_field(items.fields.size, entry)
    while tile_size > 0:
        tile_start = load_field(items.fields.start, entry)
        rows_smem = items.x_rows.index(entry)
        rows = rows_smem.load(SCALES_LAYOUT)
        async_load(items.x_scales.index(entry), x.scales_ptr + rows, mask=rows >= 0)

        for first_channel in range(0, IN_FEATURES, 128 * TILING.k_steps_per_stage):
            stage = wait_for_turn(pipeline.empty_mbarriers, iteration, IS_WRITER=True)
            if TILING.uses_tma_for_x:
                _copy_sorted_tile(pipeline, stage, x_desc, tile_start, tile_size, first_channel, TILING)
            else:
                stage_ptr = x.values_ptr + first_channel
                for start in gl.static_range(0, MAX_SIZE, PIECE_SIZE):
                    if start == 0 or tile_size > start:
                        _gather_piece(pipeline, stage, rows_smem, stage_ptr, IN_FEATURES, start, TILING)
            async_copy.mbarrier_arrive(pipeline.full_mbarriers.index(stage), increment_count=False)
            iteration += 1

        count += 1
        entry = wait_for_turn(items.listed_mbarriers, count, IS_WRITER=False)
        tile_size = load_field(items.fields.size, entry)
