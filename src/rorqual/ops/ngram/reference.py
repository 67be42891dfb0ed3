"""Proposes drafts by finding a sequence's last few tokens earlier in the same sequence."""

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
    """The cache region of the token ids, and the options of `speculative_config` for the n-gram method."""

    token_region: CacheRegion  # It holds each sequence's token ids, up to but excluding the token in the batch.
    prompt_lookup_min: int
    prompt_lookup_max: int


@operation
def ngram_propose(token_ids: Tensor, num_drafts: int, params: NgramParams, batch: Batch) -> Tensor:
    """Finds the longest earlier match of each sequence's last tokens, and proposes the tokens that followed it.

    Of equally long matches, the latest wins. A continuation that reaches the end of the sequence starts over, as the
    text would if it went on repeating.

    Args:
        token_ids: [num_seqs] int32. The last token of each sequence, which is also its only token in the batch.

    Returns:
        [num_seqs, num_drafts] int32. A sequence without a long enough match gets NO_TOKEN.
    """
    draft_ids = torch.full((len(token_ids), num_drafts), NO_TOKEN, dtype=torch.int32)
    for tile in batch.tiles:
        position = tile.first_position
        earlier_positions = torch.arange(position, device=token_ids.device)
        records = read_records(batch, params.token_region, tile.seq_idx, earlier_positions)
        seq_token_ids = torch.cat((records.view(torch.int32)[:, 0], token_ids[tile.tokens])).cpu().numpy()

        # Each round extends the matches backward by one token, and drops those that differ there.
        match_ends = np.arange(position)
        match_len = 0
        while match_len < min(params.prompt_lookup_max, position):
            is_equal = seq_token_ids[match_ends - match_len] == seq_token_ids[-1 - match_len]
            longer_match_ends = match_ends[(match_ends >= match_len) & is_equal]
            if not len(longer_match_ends):
                break
            match_ends = longer_match_ends
            match_len += 1

        if match_len >= params.prompt_lookup_min:
            continuation = seq_token_ids[match_ends[-1] + 1 :]
            draft_ids[tile.tokens] = torch.from_numpy(np.resize(continuation, num_drafts))
    return draft_ids.to(token_ids.device)
