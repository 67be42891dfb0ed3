"""Hopper's kernels that add a sublayer's output to four bfloat16 copies, and project the result in the same pass.

A program owns a "slice" of 128 channels of every copy, and computes that slice's term of the projections. The weights
are the tensor cores' left operand, with four rows for each gate: its three pieces, and a spare one.

Both kernels give a token the same bits. For each copy and piece, the tensor cores sum the slice's channels in order,
which `mma.sync` and `wgmma` do alike in bfloat16. The copies are then added pairwise, and the pieces last.
"""

from typing import Any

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
from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.gluon_compat import async_load
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.mhc.arithmetic import (
    OutputArgs,
    ResidualArgs,
    add_output,
    build_output_args,
    build_residual_args,
    collapse,
    load_copies,
    load_output,
    store_copies,
    sum_experts,
    sum_pairwise,
    sum_squares,
)
from rorqual.ops.mhc.reference import ExpertOutputs, HyperConnection, SublayerOutput
from rorqual.sizes import cdiv

TUNE: dict[str, Any] = {
    "few": 8,
    "gates": 8,
    "critical": False,
    "early_r": True,
    "stages": 0,
    "tile": 4,
    "mma": True,
    "regs": 128,
}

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
def _unbind(x: gl.tensor) -> gl.tuple:
    """Splits [num_rows, width] into a tuple of its [num_rows] columns. Each thread must hold whole rows."""
    if x.shape[1] == 2:
        columns = gl.split(x)
    else:
        left, right = gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        columns = _unbind(left) + _unbind(right)
    return columns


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
def _load_gates(first_ptrs: gl.tensor, num_gates: gl.constexpr) -> gl.tuple:
    """Loads consecutive gates of each token, four at a time."""
    gates: gl.tuple = ()
    for i in gl.static_range(0, num_gates, 4):
        gates += gl.inline_asm_elementwise(
            "ld.global.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [first_ptrs + i],
            dtype=(gl.float32, gl.float32, gl.float32, gl.float32),
            is_pure=False,
            pack=1,
        )
    return gates


@gluon.jit(do_not_specialize=["num_tokens"])
def _hc_update_few_sm90_kernel(
    residual: ResidualArgs,
    output: OutputArgs | None,
    new_residual_ptr: gl.tensor,  # [num_tokens, 4, hidden_size], which is written only if there is an output
    weight_ptr: gl.tensor,  # [3, NUM_GATES, 4, hidden_size] bfloat16
    projections_ptr: gl.tensor,  # [num_tokens, num_slices, 32] float32
    pre_gates_ptr: gl.tensor | None,  # [num_tokens, at least 4] float32
    pre_gates_stride: int,
    collapsed_ptr: gl.tensor | None,  # [num_tokens, 1, hidden_size]
    num_tokens: int,
    NUM_GATES: gl.constexpr,
    BLOCK_GATES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """Each program projects one slice of BLOCK_M tokens for BLOCK_GATES gates, with as little work for each thread as
    possible. The grid is (num_slices, gate blocks, token tiles), and the first gate block stores the residual.
    """
    WIDTH: gl.constexpr = residual.hidden_size
    # The copies are [4 warps, tokens, 32 channels].
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, BLOCK_M], [1, BLOCK_M, 32 // BLOCK_M], [4, 1, 1], [2, 1, 0])
    WEIGHT_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _FEW_ACC_LAYOUT, 4)
    first_channel = gl.program_id(0) * _SLICE_SIZE
    first_gate = gl.program_id(1) * BLOCK_GATES
    first_token = gl.program_id(2) * BLOCK_M

    if BLOCK_GATES:
        weight_ptrs = weight_ptr + _arange(4, 0, WEIGHT_LAYOUT) * WIDTH + first_channel + _arange(128, 2, WEIGHT_LAYOUT)
        weight_rows = 4 * first_gate + _arange(4 * BLOCK_GATES, 1, WEIGHT_LAYOUT)
        weights = _interleave_channels(_load_weights(weight_ptrs, weight_rows, NUM_GATES, WIDTH))
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, _FEW_ACC_LAYOUT, 2), assert_trivial=True)

    rows = first_token + _arange(BLOCK_M, 1, LAYOUT)
    tokens = gl.minimum(rows, num_tokens - 1)
    channels = first_channel + _arange(4, 0, LAYOUT) * 32 + _arange(32, 2, LAYOUT)
    mask = rows < num_tokens
    if EARLY and output is not None:
        # This is the residual that the sublayer read, so it is older than the previous kernel.
        copies = load_copies(residual, tokens, channels, mask)

    pdl_wait()
    if not EARLY or output is None:
        copies = load_copies(residual, tokens, channels, mask)
    if pre_gates_ptr is not None:
        pre_gates = _load_gates(pre_gates_ptr + tokens * pre_gates_stride, 4)
    store_mask = mask & (first_gate == 0)
    if output is not None:
        gates = _load_gates(output.gates_ptr + tokens * _NUM_GATES + 4, _NUM_GATES - 4)
        copies = add_output(copies, load_output(output, tokens, channels, mask, WIDTH), gates)
        store_copies(copies, new_residual_ptr, tokens, channels, store_mask, WIDTH)
    if pre_gates_ptr is not None:
        gl.store(collapsed_ptr + tokens * WIDTH + channels, collapse(copies, pre_gates), mask=store_mask)

    if BLOCK_GATES:
        # Each warp multiplies one copy.
        stacked = gl.join(gl.join(copies[0], copies[2]), gl.join(copies[1], copies[3]))
        stacked = _interleave_channels(gl.reshape(gl.permute(stacked, (3, 4, 1, 0, 2)), (4, BLOCK_M, _SLICE_SIZE)))
        operand = gl.convert_layout(gl.permute(stacked, (0, 2, 1)), gl.DotOperandLayout(1, _FEW_ACC_LAYOUT, 2))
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
        sums = _unbind(gl.reshape(sums, (NUM_SUMS, 4)))
        products = gl.convert_layout(sums[0] + (sums[1] + sums[2]), gl.SliceLayout(1, SUM_LAYOUT), assert_trivial=True)
        squares = gl.convert_layout(sums[3], gl.SliceLayout(1, SUM_LAYOUT), assert_trivial=True)

        indices = gl.arange(0, NUM_SUMS, gl.SliceLayout(1, SUM_LAYOUT))
        sum_tokens = first_token + indices // BLOCK_GATES
        columns = first_gate + indices % BLOCK_GATES
        term_ptrs = projections_ptr + (sum_tokens * (WIDTH // _SLICE_SIZE) + gl.program_id(0)) * _NUM_COLUMNS
        gl.store(term_ptrs + columns, products, mask=(sum_tokens < num_tokens) & (columns < NUM_GATES))
        gl.store(term_ptrs + NUM_GATES, squares, mask=(sum_tokens < num_tokens) & (columns == 0))


@gluon.jit
def _start_loads(
    residual: ResidualArgs,
    output: OutputArgs | None,
    pre_gates_ptr: gl.tensor | None,
    pre_gates_stride: int,
    tiles_smem: gl.tuple,
    gates_smem: gl.shared_memory_descriptor,
    iteration: gl.tensor,
    num_tokens: int,
) -> None:
    """Starts copying the inputs of one of this program's iterations to their stage in shared memory."""
    WIDTH: gl.constexpr = residual.hidden_size
    NUM_STAGES: gl.constexpr = gates_smem.shape[0]
    stage = iteration % NUM_STAGES
    first_token = (iteration * gl.num_programs(1) + gl.program_id(1)) * _TILE_TOKENS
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

        # A token's row of `gates_smem` holds the pre, post and comb gates, and then the bits of its experts' indices.
        GATES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [8, 1], [1, 0])
        gate_tokens = gl.convert_layout(tokens, GATES_LAYOUT, assert_trivial=True)
        columns = gl.arange(0, _NUM_COLUMNS, gl.SliceLayout(0, GATES_LAYOUT))[None, :]
        if output is not None:
            gate_ptrs = output.gates_ptr + gate_tokens * _NUM_GATES + gl.minimum(columns, _NUM_GATES - 1)
            if output.top_k:
                index_offsets = gate_tokens * output.top_k + gl.minimum(columns - _NUM_GATES, output.top_k - 1)
                index_ptrs = (output.topk_indices_ptr + index_offsets).to(gl.pointer_type(gl.float32))
                gate_ptrs = gl.where(columns < _NUM_GATES, gate_ptrs, index_ptrs)
            if pre_gates_ptr is not None:
                gate_ptrs = gl.where(columns < 4, pre_gates_ptr + gate_tokens * pre_gates_stride + columns, gate_ptrs)
            async_load(gates_smem.index(stage), gate_ptrs)
        elif pre_gates_ptr is not None:
            async_load(gates_smem.index(stage), pre_gates_ptr + gate_tokens * pre_gates_stride + columns % 4)
    async_copy.commit_group()


@gluon.jit
def _store_terms(
    accs: gl.tuple,
    squares: gl.tensor,
    projections_ptr: gl.tensor,
    first_token: gl.tensor,
    num_tokens: int,
    NUM_GATES: gl.constexpr,
) -> None:
    """Adds up the copies' [128 rows, tokens] accumulators, and stores this slice's terms for a tile of tokens."""
    TERM_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [8, 1], [1, 0])
    sums = (accs[0] + accs[1]) + (accs[2] + accs[3])
    sums = gl.convert_layout(gl.permute(sums, (1, 0)), _TILE_LAYOUT)
    pieces = _unbind(gl.reshape(sums, (_TILE_TOKENS * _NUM_COLUMNS, 4)))
    products = gl.reshape(pieces[0] + (pieces[1] + pieces[2]), (_TILE_TOKENS, _NUM_COLUMNS))
    products = gl.convert_layout(products, TERM_LAYOUT, assert_trivial=True)
    squares = gl.convert_layout(squares, gl.SliceLayout(1, TERM_LAYOUT), assert_trivial=True)[:, None]

    tokens = first_token + gl.arange(0, _TILE_TOKENS, gl.SliceLayout(1, TERM_LAYOUT))[:, None]
    columns = gl.arange(0, _NUM_COLUMNS, gl.SliceLayout(0, TERM_LAYOUT))[None, :]
    term_ptrs = projections_ptr + (tokens.to(gl.int64) * gl.num_programs(0) + gl.program_id(0)) * _NUM_COLUMNS
    gl.store(term_ptrs + columns, gl.where(columns < NUM_GATES, products, squares), mask=tokens < num_tokens)


@gluon.jit(do_not_specialize=["num_tokens"])
def _hc_update_sm90_kernel(
    residual: ResidualArgs,
    output: OutputArgs | None,
    new_residual_ptr: gl.tensor,  # [num_tokens, 4, hidden_size], which is written only if there is an output
    weight_ptr: gl.tensor,  # [3, NUM_GATES, 4, hidden_size] bfloat16
    projections_ptr: gl.tensor,  # [num_tokens, num_slices, 32] float32
    pre_gates_ptr: gl.tensor | None,  # [num_tokens, at least 4] float32
    pre_gates_stride: int,
    collapsed_ptr: gl.tensor | None,  # [num_tokens, 1, hidden_size]
    num_tokens: int,
    NUM_GATES: gl.constexpr,
    NUM_INPUTS: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    MMA: gl.constexpr,
) -> None:
    """Each program keeps one slice's weights in registers, and takes tiles of 16 tokens round-robin.

    The grid is (num_slices, programs for each slice). A stage holds NUM_INPUTS tiles: the copies, and then the output.
    """
    WIDTH: gl.constexpr = residual.hidden_size
    WEIGHT_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _TILE_ACC_LAYOUT, 2)
    PLAIN_LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    GATES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, _NUM_COLUMNS], [2, 16], [8, 1], [1, 0])
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, _TILE_LAYOUT)
    first_channel = gl.program_id(0) * _SLICE_SIZE
    # The compiler puts a barrier between two writes to one allocation, so each tile has its own.
    tiles_smem: gl.tuple = ()
    for _ in gl.static_range(NUM_INPUTS):
        tiles_smem += (
            gl.allocate_shared_memory(
                gl.bfloat16, [NUM_STAGES, _TILE_TOKENS, _SLICE_SIZE], gl.SwizzledSharedLayout(8, 1, 1, [1, 0])
            ),
        )
    operands_smem: gl.tuple = ()
    for _ in gl.static_range(4):
        operands_smem += (
            gl.allocate_shared_memory(gl.bfloat16, [_TILE_TOKENS, _SLICE_SIZE], gl.NVMMASharedLayout(128, 16)),
        )
    gates_smem = gl.allocate_shared_memory(gl.float32, [NUM_STAGES, _TILE_TOKENS, _NUM_COLUMNS], PLAIN_LAYOUT)

    weight_ptrs = weight_ptr + first_channel + gl.arange(0, _SLICE_SIZE, gl.SliceLayout(0, WEIGHT_LAYOUT))[None, :]
    weight_rows = gl.arange(0, 4 * _NUM_COLUMNS, gl.SliceLayout(1, WEIGHT_LAYOUT))[:, None]
    weights: gl.tuple = ()
    for i in gl.static_range(4):
        weights += (_load_weights(weight_ptrs + i * WIDTH, weight_rows, NUM_GATES, WIDTH),)

    pdl_wait()
    for iteration in range(NUM_STAGES - 1):
        _start_loads(residual, output, pre_gates_ptr, pre_gates_stride, tiles_smem, gates_smem, iteration, num_tokens)

    channels = first_channel + gl.arange(0, _SLICE_SIZE, gl.SliceLayout(0, _TILE_LAYOUT))[None, :]
    iteration = 0
    for first_token in range(gl.program_id(1) * _TILE_TOKENS, num_tokens, gl.num_programs(1) * _TILE_TOKENS):
        async_copy.wait_group(NUM_STAGES - 2)
        sync_warps()
        stage = iteration % NUM_STAGES
        inputs: gl.tuple = ()
        for i in gl.static_range(NUM_INPUTS):
            inputs += (tiles_smem[i].index(stage).load(_TILE_LAYOUT),)
        gates: gl.tuple = ()
        columns = _unbind(gates_smem.index(stage).load(GATES_LAYOUT))
        for i in gl.static_range(_NUM_COLUMNS):
            gates += (gl.convert_layout(columns[i], ROW_LAYOUT, assert_trivial=True)[:, None],)

        tokens = (first_token + gl.arange(0, _TILE_TOKENS, ROW_LAYOUT)[:, None]).to(gl.int64)
        mask = tokens < num_tokens
        copies = inputs[:4]
        if output is not None:
            experts: gl.tuple = ()
            for k in gl.static_range(output.top_k):
                experts += (gates[_NUM_GATES + k].to(gl.int32, bitcast=True),)
            dense = inputs[NUM_INPUTS - 1] if output.has_dense else None
            copies = add_output(copies, sum_experts(inputs[4 : 4 + output.top_k], experts, dense), gates[4:_NUM_GATES])
        for i in gl.static_range(4):
            operands_smem[i].store(copies[i])
        fence_async_shared()
        sync_warps()

        # The tensor cores run while the threads store the residual and start the next loads.
        accs: gl.tuple = ()
        for i in gl.static_range(4):
            acc = gl.zeros((4 * _NUM_COLUMNS, _TILE_TOKENS), gl.float32, _TILE_ACC_LAYOUT)
            if MMA:
                acc = warpgroup_mma(weights[i], operands_smem[i].permute((1, 0)), acc, use_acc=False, is_async=True)
            accs += (acc,)
        _start_loads(
            residual,
            output,
            pre_gates_ptr,
            pre_gates_stride,
            tiles_smem,
            gates_smem,
            iteration + NUM_STAGES - 1,
            num_tokens,
        )
        if output is not None:
            store_copies(copies, new_residual_ptr, tokens, channels, mask, WIDTH)
        if pre_gates_ptr is not None:
            gl.store(collapsed_ptr + tokens * WIDTH + channels, collapse(copies, gates[:4]), mask=mask)
        squares = gl.reshape(sum_pairwise(sum_squares(copies)), (_TILE_TOKENS,))

        if MMA:
            accs = warpgroup_mma_wait(0, deps=accs)
        _store_terms(accs, squares, projections_ptr, first_token, num_tokens, NUM_GATES)
        iteration += 1  # noqa: SIM113
    async_copy.wait_group(0)


def can_add(output: SublayerOutput) -> bool:
    """Tells whether the kernels have room for all parts of an output."""
    return not isinstance(output.values, ExpertOutputs) or output.values.topk_indices.shape[1] <= _MAX_TOP_K


def update_and_project(
    residual: Tensor, output: SublayerOutput | None, hc: HyperConnection, pre_gates: Tensor | None, full: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the new residual, its projections, and its [num_tokens, 1, hidden_size] sum by any `pre_gates`."""
    num_tokens, _, hidden_size = residual.shape
    num_slices = hidden_size // _SLICE_SIZE.value
    num_gates = hc.base.shape[0]
    new_residual = residual if output is None else residual.new_empty(residual.shape)
    projections = residual.new_empty(num_tokens, num_slices, _NUM_COLUMNS.value, dtype=torch.float32)
    collapsed = None if pre_gates is None else residual.new_empty(num_tokens, 1, hidden_size)
    output_args = None if output is None else build_output_args(output)
    pre_gates_stride = 0 if pre_gates is None else pre_gates.stride(0)
    args = (
        build_residual_args(residual),
        output_args,
        new_residual,
        hc.projection.values,
        projections,
        pre_gates,
        pre_gates_stride,
        collapsed,
        num_tokens,
    )

    if num_tokens <= TUNE["few"]:
        block_m = next_power_of_2(num_tokens, maximum=TUNE["tile"])
        block_gates = min(TUNE["gates"], num_gates)
        num_gate_blocks = num_gates // block_gates
        if TUNE["critical"] and not full:
            block_gates = 4 if pre_gates is None else 0
            num_gate_blocks = 1
        grid = (num_slices, num_gate_blocks, cdiv(num_tokens, block_m))
        launch(
            _hc_update_few_sm90_kernel,
            grid,
            *args,
            NUM_GATES=num_gates,
            BLOCK_GATES=block_gates,
            BLOCK_M=block_m,
            EARLY=TUNE["early_r"],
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
            NUM_STAGES=TUNE["stages"] or min(200 // (4 * num_inputs + 2), 5),
            MMA=TUNE["mma"],
            num_warps=8,
        )
    return new_residual, projections, collapsed
