"""Hopper's kernels that add a sublayer's output to four bfloat16 copies, and project the result in the same pass.

A program owns a "slice" of 128 channels of every copy, and computes that slice's term of the projections. The weights
are the tensor cores' left operand, with four rows for each gate: its three pieces, and a spare one.

Both kernels give a token the same bits. For each copy and piece, the tensor cores sum the slice's channels in order,
which `mma.sync` and `wgmma` do alike in bfloat16. The copies are then added pairwise, and the pieces last.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rorqual.device.target import current_target
from rorqual.ops.common.barriers import allocate_mbarriers, arrive, sync_warps, wait_empty, wait_full
from rorqual.ops.common.gluon_compat import async_load
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.mhc.arithmetic import (
    OutputArgs,
    ProjectionArgs,
    ResidualArgs,
    add_output,
    build_output_args,
    build_projection_args,
    build_residual_args,
    collapse,
    load_copies,
    load_gates,
    load_output,
    mix_copies,
    store_copies,
    sum_experts,
    sum_pairwise,
    sum_squares,
    unbind,
)
from rorqual.ops.mhc.gates import compute_gates, sum_terms
from rorqual.ops.mhc.reference import ExpertOutputs, HyperConnection, Projections
from rorqual.sizes import cdiv

TUNE: dict[str, Any] = {"few": 8, "gates": 8, "stages": 0, "tile": 4, "regs": 128, "wregs": 96, "prologue": True}

_SLICE_SIZE = gl.constexpr(128)
_NUM_PIECES = gl.constexpr(3)
_NUM_GATES = gl.constexpr(24)  # A sublayer has this many. The head has only the first four.
_NUM_COLUMNS = gl.constexpr(32)
_MAX_TOP_K = 8  # The experts' indices fill the columns after a token's gates in shared memory.

_TILE_TOKENS = gl.constexpr(16)
_TILE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
_TILE_ACC_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 16, 16]))
_FEW_ACC_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))


@gluon.jit
def _load_weights(weight_ptrs: gl.tensor, rows: gl.tensor, NUM_GATES: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """Loads rows of the left operand, given pointers into the first piece of the first gate."""
    gates = rows // 4
    pieces = rows % 4
    mask = (gates < NUM_GATES) & (pieces < _NUM_PIECES)
    return gl.load(weight_ptrs + (pieces * NUM_GATES + gates) * (4 * WIDTH), mask=mask, other=0.0)


@gluon.jit
def _arange(size: gl.constexpr, axis: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Returns 0 to `size` along one axis of a 3-D tensor."""
    if axis == 0:
        indices = gl.arange(0, size, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    elif axis == 1:
        indices = gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    else:
        indices = gl.arange(0, size, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    return indices


@gluon.jit
def _interleave_channels(x: gl.tensor) -> gl.tensor:
    """Reorders each 16 channels of [4, num_rows, 128], so that a thread's share of an operand is four in a row.

    One instruction sums 16 channels, and their order does not affect its result.
    """
    pairs = gl.reshape(x, (4, x.shape[1], 8, 4, 2, 2))
    return gl.reshape(gl.permute(pairs, (0, 1, 2, 4, 3, 5)), x.shape)


@gluon.jit
def _get_few_gates(
    projections: ProjectionArgs | None,
    gates_ptr: gl.tensor | None,
    gates_stride: int,
    first_token: gl.tensor,
    num_tokens: int,
    BLOCK_M: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """Computes or loads a tile's gates, as a tuple of [1, BLOCK_M, 1] tensors in LAYOUT."""
    ROW_LAYOUT: gl.constexpr = gl.BlockedLayout([1, _NUM_COLUMNS], [BLOCK_M, 32 // BLOCK_M], [1, 4], [1, 0])
    if projections is not None:
        TERM_LAYOUT: gl.constexpr = gl.BlockedLayout([1, projections.block_terms], [32, 1], [4, 1], [0, 1])
        indices = gl.arange(0, BLOCK_M * _NUM_COLUMNS, gl.SliceLayout(1, TERM_LAYOUT))[:, None]
        terms = gl.arange(0, projections.block_terms, gl.SliceLayout(0, TERM_LAYOUT))[None, :]
        tokens = gl.minimum(first_token + indices // _NUM_COLUMNS, num_tokens - 1)
        totals = gl.reshape(sum_terms(projections, tokens, indices % _NUM_COLUMNS, terms), (BLOCK_M, _NUM_COLUMNS))
        columns = unbind(gl.convert_layout(totals, ROW_LAYOUT))
        rows: gl.tuple = ()
        for i in gl.static_range(_NUM_COLUMNS):
            row = gl.convert_layout(columns[i], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)), assert_trivial=True)
            rows += (row[None, :][:, :, None],)
        gates = compute_gates(rows, projections)
    else:
        tokens = gl.minimum(first_token + _arange(BLOCK_M, 1, LAYOUT), num_tokens - 1)
        gates = load_gates(gates_ptr + tokens * gates_stride, _NUM_GATES)
    return gates


@gluon.jit(do_not_specialize=["num_tokens"])
def _hc_update_few_sm90_kernel(
    residual: ResidualArgs,
    output: OutputArgs | None,
    gates_ptr: gl.tensor | None,  # [num_tokens, 24] float32
    gates_stride: int,
    weight_ptr: gl.tensor,  # [3, NUM_GATES, 4, hidden_size] bfloat16
    new_residual_ptr: gl.tensor,  # [num_tokens, 4, hidden_size], which is written only if there is an output
    terms_ptr: gl.tensor,  # [num_tokens, num_slices, 32] float32
    collapsed_ptr: gl.tensor | None,  # [num_tokens, 1, hidden_size]
    num_tokens: int,
    projections: ProjectionArgs | None,  # If these are given, they replace `gates_ptr`.
    NUM_GATES: gl.constexpr,
    BLOCK_GATES: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> None:
    """Each program projects one slice of BLOCK_M tokens for BLOCK_GATES gates, which leaves each thread little to do.

    The grid is (num_slices, gate blocks, token tiles). The first gate block also stores the residual.
    """
    WIDTH: gl.constexpr = residual.hidden_size
    # A copy is [4 warps, tokens, 32 channels].
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, BLOCK_M], [1, BLOCK_M, 32 // BLOCK_M], [4, 1, 1], [2, 1, 0])
    WEIGHT_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _FEW_ACC_LAYOUT, 4)
    first_channel = gl.program_id(0) * _SLICE_SIZE
    first_gate = gl.program_id(1) * BLOCK_GATES
    first_token = gl.program_id(2) * BLOCK_M
    rows = first_token + _arange(BLOCK_M, 1, LAYOUT)
    tokens = gl.minimum(rows, num_tokens - 1)
    channels = first_channel + _arange(4, 0, LAYOUT) * 32 + _arange(32, 2, LAYOUT)
    mask = rows < num_tokens

    weight_ptrs = weight_ptr + _arange(4, 0, WEIGHT_LAYOUT) * WIDTH + first_channel + _arange(128, 2, WEIGHT_LAYOUT)
    weight_rows = 4 * first_gate + _arange(4 * BLOCK_GATES, 1, WEIGHT_LAYOUT)
    weights = _interleave_channels(_load_weights(weight_ptrs, weight_rows, NUM_GATES, WIDTH))
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, _FEW_ACC_LAYOUT, 2), assert_trivial=True)
    if projections is not None:
        # The projections and the residual were complete before the sublayer started, so Sinkhorn's iterations can run
        # while it does. That is cheaper than a side stream, whose fork and join each delay a kernel's start.
        copies = load_copies(residual, tokens, channels, mask)
        gates = _get_few_gates(projections, None, 0, first_token, num_tokens, BLOCK_M, LAYOUT)
        mixed = mix_copies(copies, gates)

    pdl_wait()
    if projections is None:
        copies = load_copies(residual, tokens, channels, mask)
        if gates_ptr is not None:
            gates = _get_few_gates(None, gates_ptr, gates_stride, first_token, num_tokens, BLOCK_M, LAYOUT)
        if output is not None:
            mixed = mix_copies(copies, gates)
    store_mask = mask & (first_gate == 0)
    if output is not None:
        copies = add_output(mixed, load_output(output, tokens, channels, mask, WIDTH), gates, gl.bfloat16)
        store_copies(copies, new_residual_ptr, tokens, channels, store_mask, WIDTH)
    if collapsed_ptr is not None:
        gl.store(collapsed_ptr + tokens * WIDTH + channels, collapse(copies, gates), mask=store_mask)

    # Each warp multiplies one copy.
    stacked = gl.join(gl.join(copies[0], copies[2]), gl.join(copies[1], copies[3]))
    stacked = gl.reshape(gl.permute(stacked, (3, 4, 0, 2, 1)), (4, _SLICE_SIZE, BLOCK_M))
    stacked_smem = gl.allocate_shared_memory(
        gl.bfloat16, stacked.shape, gl.SwizzledSharedLayout(16, 1, 4, [1, 2, 0]), stacked
    )
    operand = stacked_smem.load(gl.DotOperandLayout(1, _FEW_ACC_LAYOUT, 4))
    operand = gl.permute(_interleave_channels(gl.permute(operand, (0, 2, 1))), (0, 2, 1))
    operand = gl.convert_layout(operand, gl.DotOperandLayout(1, _FEW_ACC_LAYOUT, 2), assert_trivial=True)
    acc = mma_v2(weights, operand, gl.zeros((4, 4 * BLOCK_GATES, BLOCK_M), gl.float32, _FEW_ACC_LAYOUT))

    # Each warp puts its squares in the spare rows, so that one exchange among the warps serves both sums.
    squares = gl.reshape(sum_pairwise(gl.reshape(sum_squares(copies), (4 * BLOCK_M, 32))), (4, BLOCK_M))
    squares = gl.convert_layout(squares, gl.SliceLayout(1, _FEW_ACC_LAYOUT))[:, None, :]
    acc = gl.where(_arange(4 * BLOCK_GATES, 1, _FEW_ACC_LAYOUT) % 4 < _NUM_PIECES, acc, squares)

    # A row of `sums` is one gate of one token, and a column is one piece from one warp.
    NUM_SUMS: gl.constexpr = BLOCK_M * BLOCK_GATES
    SUM_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0])
    sums = gl.reshape(gl.permute(acc, (2, 1, 0)), (NUM_SUMS, 16))
    sums = sum_pairwise(gl.reshape(gl.convert_layout(sums, SUM_LAYOUT), (4 * NUM_SUMS, 4)))
    sums = unbind(gl.reshape(sums, (NUM_SUMS, 4)))
    products = gl.convert_layout(sums[0] + (sums[1] + sums[2]), gl.SliceLayout(1, SUM_LAYOUT), assert_trivial=True)
    squares = gl.convert_layout(sums[3], gl.SliceLayout(1, SUM_LAYOUT), assert_trivial=True)

    indices = gl.arange(0, NUM_SUMS, gl.SliceLayout(1, SUM_LAYOUT))
    sum_tokens = first_token + indices // BLOCK_GATES
    columns = first_gate + indices % BLOCK_GATES
    term_ptrs = terms_ptr + (sum_tokens * (WIDTH // _SLICE_SIZE) + gl.program_id(0)) * _NUM_COLUMNS
    gl.store(term_ptrs + columns, products, mask=sum_tokens < num_tokens)
    # Whole sectors of 32 bytes are written, so that L2 need not fetch the rest from memory.
    gl.store(
        term_ptrs + _NUM_COLUMNS - BLOCK_GATES + columns, squares, mask=(sum_tokens < num_tokens) & (first_gate == 0)
    )


@gluon.jit
def _start_loads(
    residual: ResidualArgs,
    output: OutputArgs | None,
    gates_ptr: gl.tensor | None,
    gates_stride: int,
    tiles_smem: gl.tuple,
    gates_smem: gl.shared_memory_descriptor,
    iteration: gl.tensor,
    num_tokens: int,
) -> None:
    """Starts copying the inputs of one of this program's iterations to their stage in shared memory."""
    WIDTH: gl.constexpr = residual.hidden_size
    stage = iteration % gates_smem.shape[0]
    first_token = _locate_tile(iteration)
    if first_token < num_tokens:
        # Rows beyond the batch repeat its last token.
        rows = first_token + gl.arange(0, _TILE_TOKENS, gl.SliceLayout(1, _TILE_LAYOUT))[:, None]
        tokens = gl.minimum(rows, num_tokens - 1).to(gl.int64)
        channels = gl.program_id(0) * _SLICE_SIZE + gl.arange(0, _SLICE_SIZE, gl.SliceLayout(0, _TILE_LAYOUT))[None, :]
        copy_ptrs = residual.values_ptr + tokens * residual.token_stride + channels
        for i in gl.static_range(4):
            async_load(tiles_smem[i].index(stage), copy_ptrs + i * residual.copy_stride)
        if output is not None:
            routed_ptrs = output.routed_ptr + tokens * (output.top_k * WIDTH) + channels
            for k in gl.static_range(output.top_k):
                async_load(tiles_smem[4 + k].index(stage), routed_ptrs + k * WIDTH)
            if output.has_dense:
                async_load(tiles_smem[4 + output.top_k].index(stage), output.dense_ptr + tokens * WIDTH + channels)

        if gates_ptr is not None:
            # A token's row of `gates_smem` holds its gates, and then the bits of its experts' indices.
            GATES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [8, 1], [1, 0])
            gate_tokens = gl.convert_layout(tokens, GATES_LAYOUT, assert_trivial=True)
            columns = gl.arange(0, _NUM_COLUMNS, gl.SliceLayout(0, GATES_LAYOUT))[None, :]
            gate_ptrs = gates_ptr + gate_tokens * gates_stride + gl.minimum(columns, _NUM_GATES - 1)
            if output is not None and output.top_k:
                index_offsets = gate_tokens * output.top_k + gl.minimum(columns - _NUM_GATES, output.top_k - 1)
                index_ptrs = (output.topk_indices_ptr + index_offsets).to(gl.pointer_type(gl.float32))
                gate_ptrs = gl.where(columns < _NUM_GATES, gate_ptrs, index_ptrs)
            async_load(gates_smem.index(stage), gate_ptrs)
    async_copy.commit_group()


@gluon.jit
def _locate_tile(iteration: gl.tensor) -> gl.tensor:
    """Returns the first token of one of this program's iterations."""
    return (iteration * gl.num_programs(1) + gl.program_id(1)) * _TILE_TOKENS


@gluon.jit
def _count_tiles(num_tokens: int) -> gl.tensor:
    """Returns this program's number of iterations."""
    return gl.cdiv(gl.cdiv(num_tokens, _TILE_TOKENS) - gl.program_id(1), gl.num_programs(1))


class _Operands(NamedTuple):
    """The shared memory through which the updating warps pass the new residual to the multiplying warps."""

    copies: gl.tuple  # [2 stages, 16 tokens, 128] bfloat16, for each copy
    full_mbarriers: gl.shared_memory_descriptor
    empty_mbarriers: gl.shared_memory_descriptor


@gluon.jit
def _run_update(
    residual: ResidualArgs,
    output: OutputArgs | None,
    gates_ptr: gl.tensor | None,
    gates_stride: int,
    new_residual_ptr: gl.tensor,
    terms_ptr: gl.tensor,
    collapsed_ptr: gl.tensor | None,
    num_tokens: int,
    operands: _Operands,
    NUM_INPUTS: gl.constexpr,
    NUM_STAGES: gl.constexpr,
) -> None:
    """Updates each tile of the residual, and stores everything that needs no tensor cores.

    A stage of the loads holds NUM_INPUTS tiles: the copies, and then the parts of the output.
    """
    WIDTH: gl.constexpr = residual.hidden_size
    GATES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, _NUM_COLUMNS], [2, 16], [8, 1], [1, 0])
    SQUARES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [8, 1], [1, 0])
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, _TILE_LAYOUT)
    PLAIN_LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 1, [1, 0])
    # The compiler puts a barrier between two writes to one allocation, so each tile has its own.
    tiles_smem: gl.tuple = ()
    for _ in gl.static_range(NUM_INPUTS):
        tiles_smem += (gl.allocate_shared_memory(gl.bfloat16, [NUM_STAGES, _TILE_TOKENS, _SLICE_SIZE], PLAIN_LAYOUT),)
    gates_smem = gl.allocate_shared_memory(gl.float32, [NUM_STAGES, _TILE_TOKENS, _NUM_COLUMNS], PLAIN_LAYOUT)

    for iteration in range(NUM_STAGES):
        _start_loads(residual, output, gates_ptr, gates_stride, tiles_smem, gates_smem, iteration, num_tokens)

    channels = gl.program_id(0) * _SLICE_SIZE + gl.arange(0, _SLICE_SIZE, gl.SliceLayout(0, _TILE_LAYOUT))[None, :]
    for iteration in range(_count_tiles(num_tokens)):
        async_copy.wait_group(NUM_STAGES - 1)
        sync_warps()
        stage = iteration % NUM_STAGES
        inputs: gl.tuple = ()
        for i in gl.static_range(NUM_INPUTS):
            inputs += (tiles_smem[i].index(stage).load(_TILE_LAYOUT),)
        gates: gl.tuple = ()
        columns = unbind(gates_smem.index(stage).load(GATES_LAYOUT))
        for i in gl.static_range(_NUM_COLUMNS):
            gates += (gl.convert_layout(columns[i], ROW_LAYOUT, assert_trivial=True)[:, None],)

        tokens = (_locate_tile(iteration) + gl.arange(0, _TILE_TOKENS, ROW_LAYOUT)[:, None]).to(gl.int64)
        mask = tokens < num_tokens
        copies = inputs[:4]
        if output is not None:
            experts: gl.tuple = ()
            for k in gl.static_range(output.top_k):
                experts += (gates[_NUM_GATES + k].to(gl.int32, bitcast=True),)
            dense = inputs[NUM_INPUTS - 1] if output.has_dense else None
            values = sum_experts(inputs[4 : 4 + output.top_k], experts, dense)
            copies = add_output(mix_copies(copies, gates), values, gates, gl.bfloat16)

        wait_empty(operands.empty_mbarriers, iteration)
        for i in gl.static_range(4):
            operands.copies[i].index(iteration % 2).store(copies[i])
        fence_async_shared()
        arrive(operands.full_mbarriers, iteration)
        _start_loads(
            residual, output, gates_ptr, gates_stride, tiles_smem, gates_smem, iteration + NUM_STAGES, num_tokens
        )

        if output is not None:
            store_copies(copies, new_residual_ptr, tokens, channels, mask, WIDTH)
        if collapsed_ptr is not None:
            gl.store(collapsed_ptr + tokens * WIDTH + channels, collapse(copies, gates), mask=mask)

        # The squares fill a whole sector of 32 bytes, so that L2 need not fetch the rest from memory.
        squares = gl.convert_layout(sum_pairwise(sum_squares(copies)), SQUARES_LAYOUT, assert_trivial=True)
        square_tokens = gl.convert_layout(tokens, SQUARES_LAYOUT, assert_trivial=True)
        square_columns = gl.arange(_NUM_GATES, _NUM_COLUMNS, gl.SliceLayout(0, SQUARES_LAYOUT))[None, :]
        term_ptrs = terms_ptr + (square_tokens * gl.num_programs(0) + gl.program_id(0)) * _NUM_COLUMNS
        gl.store(term_ptrs + square_columns, squares, mask=square_tokens < num_tokens)
    async_copy.wait_group(0)


@gluon.jit
def _run_matmul(
    weight_ptr: gl.tensor,
    terms_ptr: gl.tensor,
    num_tokens: int,
    operands: _Operands,
    NUM_GATES: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    """Multiplies each tile of the new residual by the weights, and stores the products."""
    TERM_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [8, 1], [1, 0])
    WEIGHT_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _TILE_ACC_LAYOUT, 2)
    channels = gl.program_id(0) * _SLICE_SIZE + gl.arange(0, _SLICE_SIZE, gl.SliceLayout(0, WEIGHT_LAYOUT))[None, :]
    weight_rows = gl.arange(0, 4 * _NUM_COLUMNS, gl.SliceLayout(1, WEIGHT_LAYOUT))[:, None]
    weights: gl.tuple = ()
    for i in gl.static_range(4):
        weights += (_load_weights(weight_ptr + channels + i * WIDTH, weight_rows, NUM_GATES, WIDTH),)

    # The registers have room for the weights of three copies.
    last_weights = gl.allocate_shared_memory(gl.bfloat16, weights[3].shape, gl.NVMMASharedLayout(128, 16), weights[3])
    weights = (weights[0], weights[1], weights[2], last_weights)
    fence_async_shared()
    sync_warps()

    for iteration in range(_count_tiles(num_tokens)):
        wait_full(operands.full_mbarriers, iteration)
        # Two copies are multiplied at a time, because the weights leave few registers.
        pair_sums: gl.tuple = ()
        for first_copy in gl.static_range(0, 4, 2):
            accs: gl.tuple = ()
            for i in gl.static_range(first_copy, first_copy + 2):
                operand = operands.copies[i].index(iteration % 2).permute((1, 0))
                acc = gl.zeros((4 * _NUM_COLUMNS, _TILE_TOKENS), gl.float32, _TILE_ACC_LAYOUT)
                accs += (warpgroup_mma(weights[i], operand, acc, use_acc=False, is_async=True),)
            accs = warpgroup_mma_wait(0, deps=accs)
            pair_sums += (accs[0] + accs[1],)
        arrive(operands.empty_mbarriers, iteration)

        sums = gl.convert_layout(gl.permute(pair_sums[0] + pair_sums[1], (1, 0)), _TILE_LAYOUT)
        pieces = unbind(gl.reshape(sums, (_TILE_TOKENS * _NUM_COLUMNS, 4)))
        products = gl.reshape(pieces[0] + (pieces[1] + pieces[2]), (_TILE_TOKENS, _NUM_COLUMNS))
        products = gl.convert_layout(products, TERM_LAYOUT, assert_trivial=True)
        tokens = _locate_tile(iteration) + gl.arange(0, _TILE_TOKENS, gl.SliceLayout(1, TERM_LAYOUT))[:, None]
        columns = gl.arange(0, _NUM_COLUMNS, gl.SliceLayout(0, TERM_LAYOUT))[None, :]
        term_ptrs = terms_ptr + (tokens.to(gl.int64) * gl.num_programs(0) + gl.program_id(0)) * _NUM_COLUMNS
        gl.store(term_ptrs + columns, products, mask=(tokens < num_tokens) & (columns < _NUM_GATES))


@gluon.jit(do_not_specialize=["num_tokens"])
def _hc_update_sm90_kernel(
    residual: ResidualArgs,
    output: OutputArgs | None,
    gates_ptr: gl.tensor | None,  # [num_tokens, 24] float32
    gates_stride: int,
    weight_ptr: gl.tensor,  # [3, NUM_GATES, 4, hidden_size] bfloat16
    new_residual_ptr: gl.tensor,  # [num_tokens, 4, hidden_size], which is written only if there is an output
    terms_ptr: gl.tensor,  # [num_tokens, num_slices, 32] float32
    collapsed_ptr: gl.tensor | None,  # [num_tokens, 1, hidden_size]
    num_tokens: int,
    NUM_GATES: gl.constexpr,
    NUM_INPUTS: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    REGS: gl.constexpr,
) -> None:
    """Each program keeps one slice's weights in registers, and takes tiles of 16 tokens round-robin.

    The grid is (num_slices, programs for each slice). Eight warps update the residual, and eight multiply it.
    """
    copies: gl.tuple = ()
    for _ in gl.static_range(4):
        copies += (
            gl.allocate_shared_memory(gl.bfloat16, [2, _TILE_TOKENS, _SLICE_SIZE], gl.NVMMASharedLayout(128, 16)),
        )
    operands = _Operands(copies, allocate_mbarriers(2, num_arrivals=1), allocate_mbarriers(2, num_arrivals=1))

    pdl_wait()
    gl.warp_specialize(
        [
            (_run_matmul, (weight_ptr, terms_ptr, num_tokens, operands, NUM_GATES, residual.hidden_size)),
            (
                _run_update,
                (
                    residual,
                    output,
                    gates_ptr,
                    gates_stride,
                    new_residual_ptr,
                    terms_ptr,
                    collapsed_ptr,
                    num_tokens,
                    operands,
                    NUM_INPUTS,
                    NUM_STAGES,
                ),
            ),
        ],
        worker_num_warps=[8],
        worker_num_regs=[REGS],
    )


def can_compute_gates(residual: Tensor, output: Tensor | ExpertOutputs | None) -> bool:
    """Tells whether `update_and_project` takes `Projections` in place of gates."""
    return output is not None and residual.shape[0] <= TUNE["few"] and TUNE["prologue"]


def can_add(residual: Tensor, output: Tensor | ExpertOutputs) -> bool:
    """Tells whether `update_and_project` has room for all parts of an output."""
    has_many_experts = isinstance(output, ExpertOutputs) and output.topk_indices.shape[1] > _MAX_TOP_K
    return residual.shape[0] <= TUNE["few"] or not has_many_experts


def update_and_project(
    residual: Tensor,
    output: Tensor | ExpertOutputs | None,
    gates: Tensor | Projections | None,
    hc: HyperConnection,
    collapses: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the new residual, the terms of its projections, and if asked its [num_tokens, 1, hidden_size] sum."""
    num_tokens, _, hidden_size = residual.shape
    num_slices = hidden_size // _SLICE_SIZE.value
    num_gates = hc.base.shape[0]
    new_residual = residual if output is None else residual.new_empty(residual.shape)
    terms = residual.new_empty(num_tokens, num_slices, _NUM_COLUMNS.value, dtype=torch.float32)
    collapsed = residual.new_empty(num_tokens, 1, hidden_size) if collapses else None
    output_args = None if output is None else build_output_args(output)
    known_gates = gates if isinstance(gates, Tensor) else None
    args = (
        build_residual_args(residual),
        output_args,
        known_gates,
        0 if known_gates is None else known_gates.stride(0),
        hc.projection.values,
        new_residual,
        terms,
        collapsed,
        num_tokens,
    )

    if num_tokens <= TUNE["few"]:
        block_m = next_power_of_2(num_tokens, maximum=TUNE["tile"])
        block_gates = min(TUNE["gates"], num_gates)
        launch(
            _hc_update_few_sm90_kernel,
            (num_slices, num_gates // block_gates, cdiv(num_tokens, block_m)),
            *args,
            build_projection_args(gates) if isinstance(gates, Projections) else None,
            NUM_GATES=num_gates,
            BLOCK_GATES=block_gates,
            BLOCK_M=block_m,
            maxnreg=TUNE["regs"],
        )
    else:
        num_inputs = 4 if output_args is None else 4 + output_args.top_k.value + output_args.has_dense.value
        num_programs = min(cdiv(num_tokens, _TILE_TOKENS.value), max(current_target().num_sms // num_slices, 1))
        launch(
            _hc_update_sm90_kernel,
            (num_slices, num_programs),
            *args,
            NUM_GATES=num_gates,
            NUM_INPUTS=num_inputs,
            NUM_STAGES=TUNE["stages"] or min(150 // (4 * num_inputs + 2), 4),
            REGS=TUNE["wregs"],
            num_warps=8,
            maxnreg=128,
        )
    return new_residual, terms, collapsed
