"""The reference implementation of the compressor.

A sequence is divided into groups of `compress_ratio` tokens. The token that completes a group produces the group's
compressed entry, which is a weighted mean of the group's values. The weights are a softmax over the group's gates,
taken separately for each channel. The entry is then normalized, rotated by RoPE, quantized and cached.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import encode_records, hadamard_transform, read_records, write_records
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
def compress(projected: Tensor, compressor: CompressorParams, cos_sin: Tensor, batch: Batch) -> Tensor:
    """Writes a compressed entry to the cache for each token that completes a group.

    Args:
        projected: [num_tokens, num_columns]. Each token's projection, which must be float32 if it is to be pooled.
        compressor: The compressor to run.
        cos_sin: [num_tokens, rope_dim // 2, 2] float32. An entry is rotated to its group's first position, so each
            row is for the position `compress_ratio - 1` before its token.
        batch: The step's tokens, unsharded.

    Returns:
        [num_tokens, head_dim] in `compressor.dtype`: the normalized entries before RoPE. The row of a token that does
        not complete a group is zero.
    """
    compress_ratio = compressor.compress_ratio
    head_dim = len(compressor.norm.weight)
    rope_dim = 2 * cos_sin.shape[1]
    out = projected.new_zeros(len(projected), head_dim, dtype=compressor.dtype)

    completes_group = (batch.positions >= 0) & (batch.positions % compress_ratio == compress_ratio - 1)
    last_tokens = completes_group.nonzero()[:, 0]
    if not len(last_tokens):
        return out

    if compressor.pooling is None:
        pooled = projected[last_tokens]
    else:
        pooled = _gated_pool(projected, compressor.pooling, last_tokens, batch)
    out[last_tokens] = apply_rms_norm(pooled.to(compressor.dtype), compressor.norm)

    entries = apply_rope(out[last_tokens], cos_sin[last_tokens])
    if compressor.use_hadamard:
        entries = hadamard_transform(entries)
    records = encode_records(entries, rope_dim, compressor.entry_region)
    entry_indices = batch.positions[last_tokens] // compress_ratio
    write_records(batch, compressor.entry_region, batch.seq_indices[last_tokens], entry_indices, records)
    return out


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
