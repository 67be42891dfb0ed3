"""Drafts by looking a sequence's last few tokens up in its own past."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import Region
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import read_records
from rorqual.ops.sampling import NO_TOKEN


class Ngram(NamedTuple):
    tokens: Region  # the ids before each token of the batch
    shortest: int
    longest: int
    drafts: int


@operation
def continue_repeats(token_ids: Tensor, ngram: Ngram, batch: Batch) -> Tensor:
    """int32 [T, drafts]: what followed the latest of the longest earlier matches, or NO_TOKEN.

    A continuation that reaches the present starts over, as the text would if it went on repeating.
    """
    drafts = torch.full((len(token_ids), ngram.drafts), NO_TOKEN, dtype=torch.int32)
    for tile in batch.tiles:
        past = read_records(batch, ngram.tokens, tile.row, torch.arange(tile.position, device=token_ids.device))
        tokens = torch.cat((past.view(torch.int32)[:, 0], token_ids[tile.tokens])).cpu().numpy()
        ends, length = np.arange(tile.position), 0
        while length < min(ngram.longest, tile.position):
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        if length >= ngram.shortest:
            drafts[tile.tokens] = torch.from_numpy(np.resize(tokens[ends[-1] + 1 :], ngram.drafts))
    return drafts.to(token_ids.device)
