import pytest
import torch

from rorqual.ops.dispatch import launcher
from rorqual.ops.selection import top_entries
from tests.support.driving import DEVICE

twin = top_entries.__wrapped__


def hard_rows(length, period):
    entry, noise = torch.arange(length), torch.randn(length, generator=torch.Generator().manual_seed(0))
    few_runs = (entry % period < period // 8).float()  # defeats the first bound
    zeros = torch.where(noise > 0, 0.0, -0.0)
    return torch.stack([noise, noise.round(), entry, -entry, zeros, -noise.abs(), few_runs * entry + noise, few_runs])


@pytest.mark.parametrize(("picks", "length"), [(12, 912), pytest.param(512, 70_000, marks=pytest.mark.gpu)])
def test_picks_are_exact_and_ties_go_to_the_earliest(kernels, picks, length):
    period = 4 * max(1 << (picks - 1).bit_length(), 16)
    for visible in 0, 1, picks, picks + 1, period, period + 1, length - 3:
        scores = hard_rows(length, period).to(DEVICE)
        expected = [sorted(sorted(range(visible), key=lambda e, row=row: -row[e])[:picks]) for row in scores.tolist()]
        scores[:, visible:] = torch.nan
        counts = torch.full((len(scores),), visible, dtype=torch.int32, device=DEVICE)
        for function in twin, launcher(twin):
            out = torch.empty(len(scores), picks, dtype=torch.int32, device=DEVICE)
            function(scores, counts, out)
            assert out.tolist() == [row + [-1] * (picks - len(row)) for row in expected]
