"""The kernels of `ops.sparse_attention`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.kernels.arithmetic import dot, rotate_tail, rounded
from rorqual.ops.kernels.latents import load_channels
from rorqual.ops.kernels.launch import MULTIPROCESSORS, blocks, launch, power_of_two
from rorqual.ops.kernels.pages import View, locate, view_of
from rorqual.ops.sparse_attention import SparseAttention

_LOG2_E = tl.constexpr(1.4426950408889634)  # logits are kept in base 2
_MOST_SPLITS = 16


@triton.jit
def _absorb(
    sums: tl.tuple,
    query: tl.tuple,
    data: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    still: tl.constexpr,
    format: tl.constexpr,
) -> tl.tuple:
    """Adds a block of records to a running softmax. Unrotated (body) and rotated (tail) channels are kept apart."""
    peak, total, sum_body, sum_tail = sums
    query_body, query_tail, factor = query
    dtype: tl.constexpr = query_body.dtype
    key_body = load_channels(data, scales, 0, still, query_body.shape[1], format, dtype)
    key_tail = load_channels(data, scales, still, query_tail.shape[1], query_tail.shape[1], format, dtype)
    logits = dot(query_tail, key_tail.T, dot(query_body, key_body.T)) * factor
    logits = tl.where(live[None, :], logits, -float("inf"))
    higher = tl.maximum(peak, tl.max(logits, 1))
    decay, weights = tl.exp2(peak - higher), tl.exp2(logits - higher[:, None])
    sum_body = dot(weights.to(dtype), key_body, sum_body * decay[:, None])
    sum_tail = dot(weights.to(dtype), key_tail, sum_tail * decay[:, None])
    return higher, total * decay + tl.sum(weights, 1), sum_body, sum_tail


@triton.jit
def _attend(
    queries: tl.tensor,
    stride: int,
    fresh: tl.tensor,
    fresh_stride: int,
    picks: tl.tensor | None,
    turn: tl.tensor,
    sinks: tl.tensor,
    eps: float | None,
    window: View,
    entries: View | None,
    origins: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    after: tl.tensor | None,
    floors: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor | None,
    heads: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    window_size: tl.constexpr,
    ratio: tl.constexpr,
    pick_count: tl.constexpr,
    body_block: tl.constexpr,
    head_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """One token's heads against one split of its keys. With `statistics`, `out` takes unnormalised partial sums."""
    dtype: tl.constexpr = queries.dtype.element_ty
    still: tl.constexpr = width - rotary
    head_blocks: tl.constexpr = (heads + head_block - 1) // head_block
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = tl.program_id(0) % head_blocks * head_block + tl.arange(0, head_block)[:, None]
    body, tail = tl.arange(0, body_block)[None, :], still + tl.arange(0, rotary)[None, :]
    position, row, in_chunk = tl.load(positions + token), tl.load(rows + token), tl.load(before + token)
    turn += token * rotary
    newest = tl.load(origins + token).to(tl.int64)  # of the keys in `fresh`
    if after is not None:
        ahead = tl.where(position >= 0, tl.load(after + token), 0)
        newest, position, in_chunk = newest + ahead, position + ahead, in_chunk + ahead

    queries += token * stride + head * width
    query_body = tl.load(queries + body, (head < heads) & (body < still), 0.0)
    raw_tail = tl.load(queries + tail, head < heads, 0.0).to(tl.float32)
    factor = tl.full((head_block, 1), width**-0.5 * _LOG2_E, tl.float32)
    if eps is not None:
        raw_body = query_body.to(tl.float32)
        factor *= tl.rsqrt((tl.sum(raw_body * raw_body, 1) + tl.sum(raw_tail * raw_tail, 1)) / width + eps)[:, None]
    query = query_body, rotate_tail(raw_tail, turn, rotary).to(dtype), factor

    in_window, picked = tl.minimum(tl.maximum(position + 1 - tl.load(floors + token), 0), window_size), 0
    if entries is not None:
        picked = (position + 1) // ratio if picks is None else tl.minimum((position + 1) // ratio, pick_count)
    window_blocks = tl.cdiv(in_window, key_block)
    all_blocks = window_blocks + tl.cdiv(picked, key_block)
    share = tl.cdiv(all_blocks, tl.num_programs(1))
    first, last = tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, all_blocks)

    peak, total = tl.full((head_block,), -1e30, tl.float32), tl.zeros((head_block,), tl.float32)
    sums = peak, total, tl.zeros((head_block, body_block), tl.float32), tl.zeros((head_block, rotary), tl.float32)
    # Spare lanes read a live record again, never stale bytes.
    for block in range(first, tl.minimum(last, window_blocks)):
        lane = block * key_block + tl.arange(0, key_block)
        back = tl.maximum(in_window - 1 - lane, 0)
        data, scales = locate(window, row, position - back, back > in_chunk)
        own = fresh + (newest - back) * fresh_stride
        data, scales = tl.where(back > in_chunk, data, own), tl.where(back > in_chunk, scales, own + window.data_bytes)
        sums = _absorb(sums, query, data, scales, lane < in_window, still, window.format)
    if entries is not None:
        for block in range(tl.maximum(first - window_blocks, 0), last - window_blocks):
            lane = block * key_block + tl.arange(0, key_block)
            entry = tl.minimum(lane, picked - 1)
            if picks is not None:
                entry = tl.load(picks + token * pick_count + entry)
            data, scales = locate(entries, row, entry, entry >= 0)
            sums = _absorb(sums, query, data, scales, lane < picked, still, entries.format)
    peak, total, sum_body, sum_tail = sums

    place = (token * heads + head) * tl.num_programs(1) + tl.program_id(1)
    if statistics is None:
        sink = tl.load(sinks + head, head < heads, 0.0) * _LOG2_E
        inverse = 1 / (total[:, None] + tl.exp2(sink - peak[:, None]))
        sum_body *= inverse
        sum_tail = rotate_tail(rounded(sum_tail * inverse, dtype), turn, rotary, -1)
    else:
        tl.store(statistics + 2 * place, peak[:, None], head < heads)
        tl.store(statistics + 2 * place + 1, total[:, None], head < heads)
    tl.store(out + place * width + body, sum_body, (head < heads) & (body < still))
    tl.store(out + place * width + tail, sum_tail, head < heads)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    sums: tl.tensor,
    statistics: tl.tensor,
    splits: int,
    turn: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pair, split, channel = tl.program_id(0), tl.arange(0, block)[:, None], tl.arange(0, width)[None, :]
    place = pair * splits + split
    peaks = tl.load(statistics + 2 * place, split < splits, -1e30)
    decay = tl.exp2(peaks - tl.max(peaks))
    total = tl.sum(tl.load(statistics + 2 * place + 1, split < splits, 0.0) * decay)
    total += tl.exp2(tl.load(sinks + pair % heads) * _LOG2_E - tl.max(peaks))
    merged = tl.sum(tl.load(sums + place * width + channel, split < splits, 0.0) * decay, 0, keep_dims=True) / total
    merged = rotate_tail(rounded(merged, out.dtype.element_ty), turn + pair // heads * rotary, rotary, -1)
    tl.store(out + pair * width + channel, merged)


def attention_tiles(tokens: int, heads: int, item_bytes: int) -> tuple[int, int, int, int, int]:
    """Heads, keys, splits, warps and stages. Few tokens fill the GPU by splitting their heads and keys."""
    bucket = power_of_two(tokens)
    if item_bytes == 4:
        return 16, 16, power_of_two(64 // bucket or 1, highest=4), 8, 1
    head_block = power_of_two(heads, 16, 16 if bucket <= 8 else 64)
    splits = min(max(MULTIPROCESSORS // (bucket * blocks(heads, head_block)), 1), _MOST_SPLITS)
    return head_block, 64, splits, 8, 2 if 8 < bucket <= 256 else 1


def sparse_attention(
    queries: Tensor, fresh: Tensor, picks: Tensor | None, turn: Tensor, layer: SparseAttention, batch: Batch
) -> Tensor:
    (tokens, heads, width), rotary = queries.shape, 2 * turn.shape[1]
    head_block, key_block, splits, warps, stages = attention_tiles(tokens, heads, queries.itemsize)
    out = queries.new_empty(queries.shape)
    sums, statistics = out, None
    if splits > 1:
        sums, statistics = (out.new_empty(tokens, heads, splits, size, dtype=torch.float32) for size in (width, 2))
    launch(
        _attend,
        (tokens * blocks(heads, head_block), splits),
        *(queries, queries.stride(0), fresh, fresh.stride(0), picks, turn, layer.sinks, layer.eps),
        *(view_of(layer.window, batch), layer.entries and view_of(layer.entries, batch)),
        *(batch.origins, batch.rows, batch.positions, batch.before, None if layer.causal else batch.after),
        *(batch.floors, sums, statistics),
        *(heads, width, rotary, layer.window_size, layer.ratio, 0 if picks is None else picks.shape[1]),
        *(power_of_two(width - rotary, 16), head_block, key_block),
        num_warps=warps,
        num_stages=stages,
    )
    if splits > 1:
        shape = heads, width, rotary, _MOST_SPLITS
        launch(_merge_splits, (tokens * heads,), sums, statistics, splits, turn, layer.sinks, out, *shape)
    return out
