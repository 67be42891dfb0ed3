"""Where Hopper's attention puts the keys that it unpacks for a step's prompts."""

import numpy as np
import torch

from rorqual.batch.host_metadata import HostMetadata
from rorqual.parallel.rank import assign_cp_ranks

CPU, RATIO, WINDOW = torch.device("cpu"), 4, 10
ENDS, SIZES = np.array([900, 40, 21, 9]), np.array([1, 6, 1, 3])  # a decode, then three prompts


def test_each_prompt_gets_its_entries_below_its_windows():
    table = HostMetadata(np.arange(4), ENDS, SIZES, 0 * ENDS, 1).plan_key_table(SIZES, RATIO, WINDOW, 11, CPU)
    assert table[:4] == (1, 10 + 16 + 5 + 11 + 2 + 13, 10, 16)
    assert table.last_token_indices.tolist() == [6, 7, 10]
    assert table.base_rows.tolist() == [0, *[10] * 6, 31, *[44] * 3]


def test_a_context_rank_keeps_room_for_other_ranks_rows_but_not_for_absent_prompts():
    whole = HostMetadata(np.arange(4), ENDS, SIZES, 0 * ENDS, 1, assign_cp_ranks(SIZES, 2, "interleave"))
    part, _ = whole.cp_shard(0, 2, CPU)
    assert part.query_lens.tolist() == [1, 3, 0, 2]
    table = part.plan_key_table(SIZES, RATIO, WINDOW, 7, CPU)
    assert (table.first_prefill_token, table.num_rows, table.last_token_indices.tolist()) == (
        1,
        10 + 16 + 2 + 13,
        [3, 5],
    )
    assert table.base_rows.tolist() == [0, 10, 10, 10, 28, 28, 0]


def test_decodes_alone_need_none():
    assert (
        HostMetadata(np.arange(1), ENDS[:1], SIZES[:1], SIZES[:1], 1).plan_key_table(SIZES[:1], RATIO, WINDOW, 1, CPU)
        is None
    )
