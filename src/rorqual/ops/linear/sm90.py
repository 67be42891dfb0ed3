"""Products of one token at a time. They need no tensor cores, so sums are float32 throughout and nothing is split.

A program loads all of its weights into registers while the kernel before it still runs. Neighbouring programs take the
same rows for different tokens, so only the first reads them from memory, and the others from L2.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.common.arithmetic import exponent_to_scale, quantize_fp8
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import SPLIT_SMS, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear.matmul_loops import ActivationArgs, WeightArgs, make_activation_args, make_weight_args
from rorqual.ops.linear.weight import LinearWeight
from rorqual.sizes import cdiv

_MAX_BYTES_PER_PROGRAM = 64 << 10
_BYTES_PER_WARP = 8 << 10


@gluon.constexpr_function
def _weight_layout(chunk: int, bits: int, warps: int) -> gl.BlockedLayout:
    """A thread takes 16 bytes from each of its rows. Threads spread along a row first, so few share an input."""
    run = 128 // bits
    lanes, along = min(chunk // run, 32), max(chunk // run // 32, 1)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps // along, along], [1, 0])


@gluon.jit
def _gemv_sm90_kernel(
    x: ActivationArgs,
    weights: WeightArgs,
    out: gl.tensor,
    members: gl.constexpr,
    rounds: gl.constexpr,
    row_block: gl.constexpr,
    chunk: gl.constexpr,
) -> None:
    columns: gl.constexpr = weights.columns
    layout: gl.constexpr = _weight_layout(chunk, weights.data.dtype.element_ty.primitive_bitwidth, gl.num_warps())
    tokens = gl.num_programs(0) // (members * weights.rows // row_block)
    token, first_row = gl.program_id(0) % tokens, gl.program_id(0) // tokens * row_block
    column = gl.arange(0, chunk, gl.SliceLayout(0, layout))
    row = gl.arange(0, row_block, gl.SliceLayout(1, layout))
    rows = weights.data + first_row.to(gl.int64) * columns + row[:, None] * columns
    values: gl.tuple = ()
    scales: gl.tuple = ()
    for first in gl.static_range(0, columns, chunk):
        values += (gl.load(rows + (first + column)[None, :]),)
        if weights.block:  # the program's rows lie in one block
            own = weights.scales + first_row // weights.block * (columns // weights.block)
            scales += (gl.load(own + (first + column) // weights.block),)
    pdl_wait()
    source = x.data + (token * members + first_row // weights.rows) * columns
    vectors: gl.tuple = ()
    for first in gl.static_range(0, columns, chunk):
        vector = gl.load(source + first + column).to(gl.float32)
        if x.data.dtype.element_ty == gl.float8e4nv:
            vector *= gl.load(x.scales + (first + column) // 128 * x.scale_stride + token)
        vectors += (vector,)
    sums = 0.0
    for index in gl.static_range(columns // chunk):
        vector = vectors[index]
        if rounds:
            codes, exponents = quantize_fp8(gl.reshape(vector, (chunk // 128, 128)))
            vector = gl.reshape(codes.to(gl.float32) * exponent_to_scale(exponents), (chunk,))
            vector = gl.convert_layout(vector, column.type.layout, assert_trivial=True)
        if weights.block:
            vector *= scales[index]
        products = values[index].to(gl.float32) * vector[None, :]
        sums += gl.sum(
            gl.reshape(products, (row_block, chunk // layout.size_per_thread[1], layout.size_per_thread[1])), 2
        )
    out += token * members * weights.rows + first_row
    gl.store(out + row, gl.convert_layout(gl.sum(sums, 1), row.type.layout))


def gemv(x: Tensor | Fp8Activations, weights: LinearWeight, dtype: torch.dtype, rounds: bool = False) -> Tensor:
    """Each token of x has a vector for each member of the stack. It `rounds` them to FP8 first."""
    (members, rows, columns), size = weights.values.shape, weights.values.itemsize
    # Enough programs to fill the GPU, if each still gets a few warps' worth.
    share = min(max(weights.values.nbytes // SPLIT_SMS, 2 * _BYTES_PER_WARP), _MAX_BYTES_PER_PROGRAM)
    row_block = min(next_power_of_2(share // (columns * size) + 1) // 2 or 1, rows & -rows, weights.block_size or rows)
    warps = next_power_of_2(cdiv(row_block * columns * size, _BYTES_PER_WARP), maximum=16)
    chunk, tokens = min(columns & -columns, 512 * warps // size), x.shape[0]
    out = weights.values.new_empty(tokens, members * rows, dtype=dtype)
    arguments = (
        make_activation_args(x if isinstance(x, Fp8Activations) else x.contiguous()),
        make_weight_args(weights, columns),
        out,
    )
    launch(
        _gemv_sm90_kernel, (out.numel() // row_block,), *arguments, members, rounds, row_block, chunk, num_warps=warps
    )
    return out
