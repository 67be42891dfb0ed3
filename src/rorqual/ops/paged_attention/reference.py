"""Llama's attention. A cached record is one token's keys, then its values, for all KV heads."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rorqual.batch.batch import Batch
from rorqual.heartbeat import record_progress
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import get_region_views


@operation
def rope_and_cache(projected: Tensor, heads: int, turn: Tensor, region: CacheRegion, batch: Batch) -> None:
    """Rotates the queries and keys of [T, heads + 2 KV heads, width] in place, and caches the keys and values."""
    turning = projected[:, : (projected.shape[1] + heads) // 2]
    cos, sin = turn[:, None].unbind(-1)
    first, second = turning.float().chunk(2, -1)
    turning.copy_(torch.cat((first * cos - second * sin, first * sin + second * cos), -1))
    numbers = batch.positions[batch.non_padding] + region.first_record
    pages = batch.page_table[batch.seq_indices[batch.non_padding], numbers // region.records_per_page]
    cache = get_region_views(batch.pages, region)[0].view(projected.dtype)
    cache[pages, numbers % region.records_per_page] = projected[batch.non_padding, heads:].flatten(1)


@operation
def paged_attention(queries: Tensor, window: int, region: CacheRegion, batch: Batch) -> Tensor:
    """[T, heads, width] -> the same. A query sees itself and the `window - 1` tokens before it."""
    _, heads, width = queries.shape
    cache = get_region_views(batch.pages, region)[0].view(queries.dtype)
    kv_heads = cache.shape[2] // (2 * width)
    out = torch.zeros(queries.shape, dtype=queries.dtype, device=queries.device)
    # The heads that share a KV head act as further queries of it: [1, KV heads, T, group, width].
    grouped, grouped_out = (x.unflatten(1, (kv_heads, -1)).transpose(0, 1)[None] for x in (queries, out))
    first_entry = region.first_record // region.records_per_page
    for tile in batch.tiles:
        record_progress()
        first, end = max(tile.first_position - window + 1, 0), tile.end_position
        pages = batch.page_table[tile.seq_idx, first_entry : first_entry + -(-end // region.records_per_page)]
        cached = cache.index_select(0, pages).view(1, -1, 2, kv_heads, width)[:, first:end]
        keys, values = cached.permute(2, 0, 3, 1, 4)
        seen = None
        if end - tile.first_position > 1:
            own = batch.positions[tile.tokens].repeat_interleave(heads // kv_heads)
            back = own[:, None] - torch.arange(first, end, device=out.device)
            seen = (back >= 0) & (back < window)
        attended = scaled_dot_product_attention(grouped[:, :, tile.tokens].flatten(2, 3), keys, values, seen)
        grouped_out[:, :, tile.tokens] = attended.unflatten(2, (-1, heads // kv_heads))
    return out
