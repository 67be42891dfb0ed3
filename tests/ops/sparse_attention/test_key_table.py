"""Tests of the layout of the key table, into which Hopper's attention dequantizes the keys of a step's prefills."""

import numpy as np
import torch

from rorqual.batch.host_metadata import HostMetadata
from rorqual.parallel.rank import assign_cp_ranks

CPU = torch.device("cpu")
COMPRESS_RATIO = 4
SLIDING_WINDOW = 10

# The step has one decode and then three prefills. The prefills have 10, 5 and 2 compressed entries. They get 16, 11 and
# 13 window rows, which is the query length plus the sliding window.
SEQ_LENS = np.array([900, 40, 21, 9])
QUERY_LENS = np.array([1, 6, 1, 3])


def build_metadata(seq_lens, query_lens, cp_ranks=None):
    """Describes a step whose first chunk is its only decode."""
    return HostMetadata(
        seq_indices=np.arange(len(seq_lens)),
        seq_lens=seq_lens,
        query_lens=query_lens,
        needed_from=np.zeros_like(seq_lens),
        num_decodes=1,
        cp_ranks=cp_ranks,
    )


def test_each_prefill_has_its_entries_below_its_window_rows():
    metadata = build_metadata(SEQ_LENS, QUERY_LENS)

    plan = metadata.plan_key_table(QUERY_LENS, COMPRESS_RATIO, SLIDING_WINDOW, num_tokens=11, device=CPU)

    assert plan.first_prefill_token == 1
    assert plan.num_rows == (10 + 16) + (5 + 11) + (2 + 13)
    assert plan.max_entries == 10
    assert plan.max_window_rows == 16
    assert plan.last_token_indices.tolist() == [6, 7, 10]
    assert plan.base_rows.tolist() == [0] + [10] * 6 + [31] + [44] * 3


def test_a_cp_shard_has_rows_for_other_ranks_tokens_but_not_for_prefills_that_it_lacks():
    metadata = build_metadata(SEQ_LENS, QUERY_LENS, cp_ranks=assign_cp_ranks(QUERY_LENS, 2, "interleave"))
    shard_metadata, _ = metadata.cp_shard(cp_rank=0, cp_size=2, device=CPU)
    assert shard_metadata.query_lens.tolist() == [1, 3, 0, 2]

    # The shard's six tokens are followed by one of padding.
    plan = shard_metadata.plan_key_table(QUERY_LENS, COMPRESS_RATIO, SLIDING_WINDOW, num_tokens=7, device=CPU)

    assert plan.first_prefill_token == 1
    assert plan.num_rows == (10 + 16) + (2 + 13)
    assert plan.last_token_indices.tolist() == [3, 5]
    assert plan.base_rows.tolist() == [0, 10, 10, 10, 28, 28, 0]


def test_a_step_of_only_decodes_has_no_table():
    query_lens = np.array([1])
    metadata = build_metadata(np.array([900]), query_lens)

    assert metadata.plan_key_table(query_lens, COMPRESS_RATIO, SLIDING_WINDOW, num_tokens=1, device=CPU) is None
