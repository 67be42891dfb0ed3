"""The kernels of `ops.indexer`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.indexer import Indexer, Pool
from rorqual.ops.kernels.arithmetic import (
    dot,
    encode_fp4,
    fp4_in_fp8,
    hadamard_signs,
    look_up_fp4,
    rotate_tail,
    rounded,
    scale_of,
    split_fours,
)
from rorqual.ops.kernels.launch import INTERPRETED, MULTIPROCESSORS, await_inputs, blocks, launch, power_of_two
from rorqual.ops.kernels.pages import View, as_pointer, locate, view_of
from rorqual.ops.region import Format
from rorqual.ops.spans import TILE_TOKENS, KeyRun

_TILE_TOKENS = tl.constexpr(TILE_TOKENS)
# The e4m3 bytes of FP4's eight magnitudes times a scale.
_MAGNITUDES = tl.constexpr("""{
    .reg .b32 scale, a, b, c, d, zero; .reg .b16 w, x, y, z;
    cvt.rn.f16x2.f32 scale, $2, $2;
    mov.b32 a, 0x38000000; mov.b32 b, 0x3E003C00; mov.b32 c, 0x42004000; mov.b32 d, 0x46004400;
    mul.f16x2 a, a, scale; mul.f16x2 b, b, scale; mul.f16x2 c, c, scale; mul.f16x2 d, d, scale;
    cvt.rn.satfinite.e4m3x2.f16x2 w, a; cvt.rn.satfinite.e4m3x2.f16x2 x, b;
    cvt.rn.satfinite.e4m3x2.f16x2 y, c; cvt.rn.satfinite.e4m3x2.f16x2 z, d;
    mov.b32 $0, {w, x}; mov.b32 $1, {y, z};
}""")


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
    await_inputs()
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
def _load_codes(keys: View, row: tl.tensor, entry: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """FP4 keys' bytes [n, width / 2], the exponent of each, and the largest of those [n, 1]."""
    data, scales = locate(keys, row, entry, entry >= 0)
    byte = tl.arange(0, keys.data_bytes)[None, :]
    word_type: tl.constexpr = tl.int32 if keys.scale_bytes == 4 else tl.int16 if keys.scale_bytes == 2 else tl.int8
    word = tl.load(as_pointer(scales, word_type)[:, None]).to(tl.int32)
    largest = word & 255
    for group in tl.static_range(1, keys.scale_bytes):
        largest = tl.maximum(largest, word >> 8 * group & 255)
    return tl.load(data[:, None] + byte), word >> 8 * (byte // 16) & 255, largest


@triton.jit
def _load_keys(
    keys: View, row: tl.tensor, entry: tl.tensor, width: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[n, width] and their scales [n, 1]."""
    if keys.scale_bytes:
        codes, exponents, largest = _load_codes(keys, row, entry)
        even, odd = fp4_in_fp8(codes.to(tl.int32) & 15, exponents, largest), fp4_in_fp8(codes.to(tl.int32) >> 4, exponents, largest)
        return tl.interleave(even, odd), scale_of(largest) * 2.0**-6
    else:
        data = as_pointer(locate(keys, row, entry, entry >= 0)[0], dtype)
        return tl.load(data[:, None] + tl.arange(0, width)[None, :]), tl.full((entry.shape[0], 1), 1.0, tl.float32)


@triton.jit
def _fours_in_fp8(codes: tl.tensor, exponents: tl.tensor, largest: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """`fp4_in_fp8` of `split_fours`. Each group rounds only a table of its eight magnitudes."""
    if INTERPRETED:
        return fp4_in_fp8(split_fours(codes, half), exponents, largest)
    else:
        scale = scale_of(tl.maximum(exponents - largest + (127 + 6), 0))
        low, high = tl.inline_asm_elementwise(_MAGNITUDES, "=r,=r,f", [scale], (tl.int32, tl.int32), True, pack=1)
        return look_up_fp4(codes, low, high, half)


@triton.jit
def _load_queries(
    queries: tl.tensor, weights: tl.tensor, last: tl.tensor, channel: tl.tensor, shape: Shape
) -> tuple[tl.tensor, tl.tensor]:
    """The heads of a few tokens, and their weights. Tokens after the `last` repeat it.

    In the product, four threads share each eight columns. So tokens alternate within those, and a thread sums its own.
    """
    run: tl.constexpr = 8 // shape.queries
    lane = tl.arange(0, shape.queries * shape.head_block)
    head = lane // 8 * run + lane % run
    pair = tl.minimum(lane % 8 // run, last) * shape.heads + tl.minimum(head, shape.heads - 1)
    query = tl.load(queries + pair[:, None] * shape.width + channel[None, :])
    return query, tl.where(head < shape.heads, tl.load(weights + pair), 0.0)


@triton.jit
def _scored(products: tl.tensor, weight: tl.tensor, shape: Shape) -> tl.tensor:
    """[keys, queries]. Both of a prompt's paths sum with this, in tiles of one shape, so they give the same bits."""
    by_head = tl.maximum(products, 0.0) * weight[None, :]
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
    stages: tl.constexpr,
) -> None:
    """One token against a share of keys that are its alone."""
    await_inputs()
    token = first_token + tl.program_id(0).to(tl.int64)
    visible, row = tl.load(counts + token), tl.load(rows + token)
    if visible <= shape.picks or tl.program_id(1) * shape.keys >= visible:
        return
    queries, weights = queries + token * shape.heads * shape.width, weights + token * shape.heads
    in_fours: tl.constexpr = keys.scale_bytes > 1  # unpacking is the limit, and is fastest in that order
    if in_fours:
        channel = tl.arange(0, shape.width // 2)
        first, weight = _load_queries(queries, weights, 0, channel + channel // 4 * 4, shape)
        second, _ = _load_queries(queries, weights, 0, channel + channel // 4 * 4 + 4, shape)
    else:
        query, weight = _load_queries(queries, weights, 0, tl.arange(0, shape.width), shape)
    scores += tl.program_id(0).to(tl.int64) * stride
    for start in tl.range(tl.program_id(1) * shape.keys, visible, tl.num_programs(1) * shape.keys, num_stages=stages):
        entry = start + tl.arange(0, shape.keys)
        live = tl.minimum(entry, visible - 1)
        if pool is not None:
            live = tl.load(pool + token * pool_blocks + live // pool_size) * pool_size + live % pool_size
        if in_fours:
            codes, exponents, largest = _load_codes(keys, row, live)
            products, key_scale = dot(_fours_in_fp8(codes, exponents, largest, 0), first.T), scale_of(largest) * 2.0**-6
            products = dot(_fours_in_fp8(codes, exponents, largest, 1), second.T, products)
        else:
            key, key_scale = _load_keys(keys, row, live, shape.width, queries.dtype.element_ty)
            products = dot(key, query.T)
        tl.store(scores + entry[:, None], _scored(products, weight, shape) * key_scale, entry[:, None] < visible)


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
    row, channel = tl.load(rows + first), tl.arange(0, shape.width)
    scores += (first - first_token).to(tl.int64) * stride
    queries += first.to(tl.int64) * shape.heads * shape.width
    weights += first.to(tl.int64) * shape.heads
    for start in range(turn * shape.keys, visible, turns * shape.keys):
        entry = start + tl.arange(0, shape.keys)
        key, key_scale = _load_keys(keys, row, tl.minimum(entry, visible - 1), shape.width, queries.dtype.element_ty)
        for offset in range(0, size, shape.queries):
            pair = offset * shape.heads
            query, weight = _load_queries(queries + pair * shape.width, weights + pair, size - 1 - offset, channel, shape)
            token = offset + tl.arange(0, shape.queries)[None, :]
            wanted = (entry[:, None] < visible) & (token < size)
            tl.store(scores + token * stride + entry[:, None], _scored(dot(key, query.T), weight, shape) * key_scale, wanted)


def score_shape(queries: Tensor, picks: int, singly: bool) -> Shape:
    (_, heads, width), floats = queries.shape, queries.itemsize == 4
    head_block = power_of_two(heads, 16)
    tokens = 1 if singly or floats else min(max(128 // head_block, 1), 4)
    return Shape(*map(tl.constexpr, (heads, width, picks, head_block, tokens, 32 if floats else 64)))


_SINGLY = 8, 3
_GATHERED = 4, 3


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
    most = blocks(scores.shape[1], shape.keys.value)
    if singly:
        within = (None, 0, 0) if pool is None else (pool.blocks, pool.blocks.shape[1], pool.size)
        grid = len(scores), min(most, max(_SINGLY[0] * MULTIPROCESSORS // len(scores), 1))
        launch(_score_singly, grid, *inputs, *within, shape, _SINGLY[1])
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
    stages: tl.constexpr,
) -> None:
    """A few queries stay put while a share of their keys streams past. The last, which see the most, start first."""
    await_inputs()
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * shape.queries
    token, channel = first + tl.arange(0, shape.queries), tl.arange(0, shape.width)
    own_starts, pending = tl.load(starts + token, token < tokens, 0), tl.load(counts + token, token < tokens, 0)
    pending, pair = tl.where(pending > shape.picks, pending, 0), first.to(tl.int64) * shape.heads
    query, weight = _load_queries(queries + pair * shape.width, weights + pair, tokens - 1 - first, channel, shape)
    scores += token[None, :].to(tl.int64) * stride
    while tl.max(pending) > 0:  # once for each prompt among them
        start = tl.max(tl.where(pending > 0, own_starts, 0))
        lengths = tl.where(own_starts == start, pending, 0)
        visible, pending = tl.max(lengths), pending - lengths
        share = tl.cdiv(tl.cdiv(visible, shape.keys), tl.num_programs(1)) * shape.keys
        stop = tl.minimum((tl.program_id(1) + 1) * share, visible)
        for block in tl.range(tl.program_id(1) * share, stop, shape.keys, num_stages=stages):
            lane = tl.arange(0, shape.keys)[:, None]
            key = tl.load(keys + (start + block).to(tl.int64) * shape.width + (lane * shape.width + channel[None, :]))
            total = _scored(dot(key, query.T), weight, shape) * tl.load(scales + (start + block) + lane)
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
    arguments = scores, scores.stride(0), queries, weights, starts, counts, *keys, len(queries), shape, _GATHERED[1]
    launch(_score_gathered, (programs, splits), *arguments, num_warps=_GATHERED[0])
