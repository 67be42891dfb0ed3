"""The producer of `sm90_small_tiles`, and the pipeline that it fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
)
from triton.language.extra.cuda import gdc_wait

from rorqual.ops.common.barriers import find_stage, wait_empty
from rorqual.ops.common.gluon_compat import async_load, tma_async_load
from rorqual.ops.common.launch import pdl_launch_next
from rorqual.ops.linear.matmul_loops import ActivationArgs
from rorqual.ops.linear.sm90_common import (
    MatmulShape,
    count_own_tiles,
    locate_tile,
)

_WARP_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class Pipeline(NamedTuple):
    """The kernel's constants."""

    block_n: gl.constexpr
    block_m: gl.constexpr
    num_consumers: gl.constexpr
    fold: gl.constexpr
    stage_matmuls: gl.constexpr
    num_stages: gl.constexpr
    padded_stage_steps: gl.constexpr  # The k-steps for which a stage has room for scales, which is a power of two.
    consumer_registers: gl.constexpr
    w_block_size: gl.constexpr  # The side of the weights' quantization blocks, or 0.
    # Unless this is 0, the consumer quantizes a single token of this many chunks, and the stages hold only weights.
    num_token_chunks: gl.constexpr


class Pointers(NamedTuple):
    """The inputs that are read without TMA. A tensor stands in for any that a format lacks."""

    x: ActivationArgs  # Its scales are [num_groups * num_k_steps, num_tokens].
    w_scales_ptr: gl.tensor  # [num_groups * out_features / w_block_size, in_features / w_block_size] float32


class Buffers(NamedTuple):
    """The shared memory of a program. Once reshaped, a block of `w` has 64 rows of 128 channels."""

    w: gl.shared_memory_descriptor  # [num_stages * stage_matmuls * num_consumers, a block of `w_desc`]
    x: gl.shared_memory_descriptor  # [num_stages * stage_matmuls, block_m, fold, 128]
    w_scales: gl.shared_memory_descriptor  # [num_stages, 32] float32, for each k-step or each block of 32 x 32
    x_scales: gl.shared_memory_descriptor  # [num_stages, padded_stage_steps * block_m] float32
    full_mbarriers: gl.shared_memory_descriptor
    empty_mbarriers: gl.shared_memory_descriptor


@gluon.jit
def _copy_weights(
    w_desc: tma.tensor_descriptor,
    w_scales_ptr: gl.tensor,
    shape: MatmulShape,
    pipeline: Pipeline,
    buffers: Buffers,
    iteration: gl.tensor,
    first_row: gl.tensor,
    first_step: gl.tensor,
) -> None:
    """Starts to fill a stage. `first_row` counts through the whole stack."""
    NUM_CONSUMERS: gl.constexpr = pipeline.num_consumers
    X_BYTES: gl.constexpr = pipeline.fold * pipeline.block_m * 128 * buffers.x.dtype.primitive_bitwidth // 8
    MATMUL_BYTES: gl.constexpr = NUM_CONSUMERS * w_desc.block_type.nbytes + (
        0 if pipeline.num_token_chunks else X_BYTES
    )
    stage = find_stage(iteration, pipeline.num_stages)
    full = buffers.full_mbarriers.index(stage)
    mbarrier.expect(full, pipeline.stage_matmuls * MATMUL_BYTES)
    for i in gl.static_range(pipeline.stage_matmuls):
        step = first_step + i * pipeline.fold
        for consumer in gl.static_range(NUM_CONSUMERS):
            smem = buffers.w.index((stage * pipeline.stage_matmuls + i) * NUM_CONSUMERS + consumer)
            if pipeline.fold == 1:
                tma_async_load(w_desc, [first_row + 64 * consumer, 128 * step], full, smem)
            else:
                tma_async_load(w_desc, [first_row // 8, step, 0, 0], full, smem)

    lanes = gl.arange(0, 32, _WARP_LAYOUT)
    if pipeline.w_block_size == 128:  # A tile lies within one row of blocks.
        scale_ptrs = w_scales_ptr + (first_row // 128 * shape.num_k_steps + first_step) + lanes
        async_load(buffers.w_scales.index(stage), scale_ptrs, lanes < pipeline.stage_matmuls * pipeline.fold)
    elif pipeline.w_block_size == 32:  # The scales are stored as [k-step, row of blocks, 4].
        steps = lanes // (8 * NUM_CONSUMERS)
        rows = first_row // 32 + lanes // 4 % (2 * NUM_CONSUMERS)
        mask = (steps < pipeline.stage_matmuls) & (rows < shape.num_groups * shape.out_features // 32)
        scale_ptrs = w_scales_ptr + ((rows * shape.num_k_steps + first_step + steps) * 4 + lanes % 4)
        async_load(buffers.w_scales.index(stage), scale_ptrs, mask)
    if pipeline.num_token_chunks:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _copy_activations(
    x_desc: tma.tensor_descriptor,
    x: ActivationArgs,
    num_tokens: gl.tensor,
    pipeline: Pipeline,
    buffers: Buffers,
    iteration: gl.tensor,
    first_token: gl.tensor,
    first_step: gl.tensor,
) -> None:
    """Finishes filling a stage. `first_step` counts through all groups."""
    BLOCK_M: gl.constexpr = buffers.x.shape[1]
    stage = find_stage(iteration, pipeline.num_stages)
    full = buffers.full_mbarriers.index(stage)
    for i in gl.static_range(pipeline.stage_matmuls):
        smem = buffers.x.index(stage * pipeline.stage_matmuls + i)
        tma_async_load(x_desc, [first_token, first_step + i * pipeline.fold, 0], full, smem)

    if buffers.x.dtype == gl.float8e4nv:
        offsets = gl.arange(0, pipeline.padded_stage_steps * BLOCK_M, _WARP_LAYOUT)
        steps = offsets // BLOCK_M
        tokens = first_token + offsets % BLOCK_M
        mask = (steps < pipeline.stage_matmuls * pipeline.fold) & (tokens < num_tokens)
        async_load(buffers.x_scales.index(stage), x.scales_ptr + (first_step + steps) * x.scale_stride + tokens, mask)
    if pipeline.w_block_size:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def run_producer(
    x_desc: tma.tensor_descriptor | None,
    w_desc: tma.tensor_descriptor,
    pointers: Pointers,
    shape: MatmulShape,
    launch_lead: gl.tensor,
    pipeline: Pipeline,
    buffers: Buffers,
) -> None:
    """Copies the operands of each of this program's tiles."""
    STAGE_STEPS: gl.constexpr = pipeline.stage_matmuls * pipeline.fold
    num_tiles = count_own_tiles(shape)
    launch_iteration = gl.maximum(num_tiles * (shape.num_k_steps // STAGE_STEPS) - 1 - launch_lead, 0)

    # The weights do not depend on the previous kernel, so those of the first iterations are copied before the wait.
    iteration = 0
    index = 0
    while iteration < pipeline.num_stages and index < num_tiles:
        group, first_feature, _ = locate_tile(shape, index, pipeline.block_n, pipeline.block_m)
        first_row = group * shape.out_features + first_feature
        end_step = gl.minimum(shape.num_k_steps, (pipeline.num_stages - iteration) * STAGE_STEPS)
        for step in range(0, end_step, STAGE_STEPS):
            _copy_weights(w_desc, pointers.w_scales_ptr, shape, pipeline, buffers, iteration, first_row, step)
            iteration += 1
        index += 1

    gdc_wait()
    iteration = 0
    for index in range(num_tiles):
        group, first_feature, first_token = locate_tile(shape, index, pipeline.block_n, pipeline.block_m)
        first_row = group * shape.out_features + first_feature
        for step in range(0, shape.num_k_steps, STAGE_STEPS):
            if iteration >= pipeline.num_stages:
                wait_empty(buffers.empty_mbarriers, iteration)
                _copy_weights(w_desc, pointers.w_scales_ptr, shape, pipeline, buffers, iteration, first_row, step)
            if x_desc is not None:
                x_step = group * shape.num_k_steps + step
                _copy_activations(
                    x_desc, pointers.x, shape.num_tokens, pipeline, buffers, iteration, first_token, x_step
                )
            if iteration == launch_iteration:
                pdl_launch_next()
            iteration += 1
