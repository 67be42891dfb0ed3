"""The kernels of `ops.indexer`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS, KeyRun
from rorqual.kv_cache.region import Format
from rorqual.ops.common.arithmetic import (
    dot,
    fp4_in_fp8,
    hadamard_signs,
    rotate_tail,
    round_to_fp4,
    rounded,
    scale_of,
    small_fp4,
)
from rorqual.ops.common.launch import MULTIPROCESSORS, await_inputs, constant, hopper, launch, on_hopper, power_of_two
from rorqual.ops.indexer.reference import Indexer, Pool
from rorqual.ops.kv_records.kernels import View, as_pointer, locate, view_of
from rorqual.sizes import blocks

_TILE_TOKENS = tl.constexpr(TILE_TOKENS)


class Shape(NamedTuple):
    heads: tl.constexpr
    width: tl.constexpr
    picks: tl.constexpr
    head_block: tl.constexpr
    queries: tl.constexpr  # in one product
    keys: tl.constexpr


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
    await_inputs()
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        weight = rounded(tl.load(weights + token * weights_stride + head, head < heads, 0.0).to(tl.float32), dtype)
        weight = rounded(weight * (heads * width) ** -0.5, dtype)
        query = tl.load(queries + token * stride + head * width + channel, head < heads, 0.0).to(tl.float32)
        query = rotate_tail(query, turn + token * rotary, rotary).to(dtype)
        if spread:
            query = (dot(query, signs) * width**-0.5).to(dtype)
        if packed:
            values, exponents = round_to_fp4(tl.reshape(query.to(tl.float32), (block, width // 32, 32)))
            largest = tl.max(exponents, 1)
            query = tl.reshape(fp4_in_fp8(values, exponents, largest[:, None, :]), (block, width))
            weight *= scale_of(largest) * 2.0**-6
        tl.store(out + (token * heads + head) * width + channel, query, head < heads)
        tl.store(out_weights + token * heads + head, weight, head < heads)


def prepare_queries(queries: Tensor, weights: Tensor, turn: Tensor, indexer: Indexer) -> tuple[Tensor, Tensor]:
    (tokens, heads, width), packed = queries.shape, indexer.keys.format != Format.PLAIN
    out = queries.new_empty(queries.shape, dtype=torch.float8_e4m3fn if packed else queries.dtype)
    out_weights = weights.new_empty(weights.shape, dtype=torch.float32)
    block = power_of_two(heads, 16, 64 if queries.itemsize == 2 and power_of_two(tokens) > 32 else 16)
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
        values = fp4_in_fp8(small_fp4(tl.interleave(pairs, pairs >> 4)) * 2.0**14, exponents, largest[:, None, :])
        return tl.reshape(values, (entry.shape[0], width)), scale_of(largest) * 2.0**-6
    else:
        values = tl.load(as_pointer(data, dtype)[:, None] + tl.arange(0, width)[None, :])
        return values, tl.full((entry.shape[0], 1), 1.0, tl.float32)


@triton.jit
def _load_queries(queries: tl.tensor, weights: tl.tensor, last: tl.tensor, shape: Shape) -> tuple[tl.tensor, tl.tensor]:
    """The heads of a few tokens, and their weights. Tokens after the `last` repeat it.

    In the product, four threads share each eight columns. So tokens alternate within those, and a thread sums its own.
    """
    run: tl.constexpr = 8 // shape.queries
    lane = tl.arange(0, shape.queries * shape.head_block)
    head = lane // 8 * run + lane % run
    pair = tl.minimum(lane % 8 // run, last) * shape.heads + tl.minimum(head, shape.heads - 1)
    query = tl.load(queries + pair[:, None] * shape.width + tl.arange(0, shape.width)[None, :])
    return query, tl.where(head < shape.heads, tl.load(weights + pair), 0.0)


@triton.jit
def _scored(key: tl.tensor, query: tl.tensor, weight: tl.tensor, shape: Shape) -> tl.tensor:
    """[keys, queries]. Both of a prompt's paths sum with this, in tiles of one shape, so they give the same bits."""
    by_head = tl.maximum(dot(key, query.T), 0.0) * weight[None, :]
    by_head = tl.reshape(by_head, (shape.keys, weight.shape[0] // 8, shape.queries, 8 // shape.queries))
    return tl.sum(tl.sum(by_head, 1), 2)


@triton.jit(do_not_specialize=["first_token"])
def _score_singly(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: View,
    rows: tl.tensor,
    counts: tl.tensor,
    first_token: int,
    pool: tl.tensor | None,
    pool_blocks: tl.constexpr,
    pool_size: tl.constexpr,
    shape: Shape,
) -> None:
    """One token against a share of keys that are its alone."""
    await_inputs()
    token = first_token + tl.program_id(0).to(tl.int64)
    visible, row = tl.load(counts + token), tl.load(rows + token)
    if visible <= shape.picks or tl.program_id(1) * shape.keys >= visible:
        return
    query, weight = _load_queries(queries + token * shape.heads * shape.width, weights + token * shape.heads, 0, shape)
    scores += tl.program_id(0).to(tl.int64) * stride
    for start in range(tl.program_id(1) * shape.keys, visible, tl.num_programs(1) * shape.keys):
        entry = start + tl.arange(0, shape.keys)
        live = tl.minimum(entry, visible - 1)
        if pool is not None:
            live = tl.load(pool + token * pool_blocks + live // pool_size) * pool_size + live % pool_size
        key, key_scale = _load_keys(keys, row, live, shape.width, queries.dtype.element_ty)
        tl.store(scores + entry[:, None], _scored(key, query, weight, shape) * key_scale, entry[:, None] < visible)


@triton.jit(do_not_specialize=["first_token", "tokens"])
def _score_tiles(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: View,
    rows: tl.tensor,
    counts: tl.tensor,
    first_token: int,
    tokens: int,
    tile_of: tl.tensor,
    tile_starts: tl.tensor,
    shape: Shape,
) -> None:
    """Unpacked keys stay put while a tile's queries stream past.

    Only the device knows how many tiles there are, so it deals the programs out to them.
    """
    await_inputs()
    first_tile = tl.load(tile_of + first_token)
    tiles = tl.load(tile_of + first_token + tokens - 1) + 1 - first_tile
    tile_starts += first_tile + tl.program_id(0) % tiles
    first = tl.maximum(tl.load(tile_starts), first_token)
    size = tl.minimum(tl.load(tile_starts + 1), first_token + tokens) - first
    visible = tl.max(tl.load(counts + first + tl.arange(0, _TILE_TOKENS), tl.arange(0, _TILE_TOKENS) < size, 0))
    turn, turns = tl.program_id(0) // tiles, tl.cdiv(tl.num_programs(0) - tl.program_id(0) % tiles, tiles)
    if visible <= shape.picks or turn * shape.keys >= visible:
        return
    row = tl.load(rows + first)
    scores += (first - first_token).to(tl.int64) * stride
    queries += first.to(tl.int64) * shape.heads * shape.width
    weights += first.to(tl.int64) * shape.heads
    for start in range(turn * shape.keys, visible, turns * shape.keys):
        entry = start + tl.arange(0, shape.keys)
        key, key_scale = _load_keys(keys, row, tl.minimum(entry, visible - 1), shape.width, queries.dtype.element_ty)
        for offset in range(0, size, shape.queries):
            pair = offset * shape.heads
            query, weight = _load_queries(queries + pair * shape.width, weights + pair, size - 1 - offset, shape)
            token = offset + tl.arange(0, shape.queries)[None, :]
            wanted = (entry[:, None] < visible) & (token < size)
            tl.store(scores + token * stride + entry[:, None], _scored(key, query, weight, shape) * key_scale, wanted)


def score_shape(queries: Tensor, picks: int, singly: bool) -> Shape:
    (_, heads, width), floats = queries.shape, queries.itemsize == 4
    head_block = power_of_two(heads, 16)
    tokens = 1 if singly or floats else min(max(128 // head_block, 1), 4)
    return Shape(*map(constant, (heads, width, picks, head_block, tokens, 32 if floats else 64)))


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
    """A graph is sized for the longest context, so programs stride over the keys rather than take one block each."""
    singly = pool is not None or batch.outline.longest == 1
    shape = score_shape(queries, indexer.picks, singly)
    inputs = scores, scores.stride(0), queries, weights, view_of(indexer.keys, batch), batch.rows, counts, offset
    most, (_, heads, width) = blocks(scores.shape[1], shape.keys.value), queries.shape
    within = (None, 0, 0) if pool is None else (pool.blocks, pool.blocks.shape[1], pool.size)
    if singly and on_hopper() and indexer.keys.scale_bytes and width == 128 and heads in (32, 64):
        hopper("indexer").score_singly(*inputs, *within, heads, indexer.picks)
    elif singly:
        grid = len(scores), min(most, blocks(16 * MULTIPROCESSORS, len(scores)))
        launch(_score_singly, grid, *inputs, *within, shape, num_stages=1)
    else:
        tiles, programs = min(len(scores), len(batch.tile_starts) - 1), 16 if len(queries) <= 512 else 64
        programs = tiles * min(most, blocks(programs * MULTIPROCESSORS, tiles))
        launch(_score_tiles, (programs,), *inputs, len(scores), batch.tile_of, batch.tile_starts, shape)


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
    await_inputs()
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
    shape: Shape,
) -> None:
    """A few queries stay put while a share of their keys streams past. The last, which see the most, start first."""
    await_inputs()
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * shape.queries
    token, channel = first + tl.arange(0, shape.queries), tl.arange(0, shape.width)
    own_starts, pending = tl.load(starts + token, token < tokens, 0), tl.load(counts + token, token < tokens, 0)
    pending, pair = tl.where(pending > shape.picks, pending, 0), first.to(tl.int64) * shape.heads
    query, weight = _load_queries(queries + pair * shape.width, weights + pair, tokens - 1 - first, shape)
    scores += token[None, :].to(tl.int64) * stride
    while tl.max(pending) > 0:  # once for each prompt among them
        start = tl.max(tl.where(pending > 0, own_starts, 0))
        lengths = tl.where(own_starts == start, pending, 0)
        visible, pending = tl.max(lengths), pending - lengths
        share = tl.cdiv(tl.cdiv(visible, shape.keys), tl.num_programs(1)) * shape.keys
        stop = tl.minimum((tl.program_id(1) + 1) * share, visible)
        for block in range(tl.program_id(1) * share, stop, shape.keys):
            lane = tl.arange(0, shape.keys)[:, None]
            key = tl.load(keys + (start + block).to(tl.int64) * shape.width + (lane * shape.width + channel[None, :]))
            total = _scored(key, query, weight, shape) * tl.load(scales + (start + block) + lane)
            tl.store(scores + block + lane, total, lane < lengths[None, :] - block)


def score_gathered(
    scores: Tensor,
    queries: Tensor,
    weights: Tensor,
    starts: Tensor,
    counts: Tensor,
    keys: tuple[Tensor, Tensor],
    picks: int,
) -> None:
    shape = score_shape(queries, picks, singly=False)
    programs = blocks(len(queries), shape.queries.value)
    splits = min(blocks(16 * MULTIPROCESSORS, programs), blocks(scores.shape[1], 16 * shape.keys.value))
    arguments = scores, scores.stride(0), queries, weights, starts, counts, *keys, len(queries), shape
    launch(_score_gathered, (programs, splits), *arguments)
