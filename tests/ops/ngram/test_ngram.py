import random

import pytest
import torch

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.common import dispatch
from rorqual.ops.ngram import reference as ngram
from tests.support.driving import DEVICE

PER_PAGE = 8


def expected(text, shortest, longest, drafts):
    for length in range(min(longest, len(text) - 1), shortest - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return (text[end:] * drafts)[:drafts]
    return [-1] * drafts


@pytest.mark.parametrize("path", ["twin", "kernel"])
@pytest.mark.parametrize("sizes", [(1, 3, 4), (2, 5, 3), (4, 4, 1)])
def test_the_latest_of_the_longest_matches_is_continued(request, path, sizes):
    rng = random.Random(0)
    texts = [rng.choices(range(rng.choice([2, 4, 30])), k=rng.randint(1, 40)) for _ in range(24)]
    texts += [[1, 2, 3, 4, 5, 6, *[0] * 9000, 9, 4, 5, 7, 1, 2, 3, 4, 5], [7], []]  # a shorter match lies nearer
    width = -(-max(map(len, texts)) // PER_PAGE)
    table = torch.randperm(len(texts) * width, generator=torch.Generator().manual_seed(0)).int().view(len(texts), -1)
    pages = torch.ones(table.numel(), PER_PAGE, dtype=torch.int32)
    for row, text in enumerate(texts):
        at = torch.arange(len(text[:-1]))
        pages[table[row, at // PER_PAGE], at % PER_PAGE] = torch.tensor(text[:-1], dtype=torch.int32)
    newest, positions = torch.tensor([[(text or [0])[-1], len(text) - 1] for text in texts], device=DEVICE).int().T
    newest, counting = newest.contiguous(), torch.arange(len(texts) + 1, dtype=torch.int32, device=DEVICE)
    by_token = (
        newest,
        positions.contiguous(),
        counting[:-1],
        *[torch.zeros_like(newest)] * 6,
        counting[:-1],
        counting[:-1],
    )
    batch = Batch(
        *by_token, counting, None, BatchDescriptor(1, 1), pages.view(torch.uint8).to(DEVICE), table.to(DEVICE), newest
    )
    function = ngram.ngram_propose.__wrapped__
    if path == "kernel":
        request.getfixturevalue("kernels")
        function = dispatch.find_launcher(function)
    drafts = function(
        newest, ngram.NgramParams(CacheRegion(0, 0, PER_PAGE, 0, 4, 0, 0, RecordFormat.TOKEN_ID), *sizes), batch
    )
    assert drafts.tolist() == [expected(text, *sizes) for text in texts]
