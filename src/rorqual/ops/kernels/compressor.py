"""The kernel of `ops.compressor`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.compressor import Compressor
from rorqual.ops.kernels.arithmetic import hadamard_signs, rounded
from rorqual.ops.kernels.latents import rotated, store_record
from rorqual.ops.kernels.launch import await_inputs, launch
from rorqual.ops.kernels.norm import normalized
from rorqual.ops.kernels.pages import View, as_pointer, locate, view_of


@triton.jit
def _pool(
    own: tl.tensor,
    stride: int,
    carry: View,
    bias: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    fresh: tl.tensor,
    column: tl.constexpr,
    ratio: tl.constexpr,
    halves: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Each lane keeps its own running softmax, so the loop needs no reduction."""
    channel = tl.arange(0, width)[None, :]
    peak = tl.full((block, width), -1e30, tl.float32)
    total, weighted = tl.zeros((block, width), tl.float32), tl.zeros((block, width), tl.float32)
    for first in range(0, halves * ratio, block):
        item = first + tl.arange(0, block)
        back = halves * ratio - 1 - item
        exists = back <= position
        carried = as_pointer(locate(carry, row, position - back, exists & (back > fresh))[0], tl.float32)
        source = tl.where(back > fresh, carried, own - back * stride)
        source = (source + column + item // ratio * width)[:, None] + channel
        values = tl.load(source, exists[:, None], 0.0)
        gates = tl.load(source + halves * width, exists[:, None], -float("inf"))
        gates += tl.load(bias + ((item % ratio * halves + item // ratio) * width)[:, None] + channel)
        higher = tl.maximum(peak, gates)
        decay, share = tl.exp(peak - higher), tl.exp(gates - higher)
        peak, total, weighted = higher, total * decay + share, weighted * decay + share * values
    decay = tl.exp(peak - tl.max(peak, 0)[None, :])
    return tl.sum(weighted * decay, 0) / tl.sum(total * decay, 0)


@triton.jit
def _compress(
    projected: tl.tensor,
    stride: int,
    entries: View,
    weight: tl.tensor,
    eps: float,
    turn: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    out: tl.tensor,
    carry: View | None,
    bias: tl.tensor | None,
    column: tl.constexpr,
    halves: tl.constexpr,
    ratio: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    spread: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    dtype: tl.constexpr = out.dtype.element_ty
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    position, row, own = tl.load(positions + token), tl.load(rows + token), projected + token * stride
    if position < 0 or position % ratio != ratio - 1:
        tl.store(out + token * width + channel, tl.zeros((width,), tl.float32))
        return
    if carry is None:
        pooled = tl.load(own + channel).to(tl.float32)
    else:
        pooled = _pool(
            own, stride, carry, bias, row, position, tl.load(before + token), column, ratio, halves, width, block
        )
    entry = rounded(normalized(rounded(pooled, dtype), weight, eps, width), dtype)
    tl.store(out + token * width + channel, entry)
    entry = rotated(entry, turn + token * rotary, rotary, dtype)
    if spread:
        entry = rounded(tl.sum(hadamard_signs(width) * entry[None, :], 1) * width**-0.5, dtype)
    data, scales = locate(entries, row, position // ratio, True)
    store_record(entry, data, scales, rotary, entries.format, dtype)


def compress(projected: Tensor, compressor: Compressor, turn: Tensor, batch: Batch) -> Tensor:
    ratio, pooling, width = compressor.ratio, compressor.pooling, len(compressor.norm.weight)
    out = projected.new_empty(len(projected), width, dtype=compressor.dtype)
    halves = 1 if pooling is None else pooling.bias.shape[1]
    carry = (None, None, 0) if pooling is None else (view_of(pooling.carry, batch), pooling.bias, pooling.column)
    block = min(ratio * halves, 16)
    launch(
        _compress,
        (len(projected),),
        *(projected, projected.stride(0), view_of(compressor.entries, batch), *compressor.norm, turn),
        *(batch.rows, batch.positions, batch.before, out, *carry, halves),
        *(ratio, width, 2 * turn.shape[1], compressor.spread, block),
        num_warps=4 if block * width <= 4096 else 16,
    )
    return out
