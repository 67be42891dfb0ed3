"""Checks n-gram drafts against a brute-force search."""

import random

import pytest
import torch

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.ngram import NgramParams, ngram_propose
from rorqual.ops.sampling import NO_TOKEN
from rorqual.sizes import cdiv
from tests.support.driving import DEVICE

TOKENS_PER_PAGE = 8
TOKEN_REGION = CacheRegion(
    first_record=0,
    ring_len=0,
    records_per_page=TOKENS_PER_PAGE,
    data_offset=0,
    data_bytes=4,
    scale_offset=0,
    scale_bytes=0,
    format=RecordFormat.TOKEN_ID,
)


@pytest.fixture(params=["reference", "kernel"])
def propose(request):
    reference = ngram_propose.__wrapped__
    if request.param == "reference":
        return reference
    request.getfixturevalue("kernels")
    return find_launcher(reference)


def propose_by_brute_force(token_ids, num_draft_tokens, params):
    max_match_len = min(params.prompt_lookup_max, len(token_ids) - 1)
    for match_len in range(max_match_len, params.prompt_lookup_min - 1, -1):
        for end in range(len(token_ids) - 1, match_len - 1, -1):
            if token_ids[end - match_len : end] == token_ids[-match_len:]:
                return (token_ids[end:] * num_draft_tokens)[:num_draft_tokens]
    return [NO_TOKEN] * num_draft_tokens


def build_batch(sequences):
    """Returns a batch of each sequence's last token, with its earlier tokens cached. An empty sequence is padding."""
    num_seqs = len(sequences)
    pages_per_seq = cdiv(max(map(len, sequences)), TOKENS_PER_PAGE)
    page_ids = torch.randperm(num_seqs * pages_per_seq, generator=torch.Generator().manual_seed(0))
    page_table = page_ids.int().view(num_seqs, pages_per_seq)
    pages = torch.ones(len(page_ids), TOKENS_PER_PAGE, dtype=torch.int32)
    for seq_idx, token_ids in enumerate(sequences):
        cached_ids = torch.tensor(token_ids[:-1], dtype=torch.int32)
        positions = torch.arange(len(cached_ids))
        pages[page_table[seq_idx, positions // TOKENS_PER_PAGE], positions % TOKENS_PER_PAGE] = cached_ids

    last_token_ids = [token_ids[-1] if token_ids else 0 for token_ids in sequences]
    last_positions = [len(token_ids) - 1 for token_ids in sequences]
    arange = torch.arange(num_seqs + 1, dtype=torch.int32, device=DEVICE)
    zeros = torch.zeros(num_seqs, dtype=torch.int32, device=DEVICE)
    return Batch(
        token_ids=torch.tensor(last_token_ids, dtype=torch.int32, device=DEVICE),
        positions=torch.tensor(last_positions, dtype=torch.int32, device=DEVICE),
        seq_indices=arange[:-1],
        tokens_before=zeros,
        tokens_after=zeros,
        window_start=zeros,
        needed_from=zeros,
        is_replayed=zeros,
        next_token_ids=zeros,
        unsharded_indices=arange[:-1],
        tile_indices=arange[:-1],
        tile_starts=arange,
        engram_rows=None,
        descriptor=BatchDescriptor(max_seq_len=pages_per_seq * TOKENS_PER_PAGE, max_query_len=1),
        pages=pages.view(torch.uint8).to(DEVICE),
        page_table=page_table.to(DEVICE),
        workspace=torch.empty(0, device=DEVICE),
    )


@pytest.mark.parametrize(("lookup_min", "lookup_max", "num_drafts"), [(1, 3, 4), (2, 5, 3), (4, 4, 1)])
def test_the_latest_of_the_longest_matches_is_continued(propose, lookup_min, lookup_max, num_drafts):
    rng = random.Random(0)
    sequences = []
    for _ in range(24):
        vocab_size = rng.choice([2, 4, 30])
        sequences.append(rng.choices(range(vocab_size), k=rng.randint(1, 40)))
    # In this sequence the longest match is more than one of the kernel's blocks away, and a shorter one is near.
    sequences.append([1, 2, 3, 4, 5, 6] + [0] * 9000 + [9, 4, 5, 7, 1, 2, 3, 4, 5])
    sequences += [[7], []]

    params = NgramParams(
        token_region=TOKEN_REGION,
        prompt_lookup_min=lookup_min,
        prompt_lookup_max=lookup_max,
    )
    batch = build_batch(sequences)
    draft_ids = propose(batch.token_ids, num_drafts, params, batch)
    assert draft_ids.tolist() == [propose_by_brute_force(token_ids, num_drafts, params) for token_ids in sequences]
