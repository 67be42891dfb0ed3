"""The kernels of `ops.sparse_attention`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import apply_rope, dot, load_and_apply_rope, load_cos_sin, round_to_dtype
from rorqual.ops.common.launch import SPLIT_SMS, import_sm90_kernels, launch, next_power_of_2, on_hopper, pdl_wait
from rorqual.ops.kv_records.kernels import load_channels, locate_records
from rorqual.ops.sparse_attention.key_spans import (
    LOG2_E,
    Keys,
    keys_of,
    live_keys,
    locate_window,
    picked_entries,
    span_of,
)
from rorqual.ops.sparse_attention.reference import SparseAttentionParams
from rorqual.sizes import cdiv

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
def _sparse_attention_kernel(
    queries: tl.tensor,
    stride: int,
    keys: Keys,
    turn: tl.tensor,
    sinks: tl.tensor,
    eps: float | None,
    out: tl.tensor,
    statistics: tl.tensor | None,
    heads: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    body_block: tl.constexpr,
    head_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """One token's heads against one split of its keys. With `statistics`, `out` takes unnormalised partial sums."""
    pdl_wait()
    dtype: tl.constexpr = queries.dtype.element_ty
    still: tl.constexpr = width - rotary
    head_blocks: tl.constexpr = (heads + head_block - 1) // head_block
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = tl.program_id(0) % head_blocks * head_block + tl.arange(0, head_block)[:, None]
    body, tail = tl.arange(0, body_block)[None, :], still + tl.arange(0, rotary)[None, :]
    span, lane = span_of(keys, token, tl.program_id(1), tl.num_programs(1), key_block), tl.arange(0, key_block)
    turn += token * rotary

    queries += token * stride + head * width
    query_body = tl.load(queries + body, (head < heads) & (body < still), 0.0)
    raw_tail = tl.load(queries + tail, head < heads, 0.0).to(tl.float32)
    factor = tl.full((head_block, 1), width**-0.5 * LOG2_E, tl.float32)
    if eps is not None:
        raw_body = query_body.to(tl.float32)
        factor *= tl.rsqrt((tl.sum(raw_body * raw_body, 1) + tl.sum(raw_tail * raw_tail, 1)) / width + eps)[:, None]
    query = query_body, load_and_apply_rope(raw_tail, turn, rotary).to(dtype), factor

    peak, total = tl.full((head_block,), -1e30, tl.float32), tl.zeros((head_block,), tl.float32)
    sums = peak, total, tl.zeros((head_block, body_block), tl.float32), tl.zeros((head_block, rotary), tl.float32)
    for block in range(span.first, tl.minimum(span.last, span.window_blocks)):
        data, scales = locate_window(keys, span, block * key_block + lane)
        sums = _absorb(sums, query, data, scales, lane < live_keys(span, block, key_block), still, keys.window.format)
    if keys.ratio:
        for block in range(tl.maximum(span.first, span.window_blocks), span.last):
            entry = picked_entries(keys, span, (block - span.window_blocks) * key_block + lane)
            data, scales = locate_records(keys.entries, span.row, entry, entry >= 0)
            live = lane < live_keys(span, block, key_block)
            sums = _absorb(sums, query, data, scales, live, still, keys.entries.format)
    peak, total, sum_body, sum_tail = sums

    place = (token * heads + head) * tl.num_programs(1) + tl.program_id(1)
    if statistics is None:
        sink = tl.load(sinks + head, head < heads, 0.0) * LOG2_E
        inverse = 1 / (total[:, None] + tl.exp2(sink - peak[:, None]))
        sum_body *= inverse
        sum_tail = load_and_apply_rope(round_to_dtype(sum_tail * inverse, dtype), turn, rotary, -1)
    else:
        tl.store(statistics + 2 * place, peak[:, None], head < heads)
        tl.store(statistics + 2 * place + 1, total[:, None], head < heads)
    tl.store(out + place * width + body, sum_body, (head < heads) & (body < still))
    tl.store(out + place * width + tail, sum_tail, head < heads)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits_kernel(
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
    pdl_wait()
    pair, split, channel = tl.program_id(0), tl.arange(0, block)[:, None], tl.arange(0, width)[None, :]
    place = pair * splits + split
    # All loads go first: the next kernel's weights are on their way, so each wait for memory is a long one.
    peaks, totals = (
        tl.load(statistics + 2 * place, split < splits, -1e30),
        tl.load(statistics + 2 * place + 1, split < splits, 0.0),
    )
    parts, sink = tl.load(sums + place * width + channel, split < splits, 0.0), tl.load(sinks + pair % heads)
    turn = load_cos_sin(turn + pair // heads * rotary, width, rotary)
    decay = tl.exp2(peaks - tl.max(peaks))
    total = tl.sum(totals * decay) + tl.exp2(sink * LOG2_E - tl.max(peaks))
    merged = tl.sum(parts * decay, 0, keep_dims=True) / total
    merged = apply_rope(round_to_dtype(merged, out.dtype.element_ty), turn, -1)
    tl.store(out + pair * width + channel, merged)


def choose_attention_tiles(tokens: int, heads: int, item_bytes: int, specialised: bool) -> tuple[int, int, int]:
    """Heads, keys and splits. Few tokens fill the GPU by splitting their keys."""
    bucket = next_power_of_2(tokens)
    if item_bytes == 4:
        return 16, 16, next_power_of_2(64 // bucket or 1, maximum=4)
    head_block, key_block = (64, 64) if specialised else (16, 32)  # the portable ones fit in 99 KiB
    return head_block, key_block, min(max(SPLIT_SMS // (bucket * cdiv(heads, head_block)), 1), _MOST_SPLITS)


def sparse_attention(
    queries: Tensor, fresh: Tensor, picks: Tensor | None, turn: Tensor, layer: SparseAttentionParams, batch: Batch
) -> Tensor:
    (tokens, heads, width), rotary = queries.shape, 2 * turn.shape[1]
    released = (width, rotary, queries.dtype) == (512, 64, torch.bfloat16) and layer.window_region.scale_bytes > 0
    specialised = on_hopper() and released
    head_block, key_block, splits = choose_attention_tiles(tokens, heads, queries.itemsize, specialised)
    out, keys = queries.new_empty(queries.shape), keys_of(fresh, picks, layer, batch)
    sums, statistics = out, None
    if splits > 1:
        sums, statistics = (out.new_empty(tokens, heads, splits, size, dtype=torch.float32) for size in (width, 2))
    if specialised:
        import_sm90_kernels("sparse_attention").attend(queries, keys, turn, layer, batch, sums, statistics)
    else:
        arguments = queries, queries.stride(0), keys, turn, layer.sinks, layer.q_norm_eps, sums, statistics
        shape = heads, width, rotary, next_power_of_2(width - rotary, 16), head_block, key_block
        launch(
            _sparse_attention_kernel,
            (tokens * cdiv(heads, head_block), splits),
            *arguments,
            *shape,
            num_warps=8,
            num_stages=1,
        )
    if splits > 1:
        sizes = heads, width, rotary, _MOST_SPLITS
        launch(_merge_splits_kernel, (tokens * heads,), sums, statistics, splits, turn, layer.sinks, out, *sizes)
    return out
