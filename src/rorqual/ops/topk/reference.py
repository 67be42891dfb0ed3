"""Picks the best of each row's scores. Rows lie a multiple of 16 apart."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.common.dispatch import operation
from rorqual.sizes import round_up


@operation
def score_blocks(scores: Tensor, counts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A block scores as its best entry, and the newest always wins. Returns the scores and how many are set."""
    width = round_up(-(-scores.shape[1] // size), 16)
    best = pad(scores, (0, width * size - scores.shape[1])).view(-1, width, size).amax(2)
    counts = (counts + size - 1) // size
    return best.where(torch.arange(width, device=scores.device) != counts[:, None] - 1, torch.inf), counts


@operation
def topk(scores: Tensor, counts: Tensor, picks: Tensor) -> None:
    """Fills `picks` from the first `counts` scores of each row. Among equal scores the earliest wins."""
    wanted, counts = picks.shape[1], counts[:, None]
    entries = torch.arange(max(int(counts.max()), wanted), device=scores.device)
    chosen = entries[:wanted].repeat(len(scores), 1)
    crowded = counts[:, 0] > wanted
    if crowded.any():
        seen = scores[crowded, : len(entries)].where(entries < counts[crowded], -torch.inf)
        chosen[crowded] = seen.argsort(dim=1, descending=True, stable=True)[:, :wanted].sort(1).values
    picks.copy_(chosen.where(chosen < counts, -1))
