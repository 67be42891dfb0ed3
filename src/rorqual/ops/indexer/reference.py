"""Scores the compressed entries that each query can see, and picks the best."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS, KeyRun
from rorqual.heartbeat import beat
from rorqual.kv_cache.region import Format, Region
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import decode_fp4, decode_scales, encode_fp4
from rorqual.ops.kv_records import decode_records, hadamard, read_records
from rorqual.ops.rope import rotate_tail
from rorqual.ops.topk import score_blocks, top_entries
from rorqual.sizes import round_up

# e4m3 holds 2^6 times any e2m1 value, and holds it exactly for scales down to 2^-14 of the largest. So a vector of
# FP4 groups fits one FP8 vector with one scale, and scoring can use FP8 tensor cores.
FP4_IN_FP8 = 6
_GATHERED_KEYS = 2**18  # at once, or as many as one sequence has
_KEYS_AT_ONCE = 4096


class Indexer(NamedTuple):
    keys: Region
    ratio: int  # tokens per key
    picks: int
    spread: bool  # keys and queries pass through the Hadamard transform


class Pool(NamedTuple):
    """For each token, the blocks of entries to which later indexers are confined."""

    blocks: Tensor  # int32 [T, count], ascending, then -1. The last is that of the newest entry
    size: int  # entries in a block

    def candidates(self, visible: Tensor) -> Tensor:
        """How many entries the blocks hold. Only the newest can be part full."""
        return visible.minimum((self.blocks.shape[1] - 1) * self.size + (visible - 1) % self.size + 1)

    def entries(self, candidates: Tensor) -> Tensor:
        """[T, n] places among the candidates, or -1."""
        blocks = self.blocks.gather(1, (candidates // self.size).clamp(0, self.blocks.shape[1] - 1).long())
        return (blocks * self.size + candidates % self.size).where(candidates >= 0, -1)


def score_width(max_length: int, ratio: int) -> int:
    return round_up(max_length // ratio or 1, 16)


def gathered_keys(max_length: int, ratio: int) -> int:
    return max(max_length // ratio, _GATHERED_KEYS)


def pick_entries(
    queries: Tensor,
    weights: Tensor,
    indexer: Indexer,
    batch: Batch,
    within: Pool | None = None,
    fill: Pool | None = None,
) -> Tensor:
    """What `prepare_queries` gives -> int32 [T, picks], ascending, then -1.

    It scores only the entries `within` one pool, or all of them, and can then `fill` another.
    """
    picks = torch.empty(len(queries), indexer.picks, dtype=torch.int32, device=queries.device)
    counts, (max_length, _, _, spans, gathers) = batch.visible(indexer.ratio), batch.outline
    width = score_width(max_length, indexer.ratio)
    if within is not None and within.blocks.shape[1] * within.size >= max_length // indexer.ratio:
        within = None  # it holds every entry, and a tile's tokens can then share their keys
    if within is not None:
        counts, width = within.candidates(counts), round_up(within.blocks.shape[1] * within.size, 16)
    real = len(queries) if spans is None else int(spans.sizes.sum())  # a context rank's padding follows
    if real < len(queries):
        picks[real:] = -1
    runs = []
    if gathers and spans is not None and within is None:  # in a pool each token has its own keys, as a decode does
        runs = spans.key_runs(indexer.ratio, indexer.picks, gathered_keys(max_length, indexer.ratio), queries.device)
    paged = runs[0].tokens.start if runs else real  # the tokens before the first run

    step = len(batch.workspace) // width  # as many tokens at a time as the workspace holds
    step -= step % TILE_TOKENS if TILE_TOKENS < step < real else 0
    for first in range(0, real, step):
        slab = slice(first, min(first + step, real))
        scores = batch.workspace[: (slab.stop - first) * width].view(-1, width)
        if first < paged:
            score_entries(scores[: paged - first], queries, weights, counts, within, indexer, batch, first)
        for run in (run for run in runs if run.tokens.start < slab.stop and run.tokens.stop > first):
            if run.tokens.start >= first:  # otherwise the slab before has gathered them
                keys = gather_keys(queries, run, indexer, batch)
            own = slice(max(first, run.tokens.start), min(slab.stop, run.tokens.stop))
            rows, starts = scores[own.start - first : own.stop - first], run.starts[own.start - run.tokens.start :]
            score_gathered(rows, queries[own], weights[own], starts, counts[own], keys, indexer.picks)
        top_entries(scores, counts[slab], picks[slab])
        if fill is not None:
            top_entries(*score_blocks(scores, counts[slab], fill.size), fill.blocks[slab])
    return picks if within is None else within.entries(picks)


@operation
def prepare_queries(queries: Tensor, weights: Tensor, turn: Tensor, indexer: Indexer) -> tuple[Tensor, Tensor]:
    """Rotates queries [T, heads, width]. For packed keys it also rounds them to FP4, held in e4m3 with the scale in
    the head's weight [T, heads]."""
    dtype, (_, heads, width) = queries.dtype, queries.shape
    weights = (weights.to(dtype).float() * (heads * width) ** -0.5).to(dtype).float()
    queries = rotate_tail(queries, turn)
    if indexer.keys.format == Format.PLAIN:
        return queries, weights
    codes, exponents = encode_fp4(hadamard(queries) if indexer.spread else queries)
    largest = decode_scales(exponents.amax(-1))
    values = decode_fp4(codes, exponents) / largest[..., None] * 2.0**FP4_IN_FP8
    return values.to(torch.float8_e4m3fn), weights * (largest * 2.0**-FP4_IN_FP8)


@operation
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
    """Fills a row of `scores` for each token from `offset`: its first `counts` columns, if they outnumber the picks."""
    region = indexer.keys
    for tile in batch.tiles:
        own = range(max(tile.tokens.start, offset), min(tile.tokens.stop, offset + len(scores)))
        step = TILE_TOKENS if pool is None else 1  # in a pool, each token has its own keys
        for tokens in (slice(first, min(first + step, own.stop)) for first in own[::step]):
            count = int(counts[tokens.stop - 1])
            for start in range(0, count if count > indexer.picks else 0, _KEYS_AT_ONCE):
                entries = torch.arange(start, min(start + _KEYS_AT_ONCE, count), device=scores.device)
                if pool is not None:
                    entries = Pool(pool.blocks[tokens], pool.size).entries(entries[None])[0]
                keys = decode_records(read_records(batch, region, tile.row, entries), 0, region, queries.dtype)
                target = scores[tokens.start - offset : tokens.stop - offset, start : start + len(entries)]
                target.copy_(_scored(queries[tokens], weights[tokens], keys))


def _scored(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    beat()
    return (queries.float() @ keys.T).relu_().mul_(weights[..., None]).sum(1)


@operation
def gather_keys(queries: Tensor, run: KeyRun, indexer: Indexer, batch: Batch) -> tuple[Tensor, Tensor]:
    """The run's keys end to end, in the queries' type, and a float32 scale for each. Some arbitrary ones follow."""
    keys = queries.new_zeros(run.total + TILE_TOKENS, queries.shape[2], dtype=torch.float32)
    scales, region = keys.new_ones(len(keys)), indexer.keys
    for row, (start, stop) in zip(run.rows.tolist(), pairwise(run.offsets.tolist()), strict=True):
        if stop > start:
            records = read_records(batch, region, row, torch.arange(stop - start, device=keys.device))
            keys[start:stop] = decode_records(records, 0, region, queries.dtype)
            if region.scale_bytes:
                scales[start:stop] = decode_scales(records[:, region.data_bytes :].amax(1)) * 2.0**-FP4_IN_FP8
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
                scores[tokens, first : first + len(values)] = _scored(
                    queries.view(torch.uint8)[tokens].view(queries.dtype), weights[tokens], values
                )
