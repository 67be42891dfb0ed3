"""The kernels of `ops.paged_attention`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.arithmetic import dot
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, as_pointer, build_region_view, locate_records
from rorqual.sizes import cdiv


@triton.jit
def _rope_and_cache_kernel(
    projected: tl.tensor,
    turn: tl.tensor,
    cache: RegionView,
    rows: tl.tensor,
    positions: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    pair_block: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.program_id(1) * head_block + tl.arange(0, head_block)[:, None], tl.arange(0, pair_block)[None, :]
    exists, turning = (head < heads + 2 * kv_heads) & (pair < width // 2), head < heads + kv_heads
    source = projected + (token * (heads + 2 * kv_heads) + head) * width + pair
    first, second = tl.load(source, exists).to(tl.float32), tl.load(source + width // 2, exists).to(tl.float32)
    cos = tl.where(turning, tl.load(turn + token * width + 2 * pair, pair < width // 2), 1.0)
    sin = tl.where(turning, tl.load(turn + token * width + 2 * pair + 1, pair < width // 2), 0.0)
    first, second = first * cos - second * sin, first * sin + second * cos
    tl.debug_barrier()  # in a small tile several threads hold one element, and all must read before any writes
    tl.store(source, first, exists & turning)
    tl.store(source + width // 2, second, exists & turning)

    position = tl.load(positions + token)
    record = as_pointer(
        locate_records(cache, tl.load(rows + token), position, position >= 0)[0], projected.dtype.element_ty
    )
    target, cached = record + (head - heads) * width + pair, exists & (head >= heads) & (position >= 0)
    tl.store(target, first, cached)
    tl.store(target + width // 2, second, cached)


def rope_and_cache(projected: Tensor, heads: int, turn: Tensor, region: CacheRegion, batch: Batch) -> None:
    tokens, all_heads, width = projected.shape
    shape = heads, (all_heads - heads) // 2, width, 16, next_power_of_2(width // 2)
    place = build_region_view(region, batch), batch.seq_indices, batch.positions
    launch(_rope_and_cache_kernel, (tokens, cdiv(all_heads, 16)), projected, turn, *place, *shape)


@triton.jit
def _paged_attention_kernel(
    queries: tl.tensor,
    stride: int,
    cache: RegionView,
    rows: tl.tensor,
    positions: tl.tensor,
    tile_starts: tl.tensor,
    out: tl.tensor,
    window: tl.constexpr,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    width_block: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """A block of one tile's (token, head) pairs that share a KV head."""
    pdl_wait()
    dtype: tl.constexpr = queries.dtype.element_ty
    first = tl.load(tile_starts + tl.program_id(0))
    pairs = (tl.load(tile_starts + tl.program_id(0) + 1) - first) * group
    if tl.program_id(2) * query_block >= pairs:
        return
    lane = tl.program_id(2) * query_block + tl.arange(0, query_block)[:, None]
    token = (first + tl.minimum(lane, pairs - 1) // group).to(tl.int64)
    head, channel = tl.program_id(1) * group + lane % group, tl.arange(0, width_block)[None, :]
    query = tl.load(queries + token * stride + head * width + channel, channel < width, 0.0)
    position, row = tl.load(positions + token), tl.load(rows + first)
    last = tl.max(position)

    peak, total = tl.full((query_block,), -1e30, tl.float32), tl.zeros((query_block,), tl.float32)
    weighted = tl.zeros((query_block, width_block), tl.float32)
    oldest = tl.min(tl.where(position >= 0, position, last)) - window + 1
    for start in range(tl.maximum(oldest, 0), last + 1, key_block):
        key = start + tl.arange(0, key_block)
        records = as_pointer(locate_records(cache, row, tl.minimum(key, last), key >= 0)[0], dtype)
        source = records[:, None] + tl.program_id(1) * width + channel
        logits = dot(query, tl.load(source, channel < width, 0.0).T) * width**-0.5
        logits = tl.where((key[None, :] <= position) & (key[None, :] > position - window), logits, -float("inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        decay, weights = tl.exp(peak - higher), tl.exp(logits - higher[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
        values = tl.load(source + kv_heads * width, channel < width, 0.0)
        weighted = dot(weights.to(dtype), values, weighted * decay[:, None])
    target = out + (token * kv_heads * group + head) * width + channel
    tl.store(target, weighted / tl.maximum(total, 1e-30)[:, None], (lane < pairs) & (channel < width))


def paged_attention(queries: Tensor, window: int, region: CacheRegion, batch: Batch) -> Tensor:
    _, heads, width = queries.shape
    kv_heads = region.data_bytes // (2 * width * queries.itemsize)
    longest, small = min(batch.descriptor.max_query_len, TILE_TOKENS), queries.itemsize == 4 or width > 128
    query_block = 16 if longest == 1 or small else 64
    out = queries.new_empty(queries.shape)
    launch(
        _paged_attention_kernel,
        (len(batch.tile_starts) - 1, kv_heads, cdiv(longest * heads // kv_heads, query_block)),
        *(
            queries,
            queries.stride(0),
            build_region_view(region, batch),
            batch.seq_indices,
            batch.positions,
            batch.tile_starts,
            out,
        ),
        *(window, heads // kv_heads, kv_heads, width, next_power_of_2(width, 16), query_block, 32 if small else 64),
        num_stages=2 if small else 3,
    )
    return out
