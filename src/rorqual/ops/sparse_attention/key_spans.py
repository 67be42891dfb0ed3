"""Which records a token attends to, in blocks: those of its window, then those of its entries."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.launch import cached_constexpr
from rorqual.ops.kv_records.kernels import RegionView, build_region_view, locate_records
from rorqual.ops.sparse_attention.reference import SparseAttentionParams

LOG2_E = tl.constexpr(1.4426950408889634)  # logits are kept in base 2


class Keys(NamedTuple):
    fresh: tl.tensor
    fresh_stride: int
    picks: tl.tensor  # read only if `pick_count`
    window: RegionView
    entries: RegionView  # and only if `ratio`
    origins: tl.tensor
    rows: tl.tensor
    positions: tl.tensor
    before: tl.tensor
    after: tl.tensor
    floors: tl.tensor
    causal: tl.constexpr
    window_size: tl.constexpr
    ratio: tl.constexpr
    pick_count: tl.constexpr


class Span(NamedTuple):
    """One split of one token's keys."""

    token: tl.tensor
    row: tl.tensor
    position: tl.tensor  # of its newest key
    newest: tl.tensor  # that key's index in `fresh`
    in_chunk: tl.tensor  # older keys that are in `fresh` too
    in_window: tl.tensor
    picked: tl.tensor
    window_blocks: tl.tensor
    first: tl.tensor  # of this split's blocks
    last: tl.tensor  # and their end


def keys_of(fresh: Tensor, picks: Tensor | None, layer: SparseAttentionParams, batch: Batch) -> Keys:
    views = (
        build_region_view(layer.window_region, batch),
        build_region_view(layer.entry_region or layer.window_region, batch),
    )
    by_token = (
        batch.unsharded_indices,
        batch.seq_indices,
        batch.positions,
        batch.tokens_before,
        batch.tokens_after,
        batch.window_start,
    )
    constants = layer.is_causal, layer.sliding_window, layer.compress_ratio, 0 if picks is None else picks.shape[1]
    picks = batch.seq_indices if picks is None else picks
    return Keys(fresh, fresh.stride(0), picks, *views, *by_token, *map(cached_constexpr, constants))


@triton.jit
def span_of(keys: Keys, token: tl.tensor, split: tl.tensor, splits: tl.tensor, block: tl.constexpr) -> Span:
    position, row = tl.load(keys.positions + token), tl.load(keys.rows + token)
    newest, in_chunk, floor = tl.load(keys.origins + token), tl.load(keys.before + token), tl.load(keys.floors + token)
    if not keys.causal:
        ahead = tl.where(position >= 0, tl.load(keys.after + token), 0)
        newest, position, in_chunk = newest + ahead, position + ahead, in_chunk + ahead
    in_window = tl.minimum(tl.maximum(position + 1 - floor, 0), keys.window_size)
    picked = (position + 1) // keys.ratio if keys.ratio else position * 0
    if keys.pick_count:
        picked = tl.minimum(picked, keys.pick_count)
    window_blocks = (in_window + block - 1) // block
    blocks = window_blocks + (picked + block - 1) // block
    first, last = split * blocks // splits, (split + 1) * blocks // splits
    return Span(token, row, position, newest, in_chunk, in_window, picked, window_blocks, first, last)


@triton.jit
def live_keys(span: Span, index: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """From the start of block `index`. Lanes beyond them read a live record again, never stale bytes."""
    in_window = index < span.window_blocks
    return tl.where(in_window, span.in_window, span.picked + span.window_blocks * block) - index * block


@triton.jit
def locate_window(keys: Keys, span: Span, lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `locate`, counting from the window's oldest key."""
    back = tl.maximum(span.in_window - 1 - lane, 0)
    cached = back > span.in_chunk
    data, scales = locate_records(keys.window, span.row, span.position - back, cached)
    own = keys.fresh + (span.newest - back).to(tl.int64) * keys.fresh_stride
    return tl.where(cached, data, own), tl.where(cached, scales, own + keys.window.data_bytes)


@triton.jit
def picked_entries(keys: Keys, span: Span, lane: tl.tensor) -> tl.tensor:
    """Negative if the token has none."""
    entry = tl.minimum(lane, span.picked - 1)
    if keys.pick_count:
        entry = tl.load(keys.picks + span.token.to(tl.int64) * keys.pick_count + entry, entry >= 0, -1)
    return entry
