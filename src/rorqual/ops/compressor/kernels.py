"""The kernel of `ops.compressor`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import hadamard_signs, rounded
from rorqual.ops.common.launch import await_inputs, launch
from rorqual.ops.compressor.reference import Compressor
from rorqual.ops.kv_records.kernels import View, as_pointer, locate, rotated, store_record, view_of
from rorqual.ops.norm.kernels import normalized
from rorqual.sizes import blocks


@triton.jit(do_not_specialize=["tokens", "group"])
def _pool(
    projected: tl.tensor,
    stride: int,
    carry: View,
    bias: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    out: tl.tensor,
    tokens: int,
    group: int,
    column: tl.constexpr,
    ratio: tl.constexpr,
    halves: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Some channels of a `group` of tokens, few of which end a run."""
    item, channel = tl.arange(0, halves * ratio), tl.program_id(1) * block + tl.arange(0, block)[None, :]
    back = halves * ratio - 1 - item
    await_inputs()
    for token in range(tl.program_id(0) * group, tl.minimum((tl.program_id(0) + 1) * group, tokens)):
        position = tl.load(positions + token)
        if (position >= 0) & (position % ratio == ratio - 1):
            exists, carried = back <= position, back > tl.load(before + token)
            earlier = as_pointer(locate(carry, tl.load(rows + token), position - back, exists & carried)[0], tl.float32)
            source = tl.where(carried, earlier, projected + (token - back).to(tl.int64) * stride)
            source = (source + column + item // ratio * width)[:, None] + channel
            values = tl.load(source, exists[:, None], 0.0)
            gates = tl.load(source + halves * width, exists[:, None], -float("inf"))
            gates += tl.load(bias + ((item % ratio * halves + item // ratio) * width)[:, None] + channel)
            shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
            pooled = tl.sum(shares * values, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
            tl.store(out + tl.cast(token, tl.int64) * width + channel, pooled)


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """Of one vector, as two small transforms across each other. Not normalised."""
    rows: tl.constexpr = x.shape[0] // 8
    across = tl.sum(tl.reshape(x, (rows, 1, 8)) * hadamard_signs(8)[None, :, :], 2)
    return tl.reshape(tl.sum(hadamard_signs(rows)[:, :, None] * across[None, :, :], 1), x.shape)


@triton.jit
def _compress(
    pooled: tl.tensor,
    stride: int,
    entries: View,
    weight: tl.tensor,
    eps: float,
    turn: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    ratio: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    spread: tl.constexpr,
) -> None:
    await_inputs()
    dtype: tl.constexpr = out.dtype.element_ty
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    position, row = tl.load(positions + token), tl.load(rows + token)
    if position < 0 or position % ratio != ratio - 1:
        tl.store(out + token * width + channel, tl.zeros((width,), tl.float32))
        return
    data, scales = locate(entries, row, position // ratio, True)
    entry = rounded(normalized(rounded(tl.load(pooled + token * stride + channel), dtype), weight, eps, width), dtype)
    tl.store(out + token * width + channel, entry)
    entry = rotated(entry, turn + token * rotary, rotary, dtype)
    if spread:
        entry = rounded(_hadamard(entry) * width**-0.5, dtype)
    store_record(entry, data, scales, rotary, entries.format, dtype)


def compress(projected: Tensor, compressor: Compressor, turn: Tensor, batch: Batch) -> Tensor:
    ratio, pooling, width, tokens = compressor.ratio, compressor.pooling, len(compressor.norm.weight), len(projected)
    out, pooled = projected.new_empty(tokens, width, dtype=compressor.dtype), projected
    if pooling is not None:
        halves, pooled = pooling.bias.shape[1], projected.new_empty(tokens, width)
        block, group = min(width, 4096 // (halves * ratio)), min(blocks(tokens, 256), ratio, 16)
        inputs = projected, projected.stride(0), view_of(pooling.carry, batch), pooling.bias
        places = batch.rows, batch.positions, batch.before, pooled, tokens, group
        launch(
            _pool,
            (blocks(tokens, group), width // block),
            *inputs,
            *places,
            pooling.column,
            ratio,
            halves,
            width,
            block,
        )
    source = pooled, pooled.stride(0), view_of(compressor.entries, batch), *compressor.norm, turn
    shape = ratio, width, 2 * turn.shape[1], compressor.spread
    launch(_compress, (tokens,), *source, batch.rows, batch.positions, out, *shape, num_warps=1)
    return out
