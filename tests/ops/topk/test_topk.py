"""Tests of the top-k kernel and its reference implementation against Python's stable sort."""

import pytest
import torch

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.topk import Scores, topk
from tests.support.driving import DEVICE

reference_topk = topk.__wrapped__


def build_difficult_rows(row_len):
    """Returns [11, row_len] float32 scores, in which each row is difficult for the kernel in a different way."""
    columns = torch.arange(row_len)
    noise = torch.randn(row_len, generator=torch.Generator().manual_seed(0))
    in_few_blocks = (columns % 512 < 64).float()
    rows = [
        noise,
        noise.round(),  # Many scores tie.
        columns,
        -columns,
        torch.where(noise > 0, 0.0, -0.0),  # The two zeros must tie.
        -noise.abs(),
        in_few_blocks * columns + noise,  # The best scores are concentrated in a few blocks.
        in_few_blocks,
        noise + 1000,  # All scores share their leading bits.
        noise - 3.2,  # The highest scores have both signs.
        (noise * 12).exp().where(columns != 3, torch.inf),  # Outliers defeat the interpolating search.
    ]
    return torch.stack(rows)


def run_topk(implementation, scores, num_scores, top_k):
    """Selects among the first `num_scores` columns of every row, and returns the indices as nested lists."""
    num_rows = len(scores)
    num_scores_per_row = torch.full((num_rows,), num_scores, dtype=torch.int32, device=DEVICE)
    topk_indices = torch.empty(num_rows, top_k, dtype=torch.int32, device=DEVICE)
    implementation(Scores.allocate_maxima(scores), num_scores_per_row, topk_indices)
    return topk_indices.tolist()


def select_by_sorting(row, top_k):
    """Returns the ascending indices of a list's `top_k` highest values, padded with -1."""
    best_first = sorted(range(len(row)), key=lambda column: -row[column])
    selected = sorted(best_first[:top_k])
    return selected + [-1] * (top_k - len(selected))


@pytest.mark.parametrize(
    ("top_k", "row_len", "num_copies"),
    [
        (12, 912, 1),
        pytest.param(512, 300_000, 1, marks=pytest.mark.gpu),
        # More than 256 rows take the large-batch path, which has a variant for short rows.
        pytest.param(2048, 140_000, 24, marks=pytest.mark.gpu),
        pytest.param(512, 4096, 24, marks=pytest.mark.gpu),
    ],
)
def test_selection_is_exact_and_ties_go_to_the_lowest_index(kernels, top_k, row_len, num_copies):
    kernel_topk = find_launcher(reference_topk)

    # These are the lengths at which the kernels' pyramids of maxima change their shapes.
    factors = (1, 2, 4, 8, 16, 32, 64, 128) if top_k > 12 else (1, 4, 8)
    lengths = [factor * top_k + extra for factor in factors for extra in (0, 1)]
    for num_scores in (0, *(length for length in lengths if length <= row_len), row_len - 3):
        scores = build_difficult_rows(row_len).to(DEVICE)
        expected = [select_by_sorting(row, top_k) for row in scores[:, :num_scores].tolist()]
        scores[:, num_scores::2] = torch.nan
        scores[:, num_scores + 1 :: 2] = torch.inf

        assert run_topk(reference_topk, scores, num_scores, top_k) == expected
        assert run_topk(kernel_topk, scores.repeat(num_copies, 1), num_scores, top_k) == expected * num_copies


def test_nan_and_infinite_scores_still_give_valid_indices(kernels):
    scores = torch.tensor([[torch.nan], [-torch.inf], [torch.inf], [torch.nan]], device=DEVICE).repeat(1, 208)
    scores[3, 100:105] = -1e30  # Even a very low score ranks above NaN.

    topk_indices = run_topk(find_launcher(reference_topk), scores, num_scores=201, top_k=12)

    assert topk_indices[:3] == [list(range(12))] * 3
    assert topk_indices[3] == [*range(7), *range(100, 105)]
