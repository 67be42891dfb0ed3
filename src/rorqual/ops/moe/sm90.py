"""FP4 experts on FP8 tensor cores, for many assignments to an expert.

Each multiprocessor runs one program. One group of warps gathers a tile's inputs and 128 rows of weights, a step at a
time. Two others each expand 64 of the rows in registers and multiply, one while the other scales its last product.
A tile's inputs are split into pieces of 128, 64 and 32, as many as it needs, so little work is spent on padding.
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
from rorqual.ops.linear.matmul_loops import ActivationArgs, WeightArgs, dequantize_fp4_half, locate_matrix

TILE = 128 + 64 + 32
_STAGES = gl.constexpr(5)
_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_OUTPUT = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


class _Buffers(NamedTuple):
    inputs: gl.tuple  # by piece, as are the scales
    scales: gl.tuple
    codes: gl.shared_memory_descriptor
    depths: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor  # barriers
    used: gl.shared_memory_descriptor


class _Tile(NamedTuple):
    member: gl.tensor  # of the weights
    order: gl.tensor  # points at its assignments
    size: gl.tensor  # 0 once the work is done
    first_row: gl.tensor


@gluon.constexpr_function
def _product_layout(size: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, size, 32])


@gluon.constexpr_function
def _scales_layout(size: int) -> gl.SharedLinearLayout:
    """A thread's columns come in pairs, eight apart. Putting two pairs together halves its reads."""
    return gl.SharedLinearLayout([[1], [8], [2], [4], *([1 << bit] for bit in range(4, size.bit_length() - 1))])


@gluon.jit
def _tile(tiles: gl.tensor, last: gl.tensor, order: gl.tensor, item: gl.tensor, rows: gl.constexpr) -> _Tile:
    """Neighbouring items share their inputs, which keeps those in L2."""
    tiles += 3 * gl.minimum(item // (rows // 128), last)
    return _Tile(gl.load(tiles), order + gl.load(tiles + 1), gl.load(tiles + 2), item % (rows // 128) * 128)


@gluon.jit
def _has(tile: _Tile, piece: gl.constexpr) -> gl.tensor:
    return (tile.size + 31) & (128 >> piece) != 0


@gluon.jit
def _lanes(tile: _Tile, piece: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return ((tile.size + 31) & -(256 >> piece)) + gl.arange(0, 128 >> piece, layout)


@gluon.jit
def _assignments(tile: _Tile, piece: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Spare lanes repeat the last."""
    return gl.load(tile.order + gl.minimum(_lanes(tile, piece, layout), tile.size - 1))


@gluon.jit
def _row_pointers(first: gl.tensor, rows: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    """The assembly keeps the compiler from holding 64 bits for each row across the loop, which would spill."""
    offsets = gl.inline_asm_elementwise("mul.wide.u32 $0, $1, $2;", "=l,r,r", [rows, columns], gl.int64, False, 1)
    return first + gl.multiple_of(offsets, [16, 16])


@gluon.jit
def _gather(
    x: ActivationArgs,
    weights: WeightArgs,
    order: gl.tensor,
    tiles: gl.tensor,
    last: int,
    per_input: gl.constexpr,
    buffers: _Buffers,
) -> None:
    steps: gl.constexpr = weights.columns // 128
    byte, lane = gl.arange(0, 128, gl.SliceLayout(0, _ROWS))[None, :], gl.arange(0, 128, _LANES)
    code = (
        gl.arange(0, 128, gl.SliceLayout(1, _CODES))[:, None] * 64
        + gl.arange(0, 64, gl.SliceLayout(0, _CODES))[None, :]
    )
    item, turn = gl.program_id(0), 0
    tile = _tile(tiles, last, order, item, weights.rows)
    while tile.size > 0:
        rows: gl.tuple = ()
        lanes: gl.tuple = ()
        for piece in gl.static_range(3):
            rows += (_assignments(tile, piece, gl.SliceLayout(1, _ROWS)) // per_input,)
            lanes += (_assignments(tile, piece, _LANES) // per_input,)
        codes = locate_matrix(weights.data, tile.member, 64 * steps * weights.rows, weights.record)
        depths = locate_matrix(weights.scales, tile.member, steps * weights.rows, weights.record)
        for step in range(steps):
            stage, row = turn % _STAGES, step * weights.rows + tile.first_row
            wait_empty(buffers.used, turn)
            async_load(buffers.codes.index(stage), codes + row * 64 + code)
            async_load(buffers.depths.index(stage), depths + row + lane)
            for piece in gl.static_range(3):
                if _has(tile, piece):
                    sources = _row_pointers(x.data + step * 128 + byte, rows[piece][:, None], weights.columns)
                    async_load(buffers.inputs[piece].index(stage), sources)
                    scales = x.scales + step * x.scale_stride + lanes[piece]
                    async_load(buffers.scales[piece].index(stage), scales)
            async_copy.mbarrier_arrive(buffers.loaded.index(stage), increment_count=False)
            turn += 1
        item += gl.num_programs(0)
        tile = _tile(tiles, last, order, item, weights.rows)


@gluon.jit
def _add_piece(
    total: gl.tensor, halves: gl.tuple, tile: _Tile, buffers: _Buffers, stage: gl.tensor, piece: gl.constexpr
) -> gl.tensor:
    if _has(tile, piece):
        inputs, product = buffers.inputs[piece].index(stage), gl.zeros_like(total)
        for half in gl.static_range(2):
            weights = gl.convert_layout(halves[half], gl.DotOperandLayout(0, total.type.layout, 4), assert_trivial=True)
            values = inputs.slice(64 * half, 64, dim=1).permute((1, 0))
            product = warpgroup_mma(weights, values, product, use_acc=half > 0, is_async=True)
        product = warpgroup_mma_wait(0, deps=[product])
        total += product * buffers.scales[piece].index(stage).load(gl.SliceLayout(0, total.type.layout))[None, :]
    return total


@gluon.jit
def _store_piece(
    total: gl.tensor,
    peaks: gl.tensor,
    assignment: gl.tensor,
    tile: _Tile,
    out: gl.tensor,
    rows: gl.constexpr,
    piece: gl.constexpr,
) -> None:
    if _has(tile, piece):
        factor = gl.convert_layout(
            exponent_to_scale(peaks) * 2.0**-6, gl.SliceLayout(1, total.type.layout), assert_trivial=True
        )
        values = gl.convert_layout((total * factor[:, None]).to(gl.bfloat16), _OUTPUT)
        row = gl.arange(0, 64, gl.SliceLayout(1, _OUTPUT))[:, None]
        gl.store(
            out + assignment[None, :].to(gl.int64) * rows + row,
            values,
            _lanes(tile, piece, gl.SliceLayout(0, _OUTPUT))[None, :] < tile.size,
        )


@gluon.jit
def _multiply(
    weights: WeightArgs,
    order: gl.tensor,
    tiles: gl.tensor,
    last: int,
    out: gl.tensor,
    buffers: _Buffers,
    first: gl.constexpr,
) -> None:
    operand: gl.constexpr = gl.DotOperandLayout(0, _product_layout(128), 4)
    item, turn, byte = gl.program_id(0), 0, gl.arange(0, 64, gl.SliceLayout(0, operand))[None, :]
    tile = _tile(tiles, last, order, item, weights.rows)
    while tile.size > 0:
        item += gl.num_programs(0)  # these loads arrive during the loop
        row = tile.first_row + first + gl.arange(0, 64, gl.SliceLayout(1, _product_layout(128)))
        peaks, following = (
            gl.load(locate_matrix(weights.peaks, tile.member, weights.rows, weights.record) + row),
            _tile(tiles, last, order, item, weights.rows),
        )
        large = gl.zeros((64, 128), gl.float32, _product_layout(128))
        medium = gl.zeros((64, 64), gl.float32, _product_layout(64))
        small = gl.zeros((64, 32), gl.float32, _product_layout(32))
        for _ in range(weights.columns // 128):
            stage = turn % _STAGES
            wait_full(buffers.loaded, turn)  # no fence follows asynchronous copies, as in Triton's own pipelines
            codes = buffers.codes.index(stage).slice(first, 64).load(operand)
            depths = buffers.depths.index(stage).slice(first, 64).load(gl.SliceLayout(1, operand))[:, None]
            halves = (
                dequantize_fp4_half(codes, depths, byte, 0, False),
                dequantize_fp4_half(codes, depths, byte, 1, False),
            )
            large = _add_piece(large, halves, tile, buffers, stage, 0)
            medium = _add_piece(medium, halves, tile, buffers, stage, 1)
            small = _add_piece(small, halves, tile, buffers, stage, 2)
            arrive(buffers.used, turn)
            turn += 1
        assignments: gl.tuple = ()
        for piece in gl.static_range(3):
            assignments += (_assignments(tile, piece, gl.SliceLayout(0, _OUTPUT)),)
        for piece in gl.static_range(3):
            total = (large, medium, small)[piece]
            _store_piece(total, peaks, assignments[piece], tile, out + tile.first_row + first, weights.rows, piece)
        tile = following


@gluon.jit(do_not_specialize=["last"])
def _moe_matmul_sm90_kernel(
    x: ActivationArgs,
    weights: WeightArgs,
    order: gl.tensor,
    tiles: gl.tensor,
    last: int,
    out: gl.tensor,
    per_input: gl.constexpr,
) -> None:
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    inputs: gl.tuple = ()
    scales: gl.tuple = ()
    for piece in gl.static_range(3):
        inputs += (
            gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, 128 >> piece, 128], gl.NVMMASharedLayout(128, 8)),
        )
        scales += (gl.allocate_shared_memory(gl.float32, [_STAGES, 128 >> piece], _scales_layout(128 >> piece)),)
    codes = gl.allocate_shared_memory(gl.uint8, [_STAGES, 128, 64], gl.NVMMASharedLayout(64, 8))
    depths = gl.allocate_shared_memory(gl.int32, [_STAGES, 128], flat)
    buffers = _Buffers(inputs, scales, codes, depths, allocate_mbarriers(_STAGES, 128), allocate_mbarriers(_STAGES, 2))
    pdl_wait()
    gl.warp_specialize(
        [
            (_multiply, (weights, order, tiles, last, out, buffers, 0)),
            (_multiply, (weights, order, tiles, last, out, buffers, 64)),
            (_gather, (x, weights, order, tiles, last, per_input, buffers)),
        ],
        [4, 4],
        [224, 56],  # registers; the first group gets the other 224
    )


def multiply(x: ActivationArgs, weights: WeightArgs, order: Tensor, tiles: Tensor, out: Tensor, per_input: int) -> None:
    launch(_moe_matmul_sm90_kernel, (SPLIT_SMS,), x, weights, order, tiles, len(tiles) - 1, out, per_input, maxnreg=168)
