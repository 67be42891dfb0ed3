"""The kernel of `ops.compressor`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.compressor import Compressor
from rorqual.ops.kernels.arithmetic import encode_fp4, hadamard_signs, rounded
from rorqual.ops.kernels.latents import finish_latent, store_latent
from rorqual.ops.kernels.launch import TRITON_TYPES, launch
from rorqual.ops.kernels.pages import View, as_pointer, locate, view_of
from rorqual.ops.region import Region


@triton.jit
def _store_key(x: tl.tensor, data: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> None:
    width: tl.constexpr = x.shape[0]
    spread = rounded(tl.sum(hadamard_signs(width) * x[None, :], 1) * width**-0.5, dtype)
    codes, exponents = encode_fp4(tl.reshape(spread, (width // 32, 32)))
    even, odd = tl.split(tl.reshape(codes, (width // 2, 2)))
    tl.store(data + tl.arange(0, width // 2), (even | (odd << 4)).to(tl.uint8))
    tl.store(scales + tl.arange(0, width // 32)[:, None], exponents.to(tl.uint8))


@triton.jit
def _compress(
    projected: tl.tensor,
    stride: int,
    carry: View,
    entries: View,
    bias: tl.tensor,
    weight: tl.tensor,
    eps: float,
    turn: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    column: tl.constexpr,
    ratio: tl.constexpr,
    halves: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    makes_keys: tl.constexpr,
    dtype: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position < 0 or position % ratio != ratio - 1:
        return
    row, fresh = tl.load(rows + token), tl.load(before + token)
    channel = tl.arange(0, width)[None, :]

    # Each lane keeps its own running softmax, so the loop needs no reduction.
    peak = tl.full((block, width), -1e30, tl.float32)
    total, weighted = tl.zeros((block, width), tl.float32), tl.zeros((block, width), tl.float32)
    for first in range(0, halves * ratio, block):
        item = first + tl.arange(0, block)
        back = halves * ratio - 1 - item
        exists = back <= position
        carried = as_pointer(locate(carry, row, position - back, exists & (back > fresh))[0], tl.float32)
        source = tl.where(back > fresh, carried, projected + (token - back) * stride)
        source = (source + column + item // ratio * width)[:, None] + channel
        values = tl.load(source, exists[:, None], 0.0)
        gates = tl.load(source + halves * width, exists[:, None], -float("inf"))
        gates += tl.load(bias + ((item % ratio * halves + item // ratio) * width)[:, None] + channel)
        higher = tl.maximum(peak, gates)
        decay, share = tl.exp(peak - higher), tl.exp(gates - higher)
        peak, total, weighted = higher, total * decay + share, weighted * decay + share * values
    decay = tl.exp(peak - tl.max(peak, 0)[None, :])
    pooled = rounded(tl.sum(weighted * decay, 0) / tl.sum(total * decay, 0), dtype)

    entry = finish_latent(pooled, weight, eps, turn + token * rotary, rotary, dtype)
    data, scales = locate(entries, row, position // ratio, True)
    if makes_keys and entries.scale_bytes:
        _store_key(entry, data, scales, dtype)
    else:
        store_latent(entry, data, scales, rotary, entries.scale_bytes > 0, dtype)


def compress(projected: Tensor, carry: Region, compressor: Compressor, turn: Tensor, batch: Batch) -> None:
    ratio, halves, width = compressor.bias.shape
    block = min(ratio * halves, 16)
    launch(
        _compress,
        (len(projected),),
        *(projected, projected.stride(0), view_of(carry, batch), view_of(compressor.entries, batch)),
        *(compressor.bias, *compressor.norm, turn, batch.rows, batch.positions, batch.before),
        *(compressor.column, ratio, halves, width, 2 * turn.shape[1], compressor.makes_keys),
        *(TRITON_TYPES[compressor.dtype], block),
        num_warps=4 if block * width <= 4096 else 16,
    )
