"""The reference implementation of DeepSeek's sparse attention.

A query takes one softmax over three things: the keys of its sliding window, some compressed entries, and an attention
sink. All heads share the same keys, and each key is also its own value. The values therefore carry RoPE, which is
undone by rotating the output back by the query's position.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch, TokenTile
from rorqual.heartbeat import record_progress
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.kv_records import decode_records, read_records
from rorqual.ops.norm import inverse_rms
from rorqual.ops.rope import apply_rope


class SparseAttentionParams(NamedTuple):
    """The settings and cache regions of one attention layer."""

    # [num_heads] float32. A sink is a logit that adds to the softmax's denominator, and has no value.
    sinks: Tensor
    # The epsilon of the weightless RMS norm of each query head, or None if the queries are not normalized.
    q_norm_eps: float | None
    sliding_window: int
    window_region: CacheRegion
    # The number of tokens per compressed entry. If the layer has no entries, this is 0 and `entry_region` is None.
    compress_ratio: int
    entry_region: CacheRegion | None
    # If this is false, every token of a chunk attends to the same keys as the chunk's last token.
    is_causal: bool = True
    # The number of channels per scale if the output is quantized to FP8, or 0 if it is not.
    output_fp8_group_size: int = 0


@operation
def sparse_attention(
    q: Tensor,
    new_records: Tensor,
    topk_indices: Tensor | None,
    cos_sin: Tensor,
    layer: SparseAttentionParams,
    batch: Batch,
) -> Tensor | Fp8Activations:
    """Normalizes the queries and applies RoPE to them, computes attention, and applies inverse RoPE to the result.

    Args:
        q: [num_tokens, num_heads, head_dim] in the model's dtype, straight from the query projection.
        new_records: [num_unsharded_tokens, record_stride] uint8. The sliding-window records of this step's tokens, from
            all context-parallel ranks. They are not yet in the ring, which holds the records of earlier steps.
        topk_indices: [num_tokens, top_k] int32, padded with -1. The compressed entries that each token attends to. If
            this is None, a token attends to every entry that it can see.
        cos_sin: [num_tokens, rope_dim // 2, 2] float32.
        layer: The layer's settings.
        batch: The step's tokens.

    Returns:
        [num_tokens, num_heads * head_dim] in the dtype of `q`, or in FP8 if the layer asks for that.
    """
    rope_dim = 2 * cos_sin.shape[1]
    out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
    for tile in batch.tiles:
        record_progress()
        # The position of the newest key that each token attends to, as [tile_len, 1].
        newest_positions = batch.positions[tile.tokens, None]
        if not layer.is_causal:
            newest_positions = newest_positions + batch.tokens_after[tile.tokens, None]

        window_records, mask = _read_window(new_records, newest_positions, tile, layer, batch)
        sections = [(records, layer.window_region) for records in window_records]
        if layer.entry_region is not None:
            entry_indices, entry_mask = _find_entries(topk_indices, newest_positions, tile, layer.compress_ratio)
            entry_records = read_records(batch, layer.entry_region, tile.seq_idx, entry_indices)
            sections.append((entry_records, layer.entry_region))
            mask = torch.cat((mask, entry_mask), 1)

        keys = [decode_records(records, rope_dim, region, q.dtype) for records, region in sections if len(records)]
        out[tile.tokens] = _attend(q[tile.tokens], torch.cat(keys), mask, cos_sin[tile.tokens], layer)
    out = out.flatten(1)
    return Fp8Activations.quantize(out, layer.output_fp8_group_size) if layer.output_fp8_group_size else out


def _read_window(
    new_records: Tensor, newest_positions: Tensor, tile: TokenTile, layer: SparseAttentionParams, batch: Batch
) -> tuple[list[Tensor], Tensor]:
    """Reads the sliding-window records that any token of a tile attends to.

    Returns:
        The records, and a [tile_len, num_records] bool mask of the records that each token attends to. The records are
        in order of position, as two uint8 tensors: first from the ring, and then from this step.
    """
    num_later_tokens = 0 if layer.is_causal else int(batch.tokens_after[tile.tokens.stop - 1])
    start = max(int(newest_positions[0]) - layer.sliding_window + 1, tile.window_start)
    key_positions = torch.arange(start, tile.end_position + num_later_tokens, device=newest_positions.device)

    chunk_start = tile.first_position - tile.tokens_before
    num_in_ring = max(chunk_start - start, 0)
    ring_records = read_records(batch, layer.window_region, tile.seq_idx, key_positions[:num_in_ring])

    num_in_chunk = len(key_positions) - num_in_ring
    chunk_records = new_records[: tile.last_unsharded_idx + 1 + num_later_tokens][-num_in_chunk:]

    mask = (key_positions <= newest_positions) & (key_positions > newest_positions - layer.sliding_window)
    return [ring_records, chunk_records], mask


def _find_entries(
    topk_indices: Tensor | None, newest_positions: Tensor, tile: TokenTile, compress_ratio: int
) -> tuple[Tensor, Tensor]:
    """Finds the compressed entries that any token of a tile attends to.

    Returns:
        The entries' indices, [num_entries] int, and a [tile_len, num_entries] bool mask of each token's entries.
    """
    device = newest_positions.device
    if topk_indices is None:
        entry_indices = torch.arange(tile.end_position // compress_ratio, device=device)
        return entry_indices, entry_indices < (newest_positions + 1) // compress_ratio

    entry_indices, columns = topk_indices[tile.tokens].unique(return_inverse=True)
    mask = torch.zeros(len(newest_positions), len(entry_indices), dtype=torch.bool, device=device)
    mask.scatter_(1, columns, True)
    is_entry = entry_indices >= 0  # This removes the -1 with which the rows are padded.
    return entry_indices[is_entry], mask[:, is_entry]


def _attend(q: Tensor, keys: Tensor, mask: Tensor, cos_sin: Tensor, layer: SparseAttentionParams) -> Tensor:
    """Computes one tile's attention, in the shape and dtype of `q`.

    `keys` is [num_keys, head_dim] float32, and `mask` is [tile_len, num_keys] bool.
    """
    # The queries' norm has no weight, so it can scale the logits instead of the queries, which saves a rounding.
    logit_scale: Tensor | float = keys.shape[1] ** -0.5
    if layer.q_norm_eps is not None:
        logit_scale = inverse_rms(q, layer.q_norm_eps) * logit_scale
    logits = apply_rope(q, cos_sin).float() @ keys.T * logit_scale
    logits = logits.where(mask[:, None], -torch.inf)

    max_logit = logits.amax(-1, keepdim=True)
    probs = (logits - max_logit).exp()
    denominator = probs.sum(-1, keepdim=True) + (layer.sinks[:, None] - max_logit).exp()
    out = (probs.to(q.dtype).float() @ keys / denominator).to(q.dtype)
    return apply_rope(out, cos_sin, inverse=True)
