"""Runs the indexer's scoring and top-k operations over a batch, on any device."""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS
from rorqual.ops.indexer.reference import CandidateBlocks, IndexerParams, gather_keys, score_gathered, score_paged
from rorqual.ops.topk import score_blocks, topk
from rorqual.sizes import round_up

_MIN_GATHER_CAPACITY = 2**18  # at once, or as many as one sequence has


def score_row_len(max_length: int, ratio: int) -> int:
    return round_up(max_length // ratio or 1, 16)


def max_gathered_keys(max_length: int, ratio: int) -> int:
    return max(max_length // ratio, _MIN_GATHER_CAPACITY)


def indexer_topk(
    queries: Tensor,
    weights: Tensor,
    indexer: IndexerParams,
    batch: Batch,
    candidates: CandidateBlocks | None = None,
    candidates_out: CandidateBlocks | None = None,
) -> Tensor:
    """What `prepare_queries` gives -> int32 [T, picks], ascending, then -1.

    It scores only the entries `within` one pool, or all of them, and can then `fill` another.
    """
    picks = torch.empty(len(queries), indexer.top_k, dtype=torch.int32, device=queries.device)
    counts, (max_length, _, _, spans, gathers) = batch.count_visible_entries(indexer.compress_ratio), batch.descriptor
    width = score_row_len(max_length, indexer.compress_ratio)
    if (
        candidates is not None
        and candidates.block_indices.shape[1] * candidates.block_size >= max_length // indexer.compress_ratio
    ):
        candidates = None  # it holds every entry, and a tile's tokens can then share their keys
    if candidates is not None:
        counts, width = (
            candidates.count_candidates(counts),
            round_up(candidates.block_indices.shape[1] * candidates.block_size, 16),
        )
    real = len(queries) if spans is None else int(spans.query_lens.sum())  # a context rank's padding follows
    if real < len(queries):
        picks[real:] = -1
    runs = []
    if gathers and spans is not None and candidates is None:  # in a pool each token has its own keys, as a decode does
        runs = spans.plan_gather_groups(
            indexer.compress_ratio, indexer.top_k, max_gathered_keys(max_length, indexer.compress_ratio), queries.device
        )
    paged = runs[0].tokens.start if runs else real  # the tokens before the first run

    step = len(batch.workspace) // width  # as many tokens at a time as the workspace holds
    step -= step % TILE_TOKENS if TILE_TOKENS < step < real else 0
    for first in range(0, real, step):
        slab = slice(first, min(first + step, real))
        scores = batch.workspace[: (slab.stop - first) * width].view(-1, width)
        if first < paged:
            score_paged(scores[: paged - first], queries, weights, counts, candidates, indexer, batch, first)
        for run in (run for run in runs if run.tokens.start < slab.stop and run.tokens.stop > first):
            if run.tokens.start >= first:  # otherwise the slab before has gathered them
                keys = gather_keys(queries, run, indexer, batch)
            own = slice(max(first, run.tokens.start), min(slab.stop, run.tokens.stop))
            rows, starts = scores[own.start - first : own.stop - first], run.key_starts[own.start - run.tokens.start :]
            score_gathered(rows, queries[own], weights[own], starts, counts[own], keys, indexer.top_k)
        topk(scores, counts[slab], picks[slab])
        if candidates_out is not None:
            topk(*score_blocks(scores, counts[slab], candidates_out.block_size), candidates_out.block_indices[slab])
    return picks if candidates is None else candidates.to_entry_indices(picks)
