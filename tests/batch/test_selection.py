"""Checks the batches and the selections that are left when the first tokens of chunks are dropped."""

import pytest
import torch

from rorqual.batch.batch import TokenSelection
from tests.support.chunks import Chunk, build_batch
from tests.support.driving import DEVICE


@pytest.mark.parametrize(
    ("chunks", "expected_positions", "is_view"),
    [
        ([Chunk(0, 10, 17)], [14, 15, 16], True),
        ([Chunk(0, 10, 17), Chunk(1, 0, 2)], [14, 15, 16, 0, 1], True),
        ([Chunk(1, 0, 2), Chunk(0, 10, 17)], [0, 1, 14, 15, 16], False),
    ],
)
def test_the_ends_of_chunks_are_kept_and_are_a_view_if_consecutive(chunks, expected_positions, is_view):
    batch = build_batch(chunks, pages=None, page_table=None)
    rows = batch.positions[:, None].repeat(1, 4)

    reduced, kept = batch.keep_chunk_ends(3)
    kept_rows = kept.apply(rows)

    assert reduced.positions.tolist() == expected_positions
    assert kept_rows[:, 0].tolist() == expected_positions
    assert (kept_rows.untyped_storage().data_ptr() == rows.untyped_storage().data_ptr()) == is_view
    assert torch.equal(reduced.restore_all_tokens(kept_rows)[kept.indices], kept_rows)


def test_a_reduced_batch_keeps_the_alignment_that_kernels_were_compiled_for():
    reduced, _ = build_batch([Chunk(0, 0, 9)], pages=None, page_table=None).keep_chunk_ends(5)
    assert reduced.positions.data_ptr() % 16 == 0
    assert reduced.seq_indices.data_ptr() % 16 == 0


def test_rows_whose_view_would_be_misaligned_are_copied():
    selection = TokenSelection(torch.tensor([1, 2], dtype=torch.int32, device=DEVICE), slice(1, 3))
    selected = selection.apply(torch.arange(9, dtype=torch.int32, device=DEVICE).view(3, 3))
    assert selected.tolist() == [[3, 4, 5], [6, 7, 8]]
    assert selected.data_ptr() % 16 == 0


def test_short_chunks_and_graphs_keep_every_token():
    short_batch = build_batch([Chunk(0, 0, 3)], pages=None, page_table=None)
    graph_batch = build_batch([Chunk(0, 0, 9)], pages=None, page_table=None, graph_max_seq_len=64)
    assert short_batch.keep_chunk_ends(3)[1] is None
    assert graph_batch.keep_chunk_ends(3)[1] is None
