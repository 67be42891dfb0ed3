"""Runs the indexer's scoring and top-k operations over a batch, on any device.

The scores of all tokens against a long context would take gigabytes. They are therefore computed in slabs of tokens,
each as large as the workspace allows, and each slab's top-k is taken before the next slab is scored.

There are two ways to score, which select the same entries:

* The paged path reads keys through the page table. Decodes always take it.
* The gathered path first dequantizes the keys of a group of prefills into one contiguous buffer.
"""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import TILE_TOKENS, GatherGroup
from rorqual.ops.indexer.reference import IndexerParams, gather_keys, score_gathered, score_paged
from rorqual.ops.topk import ROW_ALIGNMENT, CandidateBlocks, Scores, score_blocks, topk
from rorqual.sizes import round_up

# A gather group may always hold this many keys, so that many short prefills can share one.
_MIN_GATHER_CAPACITY = 2**18


def score_row_len(max_seq_len: int, compress_ratio: int) -> int:
    """Returns the number of floats that one token's scores take in the workspace."""
    max_keys = max_seq_len // compress_ratio
    return round_up(max(max_keys, 1), ROW_ALIGNMENT)


def max_gathered_keys(max_seq_len: int, compress_ratio: int) -> int:
    """Returns the maximum number of keys in one gather group. It is enough for a sequence of `max_seq_len` tokens."""
    return max(max_seq_len // compress_ratio, _MIN_GATHER_CAPACITY)


def indexer_topk(
    q: Tensor,
    head_weights: Tensor,
    indexer: IndexerParams,
    batch: Batch,
    candidates: CandidateBlocks | None = None,
    candidates_out: CandidateBlocks | None = None,
) -> Tensor:
    """Scores the compressed entries that each token can see, and selects the `top_k` best.

    Args:
        q: [num_tokens, num_heads, head_dim], from `prepare_indexer_queries`.
        head_weights: [num_tokens, num_heads] float32, from `prepare_indexer_queries`.
        indexer: The layer's indexer.
        batch: The step's tokens.
        candidates: If this is given, only the entries in each token's candidate blocks are scored.
        candidates_out: If this is given, it receives each token's best blocks, for the indexers of later layers. It
            cannot be combined with `candidates`.

    Returns:
        [num_tokens, top_k] int32: the indices of the selected entries in ascending order, padded with -1.
    """
    num_tokens = len(q)
    topk_indices = torch.empty(num_tokens, indexer.top_k, dtype=torch.int32, device=q.device)
    num_keys = batch.count_visible_entries(indexer.compress_ratio)
    max_seq_len = batch.descriptor.max_seq_len
    row_len = score_row_len(max_seq_len, indexer.compress_ratio)

    # In a short context the candidates include every entry. Ignoring them then lets a tile's tokens share their keys.
    if candidates is not None and candidates.max_candidates >= max_seq_len // indexer.compress_ratio:
        candidates = None
    if candidates is not None:
        row_len = round_up(candidates.max_candidates, ROW_ALIGNMENT)

    # A context-parallel shard may end with padding, which is not scored.
    metadata = batch.descriptor.host_metadata
    num_real_tokens = num_tokens if metadata is None else int(metadata.query_lens.sum())
    if num_real_tokens < num_tokens:
        topk_indices[num_real_tokens:] = -1

    # With candidate blocks, each token has different keys, as in a decode, so gathering would not help.
    groups = _plan_gather_groups(indexer, batch) if candidates is None else []
    num_paged_tokens = groups[0].tokens.start if groups else num_real_tokens

    slab_len = _choose_slab_len(len(batch.workspace), row_len, num_real_tokens)
    for slab_start in range(0, num_real_tokens, slab_len):
        slab_end = min(slab_start + slab_len, num_real_tokens)
        scores = Scores.allocate_maxima(batch.workspace[: (slab_end - slab_start) * row_len].view(-1, row_len))

        has_maxima = True
        if slab_start < num_paged_tokens:
            paged_scores = scores.slice_rows(0, num_paged_tokens - slab_start)
            has_maxima &= score_paged(paged_scores, q, head_weights, candidates, indexer, batch, slab_start)

        for group in groups:
            start = max(slab_start, group.tokens.start)
            end = min(slab_end, group.tokens.stop)
            if start >= end:
                continue
            # A group that began in an earlier slab reuses the keys that were gathered then.
            if start == group.tokens.start:
                gathered_keys = gather_keys(q, group, indexer, batch)
            has_maxima &= score_gathered(
                scores.slice_rows(start - slab_start, end - slab_start),
                q[start:end],
                head_weights[start:end],
                group.key_starts[start - group.tokens.start :],
                num_keys[start:end],
                gathered_keys,
                indexer.top_k,
            )

        scores = scores._replace(has_maxima=has_maxima)
        slab_num_keys = num_keys[slab_start:slab_end]
        slab_candidates = None if candidates is None else candidates.slice_tokens(slab_start, slab_end)
        topk(scores, slab_num_keys, topk_indices[slab_start:slab_end], slab_candidates)
        if candidates_out is not None:
            block_scores, num_blocks = score_blocks(scores, slab_num_keys, candidates_out.block_size)
            topk(block_scores, num_blocks, candidates_out.block_indices[slab_start:slab_end])

        del scores  # The next slab's maxima reuse the memory.

    return topk_indices


def _plan_gather_groups(indexer: IndexerParams, batch: Batch) -> list[GatherGroup]:
    """Returns the groups of prefills that take the gathered path. The tokens before them take the paged path."""
    descriptor = batch.descriptor
    if not descriptor.use_gathered_indexer or descriptor.host_metadata is None:
        return []
    max_keys = max_gathered_keys(descriptor.max_seq_len, indexer.compress_ratio)
    device = batch.positions.device
    return descriptor.host_metadata.plan_gather_groups(indexer.compress_ratio, indexer.top_k, max_keys, device)


def _choose_slab_len(workspace_floats: int, row_len: int, num_tokens: int) -> int:
    """Returns the number of tokens to score at a time. If there are several slabs, it is a whole number of tiles."""
    slab_len = workspace_floats // row_len
    if TILE_TOKENS < slab_len < num_tokens:
        slab_len -= slab_len % TILE_TOKENS
    return slab_len
