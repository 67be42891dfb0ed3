"""DeepSeek's attention: one softmax over a sliding window, compressed entries and a sink."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.heartbeat import record_progress
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import decode_records, read_records
from rorqual.ops.norm import inverse_rms
from rorqual.ops.rope import apply_rope


class SparseAttentionParams(NamedTuple):
    sinks: Tensor  # float32 [heads]: a logit with no value
    q_norm_eps: float | None  # of the queries' norm, if they have one
    sliding_window: int
    window_region: CacheRegion
    compress_ratio: int  # tokens per entry; 0 if there are none
    entry_region: CacheRegion | None
    is_causal: bool = True  # otherwise every token of a chunk sees what its last one sees


@operation
def sparse_attention(
    queries: Tensor, fresh: Tensor, picks: Tensor | None, turn: Tensor, layer: SparseAttentionParams, batch: Batch
) -> Tensor:
    """Normalises and rotates raw queries [T, heads, width], attends, and rotates the result back.

    `fresh` holds the whole batch's window records, not yet in the ring. Without `picks` a query takes every
    entry that it can see.
    """
    dtype, device, rotary = queries.dtype, queries.device, 2 * turn.shape[1]
    out = torch.zeros(queries.shape, dtype=dtype, device=device)
    for tile in batch.tiles:
        record_progress()
        positions, ahead = batch.positions[tile.tokens, None], 0
        if not layer.is_causal:
            positions, ahead = (
                positions + batch.tokens_after[tile.tokens, None],
                int(batch.tokens_after[tile.tokens.stop - 1]),
            )
        first, chunk_start = (
            max(int(positions[0]) - layer.sliding_window + 1, tile.window_start),
            tile.first_position - tile.tokens_before,
        )
        window = torch.arange(first, tile.end_position + ahead, device=device)
        in_ring = max(chunk_start - first, 0)
        earlier = read_records(batch, layer.window_region, tile.seq_idx, window[:in_ring])
        own = fresh[: tile.last_unsharded_idx + 1 + ahead][in_ring - len(window) :]
        parts = [(earlier, layer.window_region), (own, layer.window_region)]
        seen = (window <= positions) & (window > positions - layer.sliding_window)
        if layer.entry_region is not None:
            if picks is None:
                entries = torch.arange(tile.end_position // layer.compress_ratio, device=device)
                chosen = entries < (positions + 1) // layer.compress_ratio
            else:
                entries, columns = picks[tile.tokens].unique(return_inverse=True)
                chosen = torch.zeros(len(positions), len(entries), dtype=torch.bool, device=device)
                chosen, entries = chosen.scatter_(1, columns, True)[:, entries >= 0], entries[entries >= 0]
            parts.append((read_records(batch, layer.entry_region, tile.seq_idx, entries), layer.entry_region))
            seen = torch.cat((seen, chosen), 1)
        keys = torch.cat([decode_records(part, rotary, region, dtype) for part, region in parts if len(part)])

        # The query's norm has no weight, so it can scale the logits instead, which saves a rounding.
        raw = queries[tile.tokens]
        factor = (1 if layer.q_norm_eps is None else inverse_rms(raw, layer.q_norm_eps)) * keys.shape[1] ** -0.5
        logits = (apply_rope(raw, turn[tile.tokens]).float() @ keys.T * factor).where(seen[:, None], -torch.inf)
        peak = logits.amax(-1, keepdim=True)
        weights = (logits - peak).exp()
        total = weights.sum(-1, keepdim=True) + (layer.sinks[:, None] - peak).exp()
        attended = (weights.to(dtype).float() @ keys / total).to(dtype)
        out[tile.tokens] = apply_rope(attended, turn[tile.tokens], inverse=True)
    return out
