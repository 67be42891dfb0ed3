import pytest
import torch

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.topk import topk
from tests.support.driving import DEVICE

twin = topk.__wrapped__


def hard_rows(length):
    entry, noise = torch.arange(length), torch.randn(length, generator=torch.Generator().manual_seed(0))
    few_blocks, zeros = (entry % 512 < 64).float(), torch.where(noise > 0, 0.0, -0.0)
    outliers = (noise * 12).exp().where(entry != 3, torch.inf)  # defeat interpolation
    rows = noise, noise.round(), entry, -entry, zeros, -noise.abs(), few_blocks * entry + noise, few_blocks, outliers
    return torch.stack(rows)


def kernel_picks(scores, visible, picks):
    counts = torch.full((len(scores),), visible, dtype=torch.int32, device=DEVICE)
    find_launcher(twin)(scores, counts, out := torch.empty(len(scores), picks, dtype=torch.int32, device=DEVICE))
    return out


@pytest.mark.parametrize(
    ("picks", "length", "copies"),
    [
        (12, 912, 1),
        *(pytest.param(*sizes, marks=pytest.mark.gpu) for sizes in [(512, 300_000, 1), (2048, 140_000, 30)]),
    ],
)
def test_picks_are_exact_and_ties_go_to_the_earliest(kernels, picks, length, copies):
    """The sizes are those at which the kernel's pyramid changes."""
    for visible in 0, picks, picks + 1, 4 * picks + 1, 8 * picks, 8 * picks + 1, length - 3:
        scores = hard_rows(length).to(DEVICE)
        expected = [sorted(sorted(range(visible), key=lambda e, row=row: -row[e])[:picks]) for row in scores.tolist()]
        expected = [row + [-1] * (picks - len(row)) for row in expected]
        scores[:, visible:] = torch.nan
        counts = torch.full((len(scores),), visible, dtype=torch.int32, device=DEVICE)
        twin(scores, counts, out := torch.empty(len(scores), picks, dtype=torch.int32, device=DEVICE))
        assert out.tolist() == expected
        assert kernel_picks(scores.repeat(copies, 1), visible, picks).tolist() == expected * copies


def test_scores_that_are_not_numbers_still_give_valid_picks(kernels):
    scores = torch.tensor([[torch.nan], [-torch.inf], [torch.inf], [torch.nan]], device=DEVICE).repeat(1, 208)
    scores[3, 100:105] = -1e30
    assert kernel_picks(scores, 201, 12).tolist() == [[*range(12)]] * 3 + [[*range(7), *range(100, 105)]]
