"""The kernels of `ops.indexer`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.indexer import Indexer, Pool
from rorqual.ops.kernels.arithmetic import dot, encode_fp4, fp4_in_fp8, hadamard_signs, rotate_tail, rounded, scale_of
from rorqual.ops.kernels.launch import MULTIPROCESSORS, blocks, launch, power_of_two
from rorqual.ops.kernels.pages import View, as_pointer, locate, view_of
from rorqual.ops.region import Format, round_up
from rorqual.ops.spans import TILE_TOKENS, KeyRun

_LOWEST, _TILE_TOKENS = tl.constexpr(-(2**31)), tl.constexpr(TILE_TOKENS)


@triton.jit(do_not_specialize=["tokens"])
def _prepare_queries(
    queries: tl.tensor,
    stride: int,
    weights: tl.tensor,
    weights_stride: int,
    turn: tl.tensor,
    out: tl.tensor,
    out_weights: tl.tensor,
    tokens: int,
    heads: tl.constexpr,
    block: tl.constexpr,
    width: tl.constexpr,
    rotary: tl.constexpr,
    packed: tl.constexpr,
    spread: tl.constexpr,
) -> None:
    dtype: tl.constexpr = queries.dtype.element_ty
    head, channel = tl.program_id(1) * block + tl.arange(0, block)[:, None], tl.arange(0, width)[None, :]
    if spread:
        signs = hadamard_signs(width).to(dtype)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        weight = rounded(tl.load(weights + token * weights_stride + head, head < heads, 0.0).to(tl.float32), dtype)
        weight = rounded(weight * (heads * width) ** -0.5, dtype)
        query = tl.load(queries + token * stride + head * width + channel, head < heads, 0.0).to(tl.float32)
        query = rotate_tail(query, turn + token * rotary, rotary).to(dtype)
        if spread:
            query = (dot(query, signs) * width**-0.5).to(dtype)
        if packed:
            codes, exponents = encode_fp4(tl.reshape(query.to(tl.float32), (block, width // 32, 32)))
            largest = tl.max(exponents, 1)
            query = tl.reshape(fp4_in_fp8(codes, exponents, largest[:, None, :]), (block, width))
            weight *= scale_of(largest) * 2.0**-6
        tl.store(out + (token * heads + head) * width + channel, query, head < heads)
        tl.store(out_weights + token * heads + head, weight, head < heads)


def prepare_queries(queries: Tensor, weights: Tensor, turn: Tensor, indexer: Indexer) -> tuple[Tensor, Tensor]:
    (tokens, heads, width), packed = queries.shape, indexer.keys.format != Format.PLAIN
    out = queries.new_empty(queries.shape, dtype=torch.float8_e4m3fn if packed else queries.dtype)
    out_weights = weights.new_empty(weights.shape, dtype=torch.float32)
    block = power_of_two(heads, 16, 64 if queries.itemsize == 2 else 16)
    grid = min(tokens, 4 * MULTIPROCESSORS), blocks(heads, block)  # a program builds the signs once for many tokens
    inputs = queries, queries.stride(0), weights, weights.stride(0), turn
    shape = heads, block, width, 2 * turn.shape[1], packed, indexer.spread
    launch(_prepare_queries, grid, *inputs, out, out_weights, tokens, *shape)
    return out, out_weights


@triton.jit
def _load_keys(
    keys: View, row: tl.tensor, entry: tl.tensor, width: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[n, width] and their scales [n, 1]."""
    data, scales = locate(keys, row, entry, entry >= 0)
    if keys.scale_bytes:
        group = tl.arange(0, width // 32)[None, :, None]
        pairs = tl.load(data[:, None, None] + group * 16 + tl.arange(0, 16)[None, None, :]).to(tl.int32)
        exponents = tl.load(scales[:, None, None] + group).to(tl.int32)
        largest = tl.max(exponents, 1)
        values = fp4_in_fp8(tl.interleave(pairs & 15, pairs >> 4), exponents, largest[:, None, :])
        return tl.reshape(values, (entry.shape[0], width)), scale_of(largest) * 2.0**-6
    else:
        values = tl.load(as_pointer(data, dtype)[:, None] + tl.arange(0, width)[None, :])
        return values, tl.full((entry.shape[0], 1), 1.0, tl.float32)


@triton.jit
def _scored(key: tl.tensor, query: tl.tensor, weight: tl.tensor, head_block: tl.constexpr) -> tl.tensor:
    """[keys, queries]. Both paths sum with this, in tiles of one shape, so they give the same bits."""
    by_head = tl.maximum(dot(key, query.T), 0.0) * weight[None, :]
    return tl.sum(tl.reshape(by_head, (key.shape[0], query.shape[0] // head_block, head_block)), 2)


@triton.jit(do_not_specialize=["first_token", "tokens"])
def _score_entries(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: View,
    rows: tl.tensor,
    counts: tl.tensor,
    tile_of: tl.tensor,
    tile_starts: tl.tensor | None,
    first_token: int,
    tokens: int,
    pool: tl.tensor | None,
    pool_blocks: tl.constexpr,
    pool_size: tl.constexpr,
    picks: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Unpacked keys stay put while a tile's queries stream past. Keys are the product's rows: heads sum in a thread.

    Only the device knows how many tiles there are, so it deals the programs out to them.
    """
    if tile_starts is None:  # each token is a tile
        tiles, first = tokens, first_token + tl.program_id(0) % tokens
        stop, visible = first + 1, tl.load(counts + first)
    else:
        first_tile = tl.load(tile_of + first_token)
        tiles = tl.load(tile_of + first_token + tokens - 1) + 1 - first_tile
        tile_starts += first_tile + tl.program_id(0) % tiles
        first = tl.maximum(tl.load(tile_starts), first_token)
        stop = tl.minimum(tl.load(tile_starts + 1), first_token + tokens)
        token = first + tl.arange(0, _TILE_TOKENS)
        visible = tl.max(tl.load(counts + token, token < stop, 0))
    turn, turns = tl.program_id(0) // tiles, tl.cdiv(tl.num_programs(0) - tl.program_id(0) % tiles, tiles)
    if visible <= picks or turn * key_block >= visible:
        return
    row = tl.load(rows + first)
    scores += (first - first_token).to(tl.int64) * stride
    queries += first.to(tl.int64) * heads * width
    weights += first.to(tl.int64) * heads
    lane, channel = tl.arange(0, query_block * head_block), tl.arange(0, width)
    for start in range(turn * key_block, visible, turns * key_block):
        entry = start + tl.arange(0, key_block)
        live = tl.minimum(entry, visible - 1)
        if pool is not None:
            live = tl.load(pool + first.to(tl.int64) * pool_blocks + live // pool_size) * pool_size + live % pool_size
        key, key_scale = _load_keys(keys, row, live, width, queries.dtype.element_ty)
        for offset in range(0, stop - first, query_block):
            pair = tl.minimum(offset + lane // head_block, stop - first - 1) * heads
            pair += tl.minimum(lane % head_block, heads - 1)
            weight = tl.where(lane % head_block < heads, tl.load(weights + pair), 0.0)
            total = _scored(key, tl.load(queries + pair[:, None] * width + channel[None, :]), weight, head_block)
            query = offset + tl.arange(0, query_block)[None, :]
            wanted = (entry[:, None] < visible) & (query < stop - first)
            tl.store(scores + query * stride + entry[:, None], total * key_scale, wanted)


def score_tiles(heads: int, item_bytes: int, decoding: bool) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages."""
    columns = 16 if decoding or item_bytes == 4 else 128
    return max(columns // power_of_two(heads), 1), 32 if item_bytes == 4 else 64, 4, 1 if decoding else 3


def score_entries(
    scores: Tensor,
    queries: Tensor,
    weights: Tensor,
    counts: Tensor,
    pool: Pool | None,
    indexer: Indexer,
    batch: Batch,
    offset: int,
) -> None:
    _, heads, width = queries.shape
    singly = pool is not None or batch.outline.longest == 1
    query_block, key_block, warps, stages = score_tiles(heads, queries.itemsize, singly)
    # A graph is sized for the longest context, so programs stride over the keys rather than take one block each.
    tiles = len(scores) if singly else min(len(scores), len(batch.tile_starts) - 1)
    programs = (16 if singly or len(queries) <= 512 else 64) * MULTIPROCESSORS
    launch(
        _score_entries,
        (tiles * min(blocks(scores.shape[1], key_block), blocks(programs, tiles)),),
        *(scores, scores.stride(0), queries, weights, view_of(indexer.keys, batch), batch.rows, counts),
        *(batch.tile_of, None if singly else batch.tile_starts, offset, len(scores)),
        *((None, 0, 0) if pool is None else (pool.blocks, pool.blocks.shape[1], pool.size)),
        *(indexer.picks, heads, width, power_of_two(heads), query_block, key_block),
        num_warps=warps,
        num_stages=stages,
    )


@triton.jit
def _gather_keys(
    keys: View,
    rows: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start, entry = tl.load(offsets + tl.program_id(1)), tl.program_id(0) * block + tl.arange(0, block)
    count = tl.load(offsets + tl.program_id(1) + 1) - start
    if tl.program_id(0) * block < count:
        row, place = tl.load(rows + tl.program_id(1)), (start + entry).to(tl.int64)[:, None]
        key, scale = _load_keys(keys, row, tl.minimum(entry, count - 1), width, out.dtype.element_ty)
        tl.store(out + place * width + tl.arange(0, width)[None, :], key, entry[:, None] < count)
        tl.store(scales + place, scale, entry[:, None] < count)


def gather_keys(queries: Tensor, run: KeyRun, indexer: Indexer, batch: Batch) -> tuple[Tensor, Tensor]:
    keys = queries.new_empty(run.total + TILE_TOKENS, queries.shape[2])
    scales, grid = keys.new_empty(len(keys), dtype=torch.float32), (blocks(run.longest or 1, 64), len(run.rows))
    launch(_gather_keys, grid, view_of(indexer.keys, batch), run.rows, run.offsets, keys, scales, keys.shape[1], 64)
    return keys, scales


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["weights", "starts", "counts"])
def _score_gathered(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    picks: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """A few queries stay put while a share of their keys streams past. The last, which see the most, start first."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * query_block
    token, lane = first + tl.arange(0, query_block), tl.arange(0, query_block * head_block)
    own_starts, pending = tl.load(starts + token, token < tokens, 0), tl.load(counts + token, token < tokens, 0)
    pending, channel = tl.where(pending > picks, pending, 0), tl.arange(0, width)[None, :]
    pair = tl.minimum(first + lane // head_block, tokens - 1) * heads + tl.minimum(lane % head_block, heads - 1)
    weight = tl.where(lane % head_block < heads, tl.load(weights + pair), 0.0)
    query = tl.load(queries + pair[:, None].to(tl.int64) * width + channel)
    scores += token[None, :].to(tl.int64) * stride
    while tl.max(pending) > 0:  # once for each prompt among them
        start = tl.max(tl.where(pending > 0, own_starts, 0))
        lengths = tl.where(own_starts == start, pending, 0)
        visible, pending = tl.max(lengths), pending - lengths
        share = tl.cdiv(tl.cdiv(visible, key_block), tl.num_programs(1)) * key_block
        for block in range(tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, visible), key_block):
            entry = block + tl.arange(0, key_block)[:, None]
            total = _scored(tl.load(keys + (start + entry).to(tl.int64) * width + channel), query, weight, head_block)
            tl.store(scores + entry, total * tl.load(scales + start + entry), entry < lengths[None, :])


def score_gathered(
    scores: Tensor,
    queries: Tensor,
    weights: Tensor,
    starts: Tensor,
    counts: Tensor,
    keys: tuple[Tensor, Tensor],
    picks: int,
) -> None:
    tokens, heads, width = queries.shape
    query_block, key_block, warps, stages = score_tiles(heads, queries.itemsize, decoding=False)
    programs = blocks(tokens, query_block)
    splits = min(blocks(16 * MULTIPROCESSORS, programs), blocks(scores.shape[1], 16 * key_block))
    arguments = scores, scores.stride(0), queries, weights, starts, counts, *keys, tokens, picks
    shape = heads, width, power_of_two(heads), query_block, key_block
    launch(_score_gathered, (programs, splits), *arguments, *shape, num_warps=warps, num_stages=stages)


@triton.jit(do_not_specialize_on_alignment=["counts"])
def _score_blocks(
    scores: tl.tensor,
    stride: int,
    counts: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    out_counts: tl.tensor,
    size: tl.constexpr,
    step: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(tl.load(counts + token), size)
    tl.store(out_counts + token, count)
    for start in range(tl.program_id(1) * step, count, tl.num_programs(1) * step):
        block = start + tl.arange(0, step)[:, None]
        values = tl.load(scores + token * stride + block * size + tl.arange(0, size)[None, :], block < count - 1)
        best = tl.where(block < count - 1, tl.max(values, 1, keep_dims=True), float("inf"))
        tl.store(out + token * out_stride + block, best, block < count)


def score_blocks(scores: Tensor, counts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    out = scores.new_empty(len(scores), round_up(blocks(scores.shape[1], size), 16))
    out_counts, step = counts.new_empty(len(counts)), 4096 // size
    grid = len(scores), min(blocks(out.shape[1], step), 8)
    launch(_score_blocks, grid, scores, scores.stride(0), counts, out, out.stride(0), out_counts, size, step)
    return out, out_counts


@triton.jit
def _load_ranks(scores: tl.tensor, entry: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. Both zeros are equal."""
    score = tl.load(scores + entry, valid, 0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    return tl.where(valid, bits ^ ((bits >> 31) & 0x7FFFFFFF), _LOWEST)


@triton.jit
def _kth_highest(ranks: tl.tensor, k: tl.constexpr) -> tl.tensor:
    bound = tl.where(tl.sum((ranks >= 0).to(tl.int32)) >= k, 0, _LOWEST)
    for bit in range(31):
        higher = bound | (0x40000000 >> bit)
        bound = tl.where(tl.sum((ranks >= higher).to(tl.int32)) >= k, higher, bound)
    return bound


@triton.jit
def _compact(
    ranks: tl.tensor, valid: tl.tensor, bound: tl.tensor, ties: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Keeps all above `bound` and the first `ties` on it: which, their places, how many, and the ties left."""
    above, tied = valid & (ranks > bound), valid & (ranks == bound)
    marks = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # one scan counts both
    counts, totals = tl.cumsum(marks, 0), tl.sum(marks)
    places = (counts & 0xFFFF) + tl.minimum(counts >> 16, ties) - 1
    taken = tl.minimum(totals >> 16, ties)
    return above | (tied & ((counts >> 16) <= ties)), places, (totals & 0xFFFF) + taken, ties - taken


@triton.jit(do_not_specialize_on_alignment=["counts", "picks"])
def _top_entries(
    scores: tl.tensor,
    stride: int,
    counts: tl.tensor,
    picks: tl.tensor,
    candidates: tl.tensor,
    k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The k-th highest of any `block` scores is a lower bound on the row's. Taken over the maxima of interleaved
    runs, it leaves little more than k candidates, which are then ranked exactly in registers."""
    token = tl.program_id(0).to(tl.int64)
    scores, picks, candidates = scores + token * stride, picks + token * k, candidates + token * block
    visible = tl.load(counts + token)
    lane = tl.arange(0, block)
    if visible <= k:
        tl.store(picks + lane, tl.where(lane < visible, lane, -1), lane < k)
        return
    ranks = tl.full((block,), _LOWEST, tl.int32)
    for start in range(0, visible, block):
        ranks = tl.maximum(ranks, _load_ranks(scores, start + lane, start + lane < visible))
    entries, count = lane, visible
    while count > block:  # repeats only if the high scores fall in few runs; the bound rises each time
        bound, count, ties = _kth_highest(ranks, k), 0, tl.full((), k, tl.int32)
        for start in range(0, visible, block):
            valid = start + lane < visible
            kept, places, added, ties = _compact(_load_ranks(scores, start + lane, valid), valid, bound, ties)
            tl.store(candidates + count + places, start + lane, kept & (count + places < block))
            count += added
        tl.debug_barrier()
        entries = tl.load(candidates + lane, lane < count, 0)
        ranks = _load_ranks(scores, entries, lane < count)
        tl.debug_barrier()
    bound = _kth_highest(ranks, k)
    kept, places, _, _ = _compact(ranks, lane < count, bound, k - tl.sum((ranks > bound).to(tl.int32)))
    tl.store(picks + places, entries, kept)


def top_entries(scores: Tensor, counts: Tensor, picks: Tensor) -> None:
    tokens, count = picks.shape
    block = 4 * power_of_two(count, 16)
    arguments = scores, scores.stride(0), counts, picks, picks.new_empty(tokens, block), count, block
    launch(_top_entries, (tokens,), *arguments, num_warps=power_of_two(block // 512 or 1, highest=16))
