"""The reference implementation of the compressor.

A sequence is divided into groups of `compress_ratio` tokens. The token that completes a group produces the group's
compressed entry, which is a weighted mean of the group's values. The weights are a softmax over the group's gates,
taken separately for each channel. The entry is then normalized, rotated by RoPE, quantized and cached.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import encode_records, hadamard_transform, read_records, write_records, write_ring
from rorqual.ops.norm import RMSNorm, apply_rms_norm
from rorqual.ops.rope import apply_rope


class PoolingParams(NamedTuple):
    """Describes how a compressor pools the tokens of a group.

    A token's projection holds the compressor's values and then its gates, each of shape [num_halves, head_dim].
    `num_halves` is 1, or 2 for an overlapping compressor. An overlapping entry pools twice as many tokens: it takes the
    first half from the tokens of the previous group, and the second half from the tokens of its own group.
    """

    # A ring of the latest tokens' float32 projections, which serves groups that began in an earlier chunk.
    compressor_state: CacheRegion
    # The column of a token's projection at which this compressor's values start.
    first_column: int
    # [compress_ratio, num_halves, head_dim] float32. It is added to the gates, by a token's offset in its group.
    position_bias: Tensor


class CompressorParams(NamedTuple):
    """The weights and cache region of one compressor, which makes either attention's entries or the indexer's keys."""

    compress_ratio: int
    pooling: PoolingParams | None  # If it is None, the row of a group's last token is already the pooled vector.
    norm: RMSNorm
    entry_region: CacheRegion
    use_hadamard: bool  # If true, entries go through the Hadamard transform before they are quantized.
    dtype: torch.dtype  # The model's dtype, to which intermediate results are rounded.


@operation
def compress(
    projected: Tensor, compressors: Sequence[CompressorParams], cos_sin: Tensor, batch: Batch, out: Tensor | None = None
) -> None:
    """Writes each compressor's entry to the cache for each token that completes a group.

    If the compressors pool, the last projections of each chunk are then saved in the compressor state, for the entries
    that later chunks complete.

    Args:
        projected: [num_tokens, num_columns]. Each token's projection, which must be float32 if it is to be pooled.
        compressors: One or two compressors. They have the same ratio, dtype, state and number of halves.
        cos_sin: [num_tokens, rope_dim // 2, 2] float32. An entry is rotated to its group's first position, so each
            row is for the position `compress_ratio - 1` before its token.
        batch: The step's tokens, unsharded.
        out: [num_tokens, head_dim] in the model's dtype. If it is given, it receives the first compressor's normalized
            entries before RoPE. The row of a token that does not complete a group is zero.
    """
    compress_ratio = compressors[0].compress_ratio
    completes_group = (batch.positions >= 0) & (batch.positions % compress_ratio == compress_ratio - 1)
    last_tokens = completes_group.nonzero()[:, 0]
    if out is not None:
        out.zero_()
    if len(last_tokens):
        entries = [_write_entries(projected, compressor, cos_sin, last_tokens, batch) for compressor in compressors]
        if out is not None:
            out[last_tokens] = entries[0]

    pooling = compressors[0].pooling
    if pooling is not None:
        write_ring(projected.view(torch.uint8), pooling.compressor_state, batch)


def _write_entries(
    projected: Tensor, compressor: CompressorParams, cos_sin: Tensor, last_tokens: Tensor, batch: Batch
) -> Tensor:
    """Caches the entries of the groups that end at `last_tokens`, [num_entries] int64, and returns them before RoPE."""
    if compressor.pooling is None:
        pooled = projected[last_tokens]
    else:
        pooled = _gated_pool(projected, compressor.pooling, last_tokens, batch)
    normalized = apply_rms_norm(pooled.to(compressor.dtype), compressor.norm)

    entries = apply_rope(normalized, cos_sin[last_tokens])
    if compressor.use_hadamard:
        entries = hadamard_transform(entries)
    records = encode_records(entries, 2 * cos_sin.shape[1], compressor.entry_region)
    entry_indices = batch.positions[last_tokens] // compressor.compress_ratio
    write_records(batch, compressor.entry_region, batch.seq_indices[last_tokens], entry_indices, records)
    return normalized


def _gated_pool(projected: Tensor, pooling: PoolingParams, last_tokens: Tensor, batch: Batch) -> Tensor:
    """Pools the groups that end at `last_tokens`, [num_entries] int64, into [num_entries, head_dim] float32."""
    compress_ratio, num_halves, head_dim = pooling.position_bias.shape
    columns = slice(pooling.first_column, pooling.first_column + 2 * num_halves * head_dim)

    # An entry's sources are the tokens that it pools, oldest first.
    source_indices = torch.arange(num_halves * compress_ratio, device=last_tokens.device)
    distances = source_indices.flip(0)  # How far each source is before the group's last token.
    positions = batch.positions[last_tokens, None] - distances  # [num_entries, num_sources]

    # Sources in this chunk come from `projected`, and earlier ones from the compressor state.
    sources = projected[:, columns][(last_tokens[:, None] - distances).clamp_min(0)]
    in_state = distances > batch.tokens_before[last_tokens, None]
    seq_indices = batch.seq_indices[last_tokens, None].expand_as(in_state)
    state_records = read_records(batch, pooling.compressor_state, seq_indices[in_state], positions[in_state])
    sources[in_state] = state_records.view(torch.float32)[:, columns]

    # Each source contributes one half of its values and gates.
    half_indices = source_indices // compress_ratio
    sources = sources.unflatten(2, (2, num_halves, head_dim)).transpose(2, 3)
    values, gates = sources[:, source_indices, half_indices].unbind(2)  # Each is [num_entries, num_sources, head_dim].

    # The first group of a sequence has no previous group to overlap with.
    exists = positions[..., None] >= 0
    gates = (gates + pooling.position_bias[source_indices % compress_ratio, half_indices]).where(exists, -torch.inf)
    pooled: Tensor = (gates.softmax(1) * values.where(exists, 0)).sum(1)
    return pooled
