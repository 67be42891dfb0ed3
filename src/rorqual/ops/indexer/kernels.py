"""The kernels of `ops.indexer`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS, GatherGroup
from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.common.arithmetic import (
    dot,
    exponent_to_scale,
    hadamard_signs,
    load_and_apply_rope,
    rescale_fp4_to_fp8,
    round_to_dtype,
    round_to_fp4,
)
from rorqual.ops.common.launch import (
    SPLIT_SMS,
    import_sm90_kernels,
    launch,
    next_power_of_2,
    on_hopper,
    pdl_wait,
)
from rorqual.ops.indexer.reference import CandidateBlocks, IndexerParams
from rorqual.ops.indexer.scoring import ScoreTile, choose_score_tile, load_keys, load_queries, score_keys
from rorqual.ops.kv_records.kernels import RegionView, build_region_view
from rorqual.sizes import cdiv

_TILE_TOKENS = tl.constexpr(TILE_TOKENS)


@triton.jit(do_not_specialize=["tokens"])
def _prepare_indexer_queries_kernel(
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
    pdl_wait()
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        weight = round_to_dtype(
            tl.load(weights + token * weights_stride + head, head < heads, 0.0).to(tl.float32), dtype
        )
        weight = round_to_dtype(weight * (heads * width) ** -0.5, dtype)
        query = tl.load(queries + token * stride + head * width + channel, head < heads, 0.0).to(tl.float32)
        query = load_and_apply_rope(query, turn + token * rotary, rotary).to(dtype)
        if spread:
            query = (dot(query, signs) * width**-0.5).to(dtype)
        if packed:
            values, exponents = round_to_fp4(tl.reshape(query.to(tl.float32), (block, width // 32, 32)))
            largest = tl.max(exponents, 1)
            query = tl.reshape(rescale_fp4_to_fp8(values, exponents, largest[:, None, :]), (block, width))
            weight *= exponent_to_scale(largest) * 2.0**-6
        tl.store(out + (token * heads + head) * width + channel, query, head < heads)
        tl.store(out_weights + token * heads + head, weight, head < heads)


def prepare_indexer_queries(
    queries: Tensor, weights: Tensor, turn: Tensor, indexer: IndexerParams
) -> tuple[Tensor, Tensor]:
    (tokens, heads, width), packed = queries.shape, indexer.key_region.format != RecordFormat.PLAIN
    out = queries.new_empty(queries.shape, dtype=torch.float8_e4m3fn if packed else queries.dtype)
    out_weights = weights.new_empty(weights.shape, dtype=torch.float32)
    block = next_power_of_2(heads, 16, 64 if queries.itemsize == 2 and next_power_of_2(tokens) > 32 else 16)
    grid = min(tokens, 4 * SPLIT_SMS), cdiv(heads, block)  # a program builds the signs once for many tokens
    inputs = queries, queries.stride(0), weights, weights.stride(0), turn
    shape = heads, block, width, 2 * turn.shape[1], packed, indexer.use_hadamard
    launch(_prepare_indexer_queries_kernel, grid, *inputs, out, out_weights, tokens, *shape)
    return out, out_weights


@triton.jit(do_not_specialize=["first_token"])
def _score_decode_kernel(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: RegionView,
    rows: tl.tensor,
    counts: tl.tensor,
    first_token: int,
    pool: tl.tensor | None,
    pool_blocks: tl.constexpr,
    pool_size: tl.constexpr,
    shape: ScoreTile,
) -> None:
    """One token against a share of keys that are its alone."""
    pdl_wait()
    token = first_token + tl.program_id(0).to(tl.int64)
    visible, row = tl.load(counts + token), tl.load(rows + token)
    if visible <= shape.picks or tl.program_id(1) * shape.keys >= visible:
        return
    query, weight = load_queries(queries + token * shape.heads * shape.width, weights + token * shape.heads, 0, shape)
    scores += tl.program_id(0).to(tl.int64) * stride
    for start in range(tl.program_id(1) * shape.keys, visible, tl.num_programs(1) * shape.keys):
        entry = start + tl.arange(0, shape.keys)
        live = tl.minimum(entry, visible - 1)
        if pool is not None:
            live = tl.load(pool + token * pool_blocks + live // pool_size) * pool_size + live % pool_size
        key, key_scale = load_keys(keys, row, live, shape.width, queries.dtype.element_ty)
        tl.store(scores + entry[:, None], score_keys(key, query, weight, shape) * key_scale, entry[:, None] < visible)


@triton.jit(do_not_specialize=["first_token", "tokens"])
def _score_tiles_kernel(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: RegionView,
    rows: tl.tensor,
    counts: tl.tensor,
    first_token: int,
    tokens: int,
    tile_of: tl.tensor,
    tile_starts: tl.tensor,
    shape: ScoreTile,
) -> None:
    """Unpacked keys stay put while a tile's queries stream past.

    Only the device knows how many tiles there are, so it deals the programs out to them.
    """
    pdl_wait()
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
        key, key_scale = load_keys(keys, row, tl.minimum(entry, visible - 1), shape.width, queries.dtype.element_ty)
        for offset in range(0, size, shape.queries):
            pair = offset * shape.heads
            query, weight = load_queries(queries + pair * shape.width, weights + pair, size - 1 - offset, shape)
            token = offset + tl.arange(0, shape.queries)[None, :]
            wanted = (entry[:, None] < visible) & (token < size)
            tl.store(
                scores + token * stride + entry[:, None], score_keys(key, query, weight, shape) * key_scale, wanted
            )


def score_paged(
    scores: Tensor,
    queries: Tensor,
    weights: Tensor,
    counts: Tensor,
    pool: CandidateBlocks | None,
    indexer: IndexerParams,
    batch: Batch,
    offset: int,
) -> None:
    """A graph is sized for the longest context, so programs stride over the keys rather than take one block each."""
    singly = pool is not None or batch.descriptor.max_query_len == 1
    shape = choose_score_tile(queries, indexer.top_k, singly)
    inputs = (
        scores,
        scores.stride(0),
        queries,
        weights,
        build_region_view(indexer.key_region, batch),
        batch.seq_indices,
        counts,
        offset,
    )
    most, (_, heads, width) = cdiv(scores.shape[1], shape.keys.value), queries.shape
    within = (None, 0, 0) if pool is None else (pool.block_indices, pool.block_indices.shape[1], pool.block_size)
    if singly and on_hopper() and indexer.key_region.scale_bytes and width == 128 and heads in (32, 64):
        import_sm90_kernels("indexer").score_decode(*inputs, *within, heads, indexer.top_k)
    elif singly:
        grid = len(scores), min(most, cdiv(16 * SPLIT_SMS, len(scores)))
        launch(_score_decode_kernel, grid, *inputs, *within, shape, num_stages=1)
    else:
        tiles, programs = min(len(scores), len(batch.tile_starts) - 1), 16 if len(queries) <= 512 else 64
        programs = tiles * min(most, cdiv(programs * SPLIT_SMS, tiles))
        launch(_score_tiles_kernel, (programs,), *inputs, len(scores), batch.tile_indices, batch.tile_starts, shape)


@triton.jit
def _gather_keys_kernel(
    keys: RegionView,
    rows: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pdl_wait()
    start, entry = tl.load(offsets + tl.program_id(1)), tl.program_id(0) * block + tl.arange(0, block)
    count = tl.load(offsets + tl.program_id(1) + 1) - start
    if tl.program_id(0) * block < count:
        row, place = tl.load(rows + tl.program_id(1)), (start + entry).to(tl.int64)[:, None]
        key, scale = load_keys(keys, row, tl.minimum(entry, count - 1), width, out.dtype.element_ty)
        tl.store(out + place * width + tl.arange(0, width)[None, :], key, entry[:, None] < count)
        tl.store(scales + place, scale, entry[:, None] < count)


def gather_keys(queries: Tensor, run: GatherGroup, indexer: IndexerParams, batch: Batch) -> tuple[Tensor, Tensor]:
    keys = queries.new_empty(run.num_keys + TILE_TOKENS, queries.shape[2])
    scales, grid = (
        keys.new_empty(len(keys), dtype=torch.float32),
        (cdiv(run.max_keys_per_seq or 1, 64), len(run.seq_indices)),
    )
    launch(
        _gather_keys_kernel,
        grid,
        build_region_view(indexer.key_region, batch),
        run.seq_indices,
        run.cu_num_keys,
        keys,
        scales,
        keys.shape[1],
        64,
    )
    return keys, scales


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["weights", "starts", "counts"])
def _score_gathered_kernel(
    scores: tl.tensor,
    stride: int,
    queries: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    shape: ScoreTile,
) -> None:
    """A few queries stay put while a share of their keys streams past. The last, which see the most, start first."""
    pdl_wait()
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * shape.queries
    token, channel = first + tl.arange(0, shape.queries), tl.arange(0, shape.width)
    own_starts, pending = tl.load(starts + token, token < tokens, 0), tl.load(counts + token, token < tokens, 0)
    pending, pair = tl.where(pending > shape.picks, pending, 0), first.to(tl.int64) * shape.heads
    query, weight = load_queries(queries + pair * shape.width, weights + pair, tokens - 1 - first, shape)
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
            total = score_keys(key, query, weight, shape) * tl.load(scales + (start + block) + lane)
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
    shape = choose_score_tile(queries, picks, singly=False)
    programs = cdiv(len(queries), shape.queries.value)
    splits = min(cdiv(16 * SPLIT_SMS, programs), cdiv(scores.shape[1], 16 * shape.keys.value))
    arguments = scores, scores.stride(0), queries, weights, starts, counts, *keys, len(queries), shape
    launch(_score_gathered_kernel, (programs, splits), *arguments)
