"""Computes each step's rotary embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.rope import compute_inv_freq, compute_yarn_inv_freq, rope_cos_sin


class RopeCosSin(NamedTuple):
    token: Tensor  # of each token's position
    entry: Tensor  # by token of the whole batch: of the first position of the run that it would end


class RotaryEmbedding:
    """Layers with compressed entries use YaRN and a larger base for everything; the others use neither."""

    def __init__(self, config: DeepseekConfig, device: torch.device) -> None:
        width, theta, yarn = config.qk_rope_head_dim, config.compress_rope_theta, config.rope_scaling
        plain, stretched = compute_inv_freq(width, config.rope_theta), compute_inv_freq(width, theta)
        if yarn is not None:
            original = yarn.original_max_position_embeddings
            stretched = compute_yarn_inv_freq(width, theta, yarn.factor, original, yarn.beta_fast, yarn.beta_slow)
        self.compress_ratios = sorted({1, *config.layer_compress_ratios} - {0})
        self.frequencies = torch.stack([plain, *[stretched] * len(self.compress_ratios)])[:, None].to(device)
        self.offsets = torch.tensor([[0], *([ratio - 1] for ratio in self.compress_ratios)], dtype=torch.int32).to(
            device
        )
        self.magnitude = torch.ones((), dtype=torch.float32, device=device)

    def compute_window_cos_sin(self, positions: Tensor) -> Tensor:
        return rope_cos_sin(positions, self.frequencies[0], self.magnitude)

    def __call__(self, batch: Batch) -> dict[int, RopeCosSin]:
        """By a layer's ratio."""
        plain, *runs = rope_cos_sin(batch.unsharded.positions - self.offsets, self.frequencies, self.magnitude)
        plain, own = batch.cp_select(plain), batch.cp_select(runs[0])
        return {0: RopeCosSin(plain, plain)} | {
            ratio: RopeCosSin(own, run) for ratio, run in zip(self.compress_ratios, runs, strict=True)
        }
