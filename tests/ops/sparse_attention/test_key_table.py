"""Where Hopper's attention puts the keys that it unpacks for a step's prompts."""

import numpy as np
import torch

from rorqual.batch.host_metadata import Spans
from rorqual.parallel.rank import deal

CPU, RATIO, WINDOW = torch.device("cpu"), 4, 10
ENDS, SIZES = np.array([900, 40, 21, 9]), np.array([1, 6, 1, 3])  # a decode, then three prompts


def test_each_prompt_gets_its_entries_below_its_windows():
    table = Spans(np.arange(4), ENDS, SIZES, 0 * ENDS, 1).key_table(SIZES, RATIO, WINDOW, 11, CPU)
    assert table[:4] == (1, 10 + 16 + 5 + 11 + 2 + 13, 10, 16)
    assert table.lasts.tolist() == [6, 7, 10]
    assert table.middles.tolist() == [0, *[10] * 6, 31, *[44] * 3]


def test_a_context_rank_keeps_room_for_other_ranks_rows_but_not_for_absent_prompts():
    whole = Spans(np.arange(4), ENDS, SIZES, 0 * ENDS, 1, deal(SIZES, 2, "interleave"))
    part, _ = whole.part(0, 2, CPU)
    assert part.sizes.tolist() == [1, 3, 0, 2]
    table = part.key_table(SIZES, RATIO, WINDOW, 7, CPU)
    assert (table.first, table.rows, table.lasts.tolist()) == (1, 10 + 16 + 2 + 13, [3, 5])
    assert table.middles.tolist() == [0, 10, 10, 10, 28, 28, 0]


def test_decodes_alone_need_none():
    assert Spans(np.arange(1), ENDS[:1], SIZES[:1], SIZES[:1], 1).key_table(SIZES[:1], RATIO, WINDOW, 1, CPU) is None
