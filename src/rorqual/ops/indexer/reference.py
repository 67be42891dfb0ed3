"""Scores the compressed entries that each query can see, and picks the best."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS, GatherGroup
from rorqual.heartbeat import record_progress
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import dequantize_fp4, exponents_to_scales, quantize_fp4
from rorqual.ops.kv_records import decode_records, hadamard_transform, read_records
from rorqual.ops.rope import apply_rope

# e4m3 holds 2^6 times any e2m1 value, and holds it exactly for scales down to 2^-14 of the largest. So a vector of
# FP4 groups fits one FP8 vector with one scale, and scoring can use FP8 tensor cores.
FP4_IN_FP8_SHIFT = 6
_KEYS_AT_ONCE = 4096


class IndexerParams(NamedTuple):
    key_region: CacheRegion
    compress_ratio: int  # tokens per key
    top_k: int
    use_hadamard: bool  # keys and queries pass through the Hadamard transform


class CandidateBlocks(NamedTuple):
    """For each token, the blocks of entries to which later indexers are confined."""

    block_indices: Tensor  # int32 [T, count], ascending, then -1. The last is that of the newest entry
    block_size: int  # entries in a block

    def count_candidates(self, visible: Tensor) -> Tensor:
        """How many entries the blocks hold. Only the newest can be part full."""
        return visible.minimum(
            (self.block_indices.shape[1] - 1) * self.block_size + (visible - 1) % self.block_size + 1
        )

    def to_entry_indices(self, candidates: Tensor) -> Tensor:
        """[T, n] places among the candidates, or -1."""
        blocks = self.block_indices.gather(
            1, (candidates // self.block_size).clamp(0, self.block_indices.shape[1] - 1).long()
        )
        return (blocks * self.block_size + candidates % self.block_size).where(candidates >= 0, -1)


@operation
def prepare_indexer_queries(
    queries: Tensor, weights: Tensor, turn: Tensor, indexer: IndexerParams
) -> tuple[Tensor, Tensor]:
    """Rotates queries [T, heads, width]. For packed keys it also rounds them to FP4, held in e4m3 with the scale in
    the head's weight [T, heads]."""
    dtype, (_, heads, width) = queries.dtype, queries.shape
    weights = (weights.to(dtype).float() * (heads * width) ** -0.5).to(dtype).float()
    queries = apply_rope(queries, turn)
    if indexer.key_region.format == RecordFormat.PLAIN:
        return queries, weights
    codes, exponents = quantize_fp4(hadamard_transform(queries) if indexer.use_hadamard else queries)
    largest = exponents_to_scales(exponents.amax(-1))
    values = dequantize_fp4(codes, exponents) / largest[..., None] * 2.0**FP4_IN_FP8_SHIFT
    return values.to(torch.float8_e4m3fn), weights * (largest * 2.0**-FP4_IN_FP8_SHIFT)


@operation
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
    """Fills a row of `scores` for each token from `offset`: its first `counts` columns, if they outnumber the picks."""
    region = indexer.key_region
    for tile in batch.tiles:
        own = range(max(tile.tokens.start, offset), min(tile.tokens.stop, offset + len(scores)))
        step = TILE_TOKENS if pool is None else 1  # in a pool, each token has its own keys
        for tokens in (slice(first, min(first + step, own.stop)) for first in own[::step]):
            count = int(counts[tokens.stop - 1])
            for start in range(0, count if count > indexer.top_k else 0, _KEYS_AT_ONCE):
                entries = torch.arange(start, min(start + _KEYS_AT_ONCE, count), device=scores.device)
                if pool is not None:
                    entries = CandidateBlocks(pool.block_indices[tokens], pool.block_size).to_entry_indices(
                        entries[None]
                    )[0]
                keys = decode_records(read_records(batch, region, tile.seq_idx, entries), 0, region, queries.dtype)
                target = scores[tokens.start - offset : tokens.stop - offset, start : start + len(entries)]
                target.copy_(_score_keys(queries[tokens], weights[tokens], keys))


def _score_keys(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    record_progress()
    return (queries.float() @ keys.T).relu_().mul_(weights[..., None]).sum(1)


@operation
def gather_keys(queries: Tensor, run: GatherGroup, indexer: IndexerParams, batch: Batch) -> tuple[Tensor, Tensor]:
    """The run's keys end to end, in the queries' type, and a float32 scale for each. Some arbitrary ones follow."""
    keys = queries.new_zeros(run.num_keys + TILE_TOKENS, queries.shape[2], dtype=torch.float32)
    scales, region = keys.new_ones(len(keys)), indexer.key_region
    for row, (start, stop) in zip(run.seq_indices.tolist(), pairwise(run.cu_num_keys.tolist()), strict=True):
        if stop > start:
            records = read_records(batch, region, row, torch.arange(stop - start, device=keys.device))
            keys[start:stop] = decode_records(records, 0, region, queries.dtype)
            if region.scale_bytes:
                scales[start:stop] = (
                    exponents_to_scales(records[:, region.data_bytes :].amax(1)) * 2.0**-FP4_IN_FP8_SHIFT
                )
    return (keys / scales[:, None]).to(queries.dtype), scales


@operation
def score_gathered(
    scores: Tensor,
    queries: Tensor,
    weights: Tensor,
    starts: Tensor,
    counts: Tensor,
    keys: tuple[Tensor, Tensor],
    picks: int,
) -> None:
    """As `score_entries`, where a token's keys are the `counts` from its `starts`."""
    scored = (counts > picks).nonzero()[:, 0]
    for start in starts[scored].unique().tolist():
        for tokens in scored[starts[scored] == start].split(TILE_TOKENS):
            count = int(counts[tokens].max())
            for first in range(0, count, _KEYS_AT_ONCE):
                entries = slice(start + first, start + min(first + _KEYS_AT_ONCE, count))
                values = keys[0][entries].float() * keys[1][entries, None]
                scores[tokens, first : first + len(values)] = _score_keys(
                    queries.view(torch.uint8)[tokens].view(queries.dtype), weights[tokens], values
                )
