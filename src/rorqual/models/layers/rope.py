"""Computes each step's rotary embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.rope import base_frequencies, turns, yarn_frequencies


class Turns(NamedTuple):
    own: Tensor  # of each token's position
    run: Tensor  # by token of the whole batch: of the first position of the run that it would end


class Rope:
    """Layers with compressed entries use YaRN and a larger base for everything; the others use neither."""

    def __init__(self, config: DeepseekConfig, device: torch.device) -> None:
        width, theta, yarn = config.qk_rope_head_dim, config.compress_rope_theta, config.rope_scaling
        plain, stretched = base_frequencies(width, config.rope_theta), base_frequencies(width, theta)
        if yarn is not None:
            original = yarn.original_max_position_embeddings
            stretched = yarn_frequencies(width, theta, yarn.factor, original, yarn.beta_fast, yarn.beta_slow)
        self.ratios = sorted({1, *config.ratios} - {0})
        self.frequencies = torch.stack([plain, *[stretched] * len(self.ratios)])[:, None].to(device)
        self.offsets = torch.tensor([[0], *([ratio - 1] for ratio in self.ratios)], dtype=torch.int32).to(device)
        self.magnitude = torch.ones((), dtype=torch.float32, device=device)

    def plain(self, positions: Tensor) -> Tensor:
        return turns(positions, self.frequencies[0], self.magnitude)

    def __call__(self, batch: Batch) -> dict[int, Turns]:
        """By a layer's ratio."""
        plain, *runs = turns(batch.whole.positions - self.offsets, self.frequencies, self.magnitude)
        plain, own = batch.own(plain), batch.own(runs[0])
        return {0: Turns(plain, plain)} | {ratio: Turns(own, run) for ratio, run in zip(self.ratios, runs, strict=True)}
