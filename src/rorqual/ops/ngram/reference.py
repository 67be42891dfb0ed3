"""Drafts by looking a sequence's last few tokens up in its own past."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.kv_cache.region import CacheRegion
from rorqual.ops.common.dispatch import operation
from rorqual.ops.kv_records import read_records
from rorqual.ops.sampling import NO_TOKEN


class NgramParams(NamedTuple):
    token_region: CacheRegion  # the ids before each token of the batch
    prompt_lookup_min: int
    prompt_lookup_max: int
    num_speculative_tokens: int


@operation
def ngram_propose(token_ids: Tensor, ngram: NgramParams, batch: Batch) -> Tensor:
    """int32 [T, drafts]: what followed the latest of the longest earlier matches, or NO_TOKEN.

    A continuation that reaches the present starts over, as the text would if it went on repeating.
    """
    drafts = torch.full((len(token_ids), ngram.num_speculative_tokens), NO_TOKEN, dtype=torch.int32)
    for tile in batch.tiles:
        past = read_records(
            batch, ngram.token_region, tile.seq_idx, torch.arange(tile.first_position, device=token_ids.device)
        )
        tokens = torch.cat((past.view(torch.int32)[:, 0], token_ids[tile.tokens])).cpu().numpy()
        ends, length = np.arange(tile.first_position), 0
        while length < min(ngram.prompt_lookup_max, tile.first_position):
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        if length >= ngram.prompt_lookup_min:
            drafts[tile.tokens] = torch.from_numpy(np.resize(tokens[ends[-1] + 1 :], ngram.num_speculative_tokens))
    return drafts.to(token_ids.device)
