"""The kernel of `ops.compressor`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import hadamard_signs, round_to_dtype
from rorqual.ops.common.launch import launch, pdl_wait
from rorqual.ops.compressor.reference import CompressorParams
from rorqual.ops.kv_records.kernels import (
    RegionView,
    apply_rope_to_vector,
    as_pointer,
    build_region_view,
    locate_records,
    store_record,
)
from rorqual.ops.norm.kernels import apply_rms_norm
from rorqual.sizes import cdiv


@triton.jit(do_not_specialize=["tokens", "group"])
def _gated_pool_kernel(
    projected: tl.tensor,
    stride: int,
    carry: RegionView,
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
    pdl_wait()
    for token in range(tl.program_id(0) * group, tl.minimum((tl.program_id(0) + 1) * group, tokens)):
        position = tl.load(positions + token)
        if (position >= 0) & (position % ratio == ratio - 1):
            exists, carried = back <= position, back > tl.load(before + token)
            earlier = as_pointer(
                locate_records(carry, tl.load(rows + token), position - back, exists & carried)[0], tl.float32
            )
            source = tl.where(carried, earlier, projected + (token - back).to(tl.int64) * stride)
            source = (source + column + item // ratio * width)[:, None] + channel
            values = tl.load(source, exists[:, None], 0.0)
            gates = tl.load(source + halves * width, exists[:, None], -float("inf"))
            gates += tl.load(bias + ((item % ratio * halves + item // ratio) * width)[:, None] + channel)
            shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
            pooled = tl.sum(shares * values, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
            tl.store(out + tl.cast(token, tl.int64) * width + channel, pooled)


@triton.jit
def _hadamard_transform(x: tl.tensor) -> tl.tensor:
    """Of one vector, as two small transforms across each other. Not normalised."""
    rows: tl.constexpr = x.shape[0] // 8
    across = tl.sum(tl.reshape(x, (rows, 1, 8)) * hadamard_signs(8)[None, :, :], 2)
    return tl.reshape(tl.sum(hadamard_signs(rows)[:, :, None] * across[None, :, :], 1), x.shape)


@triton.jit
def _compress_kernel(
    pooled: tl.tensor,
    stride: int,
    entries: RegionView,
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
    pdl_wait()
    dtype: tl.constexpr = out.dtype.element_ty
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    position, row = tl.load(positions + token), tl.load(rows + token)
    if position < 0 or position % ratio != ratio - 1:
        tl.store(out + token * width + channel, tl.zeros((width,), tl.float32))
        return
    data, scales = locate_records(entries, row, position // ratio, True)
    entry = round_to_dtype(
        apply_rms_norm(round_to_dtype(tl.load(pooled + token * stride + channel), dtype), weight, eps, width), dtype
    )
    tl.store(out + token * width + channel, entry)
    entry = apply_rope_to_vector(entry, turn + token * rotary, rotary, dtype)
    if spread:
        entry = round_to_dtype(_hadamard_transform(entry) * width**-0.5, dtype)
    store_record(entry, data, scales, rotary, entries.format, dtype)


def compress(projected: Tensor, compressor: CompressorParams, turn: Tensor, batch: Batch) -> Tensor:
    ratio, pooling, width, tokens = (
        compressor.compress_ratio,
        compressor.pooling,
        len(compressor.norm.weight),
        len(projected),
    )
    out, pooled = projected.new_empty(tokens, width, dtype=compressor.dtype), projected
    if pooling is not None:
        halves, pooled = pooling.position_bias.shape[1], projected.new_empty(tokens, width)
        block, group = min(width, 4096 // (halves * ratio)), min(cdiv(tokens, 256), ratio, 16)
        inputs = (
            projected,
            projected.stride(0),
            build_region_view(pooling.compressor_state, batch),
            pooling.position_bias,
        )
        places = batch.seq_indices, batch.positions, batch.tokens_before, pooled, tokens, group
        launch(
            _gated_pool_kernel,
            (cdiv(tokens, group), width // block),
            *inputs,
            *places,
            pooling.first_column,
            ratio,
            halves,
            width,
            block,
        )
    source = pooled, pooled.stride(0), build_region_view(compressor.entry_region, batch), *compressor.norm, turn
    shape = ratio, width, 2 * turn.shape[1], compressor.use_hadamard
    launch(_compress_kernel, (tokens,), *source, batch.seq_indices, batch.positions, out, *shape, num_warps=1)
    return out
