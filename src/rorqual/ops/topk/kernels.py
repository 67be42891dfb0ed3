"""The kernels of `ops.selection`.

The best k scores lie in the k blocks whose own best are highest, ties included. So a row gets a pyramid of maxima,
eight to one, and is searched from the top down. No level has more than 8 k candidates, which registers hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import SPLIT_SMS, launch, next_power_of_2, pdl_wait
from rorqual.sizes import cdiv, round_up

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_FEW_ROWS = 256
_GUESSES = tl.constexpr(24)  # after which a search only halves its range, so that it ends whatever the scores
# Triton 3.9 warns when a reshape is allowed to reorder, which only ever saves a change of layout.
_MAY_REORDER = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9))


@triton.jit(do_not_specialize_on_alignment=["counts"])
def _score_blocks_kernel(
    scores: tl.tensor,
    stride: int,
    counts: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    out_counts: tl.tensor,
    size: tl.constexpr,
    step: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(tl.load(counts + token), size)
    tl.store(out_counts + token, count)
    for start in range(tl.program_id(1) * step, count, tl.num_programs(1) * step):
        block = start + tl.arange(0, step)[:, None]
        values = tl.load(scores + token * stride + block * size + tl.arange(0, size)[None, :], block < count - 1)
        best = tl.where(block < count - 1, tl.max(values, 1, keep_dims=True), float("inf"))
        tl.store(out + token * out_stride + block, best, block < count)


def score_blocks(scores: Tensor, counts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    out = scores.new_empty(len(scores), round_up(cdiv(scores.shape[1], size), 16))
    out_counts, step = counts.new_empty(len(counts)), 4096 // size
    grid = len(scores), min(cdiv(out.shape[1], step), 8)
    launch(_score_blocks_kernel, grid, scores, scores.stride(0), counts, out, out.stride(0), out_counts, size, step)
    return out, out_counts


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """An integer in the same order."""
    bits = score.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _score(rank: tl.tensor) -> tl.tensor:
    return _rank(rank).to(tl.float32, bitcast=True)


@triton.jit
def _load_blocks(
    scores: tl.tensor, block: tl.tensor, live: tl.tensor, count: tl.tensor, fan: tl.constexpr
) -> tl.tensor:
    """[blocks, fan]. Scores become finite, NaN the lowest, and what is not there is lower still."""
    lane, present = tl.arange(0, fan)[None, :], tl.where(live, count - block * fan, 0)[:, None]
    values = tl.load(scores + block[:, None] * fan + lane, present > 0)
    return tl.where(lane < present, tl.minimum(tl.where(values > _LOWEST, values, _LOWEST), -_LOWEST), -float("inf"))


@triton.jit
def _reaching(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """How many do. Adding the signs of differences takes fewer instructions than comparing."""
    return tl.sum((values + (0.0 - bound)).to(tl.int32, bitcast=True) >> 31) + values.numel


@triton.jit
def _bound(values: tl.tensor, floor: tl.tensor, k: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A score that k reach and, if more do, how many exceed it. At least k reach `floor`.

    Each probe interpolates between the two ends. One that stays put loses half its pull (the Illinois rule).
    """
    if floor == _LOWEST:
        floor = tl.min(tl.where(values >= floor, values, float("inf")))
    low, high, reach, exceed, probes = _rank(floor), _rank(tl.max(values)), _reaching(values, floor), 0, 0
    surplus, lack, rose = (reach - k).to(tl.float32), tl.full((), k, tl.float32), -1
    while (reach > k) & (low < high):  # `reach` are at least `low`, and `exceed` are above `high`
        guess = _rank(_score(low) + surplus / (surplus + lack) * (_score(high) - _score(low)))
        probe = tl.where(probes < _GUESSES, guess, (low >> 1) + (high >> 1) + 1)
        probe = tl.minimum(tl.maximum(probe, low + 1), high)
        count = _reaching(values, _score(probe))
        rises = count >= k
        low, reach = tl.where(rises, probe, low), tl.where(rises, count, reach)
        high, exceed = tl.where(rises, high, probe - 1), tl.where(rises, exceed, count)
        kept, miss = tl.where(rises.to(tl.int32) == rose, 0.5, 1.0), (count - k).to(tl.float32)
        surplus, lack = tl.where(rises, miss, surplus * kept), tl.where(rises, lack * kept, -miss)
        rose, probes = rises.to(tl.int32), probes + 1
    return _score(low), tl.where(reach > k, exceed, -1)


@triton.jit
def _narrow(
    scores: tl.tensor,
    block: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    picks: tl.tensor,
    k: tl.constexpr,
    fan: tl.constexpr,
) -> tl.tensor:
    """Picks the best k in k ascending blocks, and returns a score that they all reach."""
    values = _load_blocks(scores, block, tl.arange(0, block.shape[0]) < k, count, fan)
    bound, exceed = _bound(tl.reshape(values, (values.numel,), can_reorder=_MAY_REORDER), low, k)
    lane = tl.arange(0, fan)[None, :]
    kept = tl.sum((values >= bound).to(tl.int32) << lane, 1)  # a bit for each of a block's entries
    if exceed >= 0:  # the earliest of the ties
        tied = tl.sum((values == bound).to(tl.int32) << lane, 1)
        ties = _bits(tied)
        room = k - exceed - (tl.cumsum(ties, 0) - ties)
        for bit in tl.static_range(fan):
            kept ^= tl.where(room > 0, 0, tied & 1 << bit)
            room -= tied >> bit & 1
    place = tl.cumsum(_bits(kept), 0) - _bits(kept)
    for bit in tl.static_range(fan):
        tl.store(picks + place, block * fan + bit, kept & 1 << bit != 0)
        place += kept >> bit & 1
    return bound


@triton.jit
def _bits(byte: tl.tensor) -> tl.tensor:
    """How many are set."""
    return ((byte * 0x08040201 >> 3 & 0x11111111) * 0x11111111) >> 28 & 15


@triton.jit
def _level(scores: tl.tensor, maxima: tl.tensor, visible: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its values and their number. The levels above the scores lie end to end, each on 64 bytes."""
    count, start = visible, 0
    for below in range(level):
        start += tl.where(below > 0, tl.cdiv(count, 16) * 16, 0)
        count = tl.cdiv(count, 8)
    return tl.multiple_of(tl.where(level > 0, maxima + start, scores), 16), count


@triton.jit
def _store_maxima(scores: tl.tensor, count: tl.tensor, maxima: tl.tensor, step: tl.constexpr) -> None:
    """The grid's second axis shares them out. Taking the last block apart, which may be part full, spares masks."""
    lane, last = tl.arange(0, 8), (count - 1) // 8
    tl.store(maxima + last, tl.max(tl.load(scores + last * 8 + lane, last * 8 + lane < count, -float("inf"))))
    for start in range(tl.program_id(1) * step, last, tl.num_programs(1) * step):
        block = start + tl.arange(0, step)[:, None]
        values = tl.load(scores + tl.minimum(block, last) * 8 + lane[None, :])
        tl.store(maxima + block, tl.max(values, 1, keep_dims=True), block < last)


@triton.jit(do_not_specialize_on_alignment=["counts"])
def _block_maxima_kernel(
    scores: tl.tensor,
    stride: int,
    counts: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: int,
    k: tl.constexpr,
    step: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + token)
    if count > 8 * k:
        _store_maxima(scores + token * stride, count, maxima + token * maxima_stride, step)


@triton.jit(do_not_specialize_on_alignment=["counts", "picks"])
def _topk_kernel(
    scores: tl.tensor,
    stride: int,
    counts: tl.tensor,
    picks: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: int,
    k: tl.constexpr,
    size: tl.constexpr,
    step: tl.constexpr,
    given: tl.constexpr,
) -> None:
    """The pyramid has `given` levels already."""
    pdl_wait()
    token, block = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    scores, picks, maxima = scores + token * stride, picks + token * k, maxima + token * maxima_stride
    visible = tl.load(counts + token)
    if visible <= k:
        tl.store(picks + block, tl.where(block < visible, block, -1), block < k)
        return
    source, count, top = scores, visible, 0
    while count > 8 * k:
        top += 1
        target, blocks = _level(scores, maxima, visible, top)
        if top > given:
            _store_maxima(source, count, target, step)
        tl.debug_barrier()
        source, count = target, blocks
    low, level = tl.full((), _LOWEST, tl.float32), top
    if count <= 4 * k:
        low, level = _narrow(source, block, count, low, picks, k, 4), top - 1
    while level >= 0:
        source, count = _level(scores, maxima, visible, level)
        tl.debug_barrier()
        chosen = tl.where(level == top, block, tl.load(picks + block, (block < k) & (level < top)))
        low, level = _narrow(source, chosen, count, low, picks, k, 8), level - 1


def topk(scores: Tensor, counts: Tensor, picks: Tensor) -> None:
    """A few rows would leave the GPU idle. So they get more warps, and many programs for their first level."""
    (tokens, k), size = picks.shape, next_power_of_2(picks.shape[1])
    maxima, few = scores.new_empty(tokens, round_up(scores.shape[1] // 7 + 128, 16)), tokens <= _FEW_ROWS
    rows, room = (scores, scores.stride(0), counts), (maxima, maxima.stride(0))
    if few:
        grid = tokens, min(cdiv(scores.shape[1], 8 * 512), cdiv(4 * SPLIT_SMS, tokens))
        launch(_block_maxima_kernel, grid, *rows, *room, k, 512)
    warps = next_power_of_2(size // (64 if few else 128) or 1, maximum=16)
    launch(_topk_kernel, (tokens,), *rows, picks, *room, k, size, 256 * warps, int(few), num_warps=warps)
