"""Reference implementations of Llama's attention.

A token's cached record is [2, num_kv_heads, head_dim] in the model's dtype: its keys, and then its values.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rorqual.batch.batch import Batch
from rorqual.heartbeat import record_progress
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import get_region_views
from rorqual.sizes import cdiv


@operation
def rope_and_cache(qkv: Tensor, num_heads: int, cos_sin: Tensor, region: CacheRegion, batch: Batch) -> None:
    """Applies RoPE to the queries and keys in place, and writes the keys and values to the cache.

    This is the GPT-NeoX style of RoPE, which pairs channel `i` with channel `i + head_dim // 2`.

    Args:
        qkv: [num_tokens, num_heads + 2 * num_kv_heads, head_dim] in the model's dtype.
        num_heads: The number of query heads.
        cos_sin: [num_tokens, head_dim // 2, 2] float32.
        region: The layer's KV cache.
        batch: The step's tokens.
    """
    num_kv_heads = (qkv.shape[1] - num_heads) // 2
    qk = qkv[:, : num_heads + num_kv_heads]
    cos, sin = cos_sin[:, None].unbind(-1)
    x1, x2 = qk.float().chunk(2, -1)
    qk.copy_(torch.cat((x1 * cos - x2 * sin, x1 * sin + x2 * cos), -1))

    real_tokens = batch.non_padding
    records = batch.positions[real_tokens] + region.first_record
    page_ids = batch.page_table[batch.seq_indices[real_tokens], records // region.records_per_page]
    slots = records % region.records_per_page
    data, _ = get_region_views(batch.pages, region)
    data.view(qkv.dtype)[page_ids, slots] = qkv[real_tokens, num_heads:].flatten(1)


@operation
def paged_attention(q: Tensor, sliding_window: int, region: CacheRegion, batch: Batch) -> Tensor:
    """Computes causal attention over the cache, which must already hold the keys and values of this step's tokens.

    Args:
        q: [num_tokens, num_heads, head_dim] in the model's dtype, with RoPE applied.
        sliding_window: A query attends to its own token and to the `sliding_window - 1` tokens before it.
        region: The layer's KV cache.
        batch: The step's tokens.

    Returns:
        A tensor with the shape and dtype of `q`.
    """
    _, num_heads, head_dim = q.shape
    data, _ = get_region_views(batch.pages, region)
    kv_cache = data.view(q.dtype)  # [num_pages, records_per_page, 2 * num_kv_heads * head_dim]
    num_kv_heads = kv_cache.shape[2] // (2 * head_dim)
    queries_per_kv = num_heads // num_kv_heads
    first_column = region.first_record // region.records_per_page  # The region's first column of the page table.

    # The query heads that share a KV head are treated as more queries of that head. Both views are
    # [1, num_kv_heads, num_tokens, queries_per_kv, head_dim].
    out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
    grouped_q = q.unflatten(1, (num_kv_heads, -1)).transpose(0, 1)[None]
    grouped_out = out.unflatten(1, (num_kv_heads, -1)).transpose(0, 1)[None]

    for tile in batch.tiles:
        record_progress()
        start = max(tile.first_position - sliding_window + 1, 0)
        end = tile.end_position
        num_pages = cdiv(end, region.records_per_page)
        page_ids = batch.page_table[tile.seq_idx, first_column : first_column + num_pages]
        kv = kv_cache.index_select(0, page_ids).view(1, -1, 2, num_kv_heads, head_dim)[:, start:end]
        k, v = kv.permute(2, 0, 3, 1, 4)  # Each is [1, num_kv_heads, num_keys, head_dim].

        mask = None  # A tile of one token attends to every key from `start` to `end`.
        if end - tile.first_position > 1:
            query_positions = batch.positions[tile.tokens].repeat_interleave(queries_per_kv)
            distances = query_positions[:, None] - torch.arange(start, end, device=out.device)
            mask = (distances >= 0) & (distances < sliding_window)

        tile_out = scaled_dot_product_attention(grouped_q[:, :, tile.tokens].flatten(2, 3), k, v, mask)
        grouped_out[:, :, tile.tokens] = tile_out.unflatten(2, (-1, queries_per_kv))
    return out
