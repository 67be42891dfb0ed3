"""Hopper's matmul for small and medium batches, whose speed is that of reading the weights.

One warp copies the operands to shared memory with TMA, and fills every stage with weights while the previous kernel is
still running. Each of one or two consumer warpgroups multiplies 64 rows of weights by all of the tile's tokens. The
weights are the tensor cores' left operand, so a tile can have as few as 8 tokens, and FP8 weights can be converted to
16 bits in registers.

A matrix with few rows would leave SMs idle, so a tile can be "folded": a consumer's 64 rows are then two k-steps of 32
output features, and its columns are the same two k-steps of the tokens. Half of the products pair different k-steps and
are dropped. The k-steps alternate every 8 rows, which puts both terms of an output in one thread.
"""

from functools import cache
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from rorqual.device.target import current_target
from rorqual.ops.common.barriers import allocate_mbarriers, arrive, wait_empty, wait_full
from rorqual.ops.common.descriptors import TensorDescriptor
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.gluon_compat import async_load, reinterpret, tma_async_load
from rorqual.ops.common.launch import cached_constexpr, launch, next_power_of_2, pdl_launch_next
from rorqual.ops.linear.sm90_common import (
    PLAIN_SMEM_LAYOUT,
    MatmulShape,
    acc_layout,
    add_term,
    allocate_blocks,
    choose_band_tiles,
    count_own_tiles,
    locate_tile,
    swizzled_layout,
)
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv, round_up

# Converts two e4m3 values to bfloat16, like `matmul_loops.upcast_fp8`. A thread's weights come in pairs here.
_FP8_PAIR_TO_BFLOAT16_ASM = gl.constexpr("""{
    .reg .b32 pair, factor, zero;
    mov.b32 factor, 0x7B807B80;
    mov.b32 zero, 0x80008000;
    cvt.u32.u16 pair, $1;
    prmt.b32 pair, pair, 0, 0x9180;
    shl.b32 pair, pair, 4;
    and.b32 pair, pair, 0x87F087F0;
    fma.rn.bf16x2 $0, pair, factor, zero;
}""")

_PRODUCER_REGISTERS = gl.constexpr(40)
_WARP_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
# A consumer stores [64 features, tokens] in this layout, with 8 consecutive features to a thread.
_OUT_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


class Tiles(NamedTuple):
    """The tiles and the pipeline of one launch. None of them changes the result."""

    block_m: int  # The tokens of a tile.
    num_consumers: int
    fold: int  # The k-steps in one matmul of a consumer, which is 2 if the tile is folded.
    stage_matmuls: int  # A stage holds this many matmuls of each consumer. Its k-steps must divide those of a row.
    num_stages: int
    programs_per_sm: int = 1

    @property
    def block_n(self) -> int:
        return 64 * self.num_consumers // self.fold


class _Pipeline(NamedTuple):
    """The kernel's constants."""

    num_consumers: gl.constexpr
    fold: gl.constexpr
    stage_matmuls: gl.constexpr
    num_stages: gl.constexpr
    padded_stage_steps: gl.constexpr  # The k-steps for which a stage has room for scales, which is a power of two.
    consumer_registers: gl.constexpr


class _Scales(NamedTuple):
    """The scales of FP8 operands. A tensor stands in for those that an operand lacks."""

    w_ptr: gl.tensor  # [num_groups * out_features / 128, num_k_steps] float32
    x_ptr: gl.tensor  # [num_groups * num_k_steps, num_tokens] float32
    x_stride: int


class _Buffers(NamedTuple):
    """The shared memory of a program. Once reshaped, a block of `w` has 64 rows of 128 channels."""

    w: gl.shared_memory_descriptor  # [num_stages * stage_matmuls * num_consumers, a block of `w_desc`]
    x: gl.shared_memory_descriptor  # [num_stages * stage_matmuls, fold, block_m, 128]
    w_scales: gl.shared_memory_descriptor  # [num_stages, 32] float32, one for each k-step
    x_scales: gl.shared_memory_descriptor  # [num_stages, padded_stage_steps * block_m] float32
    full_mbarriers: gl.shared_memory_descriptor
    empty_mbarriers: gl.shared_memory_descriptor


@gluon.jit
def _copy_weights(
    w_desc: tma.tensor_descriptor,
    scales: _Scales,
    shape: MatmulShape,
    pipeline: _Pipeline,
    buffers: _Buffers,
    iteration: gl.tensor,
    first_row: gl.tensor,
    first_step: gl.tensor,
) -> None:
    """Starts to fill a stage. `first_row` counts through the whole stack."""
    stage = iteration % pipeline.num_stages
    full = buffers.full_mbarriers.index(stage)
    X_BYTES: gl.constexpr = pipeline.fold * shape.block_m * 128 * buffers.x.dtype.primitive_bitwidth // 8
    mbarrier.expect(full, pipeline.stage_matmuls * (pipeline.num_consumers * w_desc.block_type.nbytes + X_BYTES))
    for i in gl.static_range(pipeline.stage_matmuls):
        step = first_step + i * pipeline.fold
        for consumer in gl.static_range(pipeline.num_consumers):
            smem = buffers.w.index((stage * pipeline.stage_matmuls + i) * pipeline.num_consumers + consumer)
            if pipeline.fold == 1:
                tma_async_load(w_desc, [first_row + 64 * consumer, 128 * step], full, smem)
            else:
                tma_async_load(w_desc, [first_row // 8 + 4 * consumer, step, 0, 0], full, smem)

    if buffers.w.dtype == gl.float8e4nv:  # A tile lies within one row of quantization blocks.
        steps = gl.arange(0, 32, _WARP_LAYOUT)
        scale_ptrs = scales.w_ptr + (first_row // 128 * shape.num_k_steps + first_step) + steps
        async_load(buffers.w_scales.index(stage), scale_ptrs, steps < pipeline.stage_matmuls * pipeline.fold)


@gluon.jit
def _copy_activations(
    x_desc: tma.tensor_descriptor,
    scales: _Scales,
    num_tokens: gl.tensor,
    pipeline: _Pipeline,
    buffers: _Buffers,
    iteration: gl.tensor,
    first_token: gl.tensor,
    first_step: gl.tensor,
) -> None:
    """Finishes filling a stage. `first_step` counts through all groups."""
    BLOCK_M: gl.constexpr = buffers.x.shape[2]
    stage = iteration % pipeline.num_stages
    full = buffers.full_mbarriers.index(stage)
    for i in gl.static_range(pipeline.stage_matmuls):
        smem = buffers.x.index(stage * pipeline.stage_matmuls + i)
        tma_async_load(x_desc, [first_step + i * pipeline.fold, first_token, 0], full, smem)

    if buffers.x.dtype == gl.float8e4nv:
        offsets = gl.arange(0, pipeline.padded_stage_steps * BLOCK_M, _WARP_LAYOUT)
        steps = offsets // BLOCK_M
        tokens = first_token + offsets % BLOCK_M
        mask = (steps < pipeline.stage_matmuls * pipeline.fold) & (tokens < num_tokens)
        async_load(buffers.x_scales.index(stage), scales.x_ptr + (first_step + steps) * scales.x_stride + tokens, mask)
    if buffers.w.dtype == gl.float8e4nv:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _run_producer(
    x_desc: tma.tensor_descriptor,
    w_desc: tma.tensor_descriptor,
    scales: _Scales,
    shape: MatmulShape,
    num_tokens: gl.tensor,
    pipeline: _Pipeline,
    buffers: _Buffers,
) -> None:
    """Copies the operands of each of this program's tiles."""
    STAGE_STEPS: gl.constexpr = pipeline.stage_matmuls * pipeline.fold
    num_tiles = count_own_tiles(shape, num_tokens)

    # The weights do not depend on the previous kernel, so those of the first iterations are copied before the wait.
    iteration = 0
    index = 0
    while iteration < pipeline.num_stages and index < num_tiles:
        group, first_feature, _ = locate_tile(shape, num_tokens, index)
        first_row = group * shape.out_features + first_feature
        end_step = gl.minimum(shape.num_k_steps, (pipeline.num_stages - iteration) * STAGE_STEPS)
        for step in range(0, end_step, STAGE_STEPS):
            _copy_weights(w_desc, scales, shape, pipeline, buffers, iteration, first_row, step)
            iteration += 1
        index += 1

    gdc_wait()
    iteration = 0
    for index in range(num_tiles):
        group, first_feature, first_token = locate_tile(shape, num_tokens, index)
        first_row = group * shape.out_features + first_feature
        for step in range(0, shape.num_k_steps, STAGE_STEPS):
            if iteration >= pipeline.num_stages:
                wait_empty(buffers.empty_mbarriers, iteration)
                _copy_weights(w_desc, scales, shape, pipeline, buffers, iteration, first_row, step)
            x_step = group * shape.num_k_steps + step
            _copy_activations(x_desc, scales, num_tokens, pipeline, buffers, iteration, first_token, x_step)
            iteration += 1
    # Any earlier, the next kernel's copies would only compete with these. Now they keep memory busy between the two.
    pdl_launch_next()


@gluon.jit
def _unfold(tile: gl.tensor, FOLD: gl.constexpr) -> gl.tuple:
    """Splits the [64, FOLD * block_m] result of a matmul into the [64 / FOLD, block_m] terms of its k-steps."""
    if FOLD == 1:
        return (tile,)
    else:
        BLOCK_M: gl.constexpr = tile.shape[1] // 2
        # The last two axes become the k-step of the weights and that of the tokens.
        first, second = gl.split(gl.permute(gl.reshape(tile, (4, 2, 8, 2, BLOCK_M)), (0, 2, 4, 1, 3)))
        return gl.reshape(gl.split(first)[0], (32, BLOCK_M)), gl.reshape(gl.split(second)[1], (32, BLOCK_M))


@gluon.jit
def _start_matmul(
    zeros: gl.tensor, pipeline: _Pipeline, buffers: _Buffers, slot: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tensor:
    """Starts one of a stage's matmuls, whose result has the shape and layout of `zeros`."""
    x = buffers.x.index(slot).reshape([zeros.shape[1], 128])
    w = buffers.w.index(slot * pipeline.num_consumers + CONSUMER)
    if pipeline.fold == 2:
        w = w.reshape([64, 128])
    if buffers.w.dtype != buffers.x.dtype:
        w = w.load(gl.DotOperandLayout(0, zeros.type.layout, 2))
        if buffers.x.dtype == gl.bfloat16:
            w = gl.inline_asm_elementwise(_FP8_PAIR_TO_BFLOAT16_ASM, "=r,h", [w], gl.bfloat16, is_pure=True, pack=2)
        else:
            w = w.to(buffers.x.dtype)
    return warpgroup_mma(w, x.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _load_scales(
    acc: gl.tensor, pipeline: _Pipeline, buffers: _Buffers, stage: gl.tensor, step: gl.constexpr
) -> gl.tensor:
    """Returns the product of the operands' scales for one k-step of a stage, which broadcasts to `acc`."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    scales = 1.0
    if buffers.w.dtype == gl.float8e4nv:
        w_scales = reinterpret(buffers.w_scales, gl.float32, [pipeline.num_stages * 32, 1], PLAIN_SMEM_LAYOUT)
        scales = w_scales.index(stage * 32 + step).load(LAYOUT)[None, :]
    if buffers.x.dtype == gl.float8e4nv:
        NUM_ROWS: gl.constexpr = pipeline.num_stages * pipeline.padded_stage_steps
        x_scales = reinterpret(buffers.x_scales, gl.float32, [NUM_ROWS, acc.shape[1]], PLAIN_SMEM_LAYOUT)
        scales *= x_scales.index(stage * pipeline.padded_stage_steps + step).load(LAYOUT)[None, :]
    return scales


@gluon.jit
def _store_tile(
    acc: gl.tensor,
    out_ptr: gl.tensor,
    shape: MatmulShape,
    num_tokens: gl.tensor,
    group: gl.tensor,
    first_feature: gl.tensor,
    first_token: gl.tensor,
) -> None:
    """Stores a consumer's [features, tokens] sums."""
    values = acc.to(out_ptr.dtype.element_ty)
    if acc.shape[0] == 64 and acc.shape[1] >= 32:
        values = gl.convert_layout(values, _OUT_LAYOUT)
    features = gl.arange(0, acc.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    tokens = gl.arange(0, acc.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    row_stride = shape.num_groups * shape.out_features
    out_ptr += first_token.to(gl.int64) * row_stride + (group * shape.out_features + first_feature)
    mask = (tokens < num_tokens - first_token) & (features < shape.out_features - first_feature)
    gl.store(out_ptr + (tokens * row_stride + features), values, mask=mask)


@gluon.jit
def _run_consumer(
    out_ptr: gl.tensor,
    shape: MatmulShape,
    num_tokens: gl.tensor,
    pipeline: _Pipeline,
    buffers: _Buffers,
    CONSUMER: gl.constexpr,
) -> None:
    """Multiplies and stores this consumer's features of each of this program's tiles."""
    FOLD: gl.constexpr = pipeline.fold
    NUM_MATMULS: gl.constexpr = pipeline.stage_matmuls
    zeros = gl.zeros((64, FOLD * shape.block_m), gl.float32, acc_layout(FOLD * shape.block_m, buffers.x.dtype))

    gdc_wait()
    iteration = 0
    for index in range(count_own_tiles(shape, num_tokens)):
        group, first_feature, first_token = locate_tile(shape, num_tokens, index)
        acc = _unfold(zeros, FOLD)[0]
        for _ in range(0, shape.num_k_steps, NUM_MATMULS * FOLD):
            stage = iteration % pipeline.num_stages
            wait_full(buffers.full_mbarriers, iteration)
            results: gl.tuple = ()
            for i in gl.static_range(NUM_MATMULS):
                results += (_start_matmul(zeros, pipeline, buffers, stage * NUM_MATMULS + i, CONSUMER),)
            scales: gl.tuple = ()
            for step in gl.static_range(NUM_MATMULS * FOLD):
                scales += (_load_scales(acc, pipeline, buffers, stage, step),)
            for i in gl.static_range(NUM_MATMULS):
                terms = _unfold(warpgroup_mma_wait(NUM_MATMULS - 1 - i, deps=[results[i]]), FOLD)
                for step in gl.static_range(FOLD):
                    acc = add_term(acc, terms[step], scales[i * FOLD + step])
            arrive(buffers.empty_mbarriers, iteration)
            iteration += 1
        _store_tile(acc, out_ptr, shape, num_tokens, group, first_feature + CONSUMER * 64 // FOLD, first_token)


@gluon.jit(do_not_specialize=["num_tokens"])
def _small_tiles_sm90_kernel(
    x_desc: tma.tensor_descriptor,  # [num_groups * num_k_steps, num_tokens, 128] FP8 or 16-bit
    w_desc: tma.tensor_descriptor,  # [num_groups * out_features, in_features] FP8 or 16-bit. See `_describe_weights`.
    scales: _Scales,
    out_ptr: gl.tensor,  # [num_tokens, num_groups * out_features] float
    shape: MatmulShape,
    num_tokens: int,
    pipeline: _Pipeline,
) -> None:
    """Programs take the tiles round-robin. The grid is (num_programs,)."""
    NUM_STAGES: gl.constexpr = pipeline.num_stages
    NUM_SLOTS: gl.constexpr = NUM_STAGES * pipeline.stage_matmuls
    NUM_W_SLOTS: gl.constexpr = NUM_SLOTS * pipeline.num_consumers
    NUM_X_SCALES: gl.constexpr = pipeline.padded_stage_steps * shape.block_m
    buffers = _Buffers(
        w=allocate_blocks(w_desc, NUM_W_SLOTS),
        x=allocate_blocks(x_desc, NUM_SLOTS),
        w_scales=gl.allocate_shared_memory(gl.float32, [NUM_STAGES, 32], PLAIN_SMEM_LAYOUT),
        x_scales=gl.allocate_shared_memory(gl.float32, [NUM_STAGES, NUM_X_SCALES], PLAIN_SMEM_LAYOUT),
        # The producer arrives once for TMA, and each of its threads once more if it has copied scales.
        full_mbarriers=allocate_mbarriers(NUM_STAGES, num_arrivals=33 if w_desc.dtype == gl.float8e4nv else 1),
        empty_mbarriers=allocate_mbarriers(NUM_STAGES, num_arrivals=pipeline.num_consumers),
    )
    if pipeline.num_consumers == 1:
        gl.warp_specialize(
            [
                (_run_consumer, (out_ptr, shape, num_tokens, pipeline, buffers, 0)),
                (_run_producer, (x_desc, w_desc, scales, shape, num_tokens, pipeline, buffers)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[_PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_run_consumer, (out_ptr, shape, num_tokens, pipeline, buffers, 0)),
                (_run_consumer, (out_ptr, shape, num_tokens, pipeline, buffers, 1)),
                (_run_producer, (x_desc, w_desc, scales, shape, num_tokens, pipeline, buffers)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[pipeline.consumer_registers, _PRODUCER_REGISTERS],
        )


def _describe_weights(values: Tensor, num_rows: int, fold: int) -> TensorDescriptor:
    """Describes a stack's rows to TMA, with one matmul of one consumer as the block."""
    in_features = values.shape[-1]
    if fold == 1:
        shape, strides, block = [num_rows, in_features], [in_features, 1], [64, 128]
    else:  # The axes are the group of 8 rows, the k-step, the row and the channel.
        shape = [num_rows // 8, in_features // 128, 8, 128]
        strides = [8 * in_features, 128, in_features, 1]
        block = [4, 2, 8, 128]
    return TensorDescriptor(values, shape, strides, block, swizzled_layout(values.itemsize, len(shape)))


@cache
def _build_pipeline(tiles: Tiles, x_itemsize: int, w_itemsize: int) -> tuple[_Pipeline, int]:
    """Returns the kernel's constants, and the mean of its warpgroups' registers per thread.

    A program asks for no more registers than it needs, so that other kernels' programs fit beside it.
    """
    stage_steps = tiles.stage_matmuls * tiles.fold
    registers = 56 + tiles.block_m * tiles.fold // 2 * (1 + tiles.stage_matmuls)  # These hold the sums and the terms.
    if w_itemsize < x_itemsize:
        registers += 32 * tiles.stage_matmuls
    if x_itemsize == 1:
        registers += tiles.block_m // 4 * stage_steps
    registers = min(round_up(registers, 8), 232)
    pipeline = _Pipeline(
        num_consumers=cached_constexpr(tiles.num_consumers),
        fold=cached_constexpr(tiles.fold),
        stage_matmuls=cached_constexpr(tiles.stage_matmuls),
        num_stages=cached_constexpr(tiles.num_stages),
        padded_stage_steps=cached_constexpr(next_power_of_2(stage_steps, minimum=32 // tiles.block_m)),
        consumer_registers=cached_constexpr(registers),
    )
    total_registers = registers * tiles.num_consumers + _PRODUCER_REGISTERS.value
    return pipeline, round_up(cdiv(total_registers, tiles.num_consumers + 1), 8)


def matmul(x: Tensor | Fp8Activations, weights: LinearWeight, out: Tensor, tiles: Tiles) -> None:
    """Writes the product to `out`. To be folded, a matrix must have a multiple of 8 rows."""
    *_, out_features, in_features = weights.values.shape
    num_tokens, num_rows = out.shape
    num_groups = num_rows // out_features
    num_k_steps = in_features // 128
    w_scales = weights.values if weights.scales is None else weights.scales
    if isinstance(x, Tensor):
        x_values, scales = x, _Scales(w_scales, x, 0)
    else:
        x_values, scales = x.values, _Scales(w_scales, x.scales, x.scales.stride(0))
    x_desc = TensorDescriptor(
        base=x_values,
        shape=[num_groups * num_k_steps, num_tokens, 128],
        strides=[128, num_groups * in_features, 1],
        block_shape=[tiles.fold, tiles.block_m, 128],
        layout=swizzled_layout(x_values.itemsize, 3),
    )

    num_n_tiles = cdiv(out_features, tiles.block_n)
    shape = MatmulShape(
        num_groups=num_groups,
        out_features=out_features,
        num_k_steps=num_k_steps,
        band_tiles=choose_band_tiles(num_n_tiles, tiles.block_n),
        block_n=cached_constexpr(tiles.block_n),
        block_m=cached_constexpr(tiles.block_m),
    )
    pipeline, mean_registers = _build_pipeline(tiles, x_values.itemsize, weights.values.itemsize)
    num_tiles = num_groups * num_n_tiles * cdiv(num_tokens, tiles.block_m)
    tiles_per_program = cdiv(num_tiles, current_target().num_sms * tiles.programs_per_sm)
    launch(
        _small_tiles_sm90_kernel,
        (cdiv(num_tiles, tiles_per_program),),
        x_desc,
        _describe_weights(weights.values, num_rows, tiles.fold),
        scales,
        out,
        shape,
        num_tokens,
        pipeline,
        maxnreg=mean_registers,
    )
