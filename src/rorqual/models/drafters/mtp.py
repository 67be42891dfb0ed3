"""The multi-token prediction drafter."""

from dataclasses import replace

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.kv_cache.layout import Layout
from rorqual.models.deepseek.base import Trunk
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.drafters.draft_layer import Stage
from rorqual.models.interface import Draw, Hidden
from rorqual.models.layers.mhc import mixer
from rorqual.ops.linear import linear
from rorqual.ops.mhc import fold_streams
from rorqual.ops.norm import rms_norm


class Mtp:
    """Row t takes the trunk's streams at t and token t + 1, and predicts the token after that."""

    taps = ()

    def __init__(self, config: DeepseekConfig, trunk: Trunk, weights: Weights, layout: Layout, drafts: int) -> None:
        self.trunk, self.drafts, self.stages = trunk, drafts, [Stage(config, weights, layout, 0)]
        self.token_norm, self.stream_norm, self.norm = (
            weights.norm(f"mtp.0.{name}", config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")
        )
        self.token_projection, self.stream_projection = weights.matrix("mtp.0.e_proj"), weights.matrix("mtp.0.h_proj")
        self.fold = mixer(config, weights, "mtp.0.hc_head")

    def observe(self, hidden: Hidden, batch: Batch) -> None:
        """With one block, a window row needs no attention. `propose` writes the row before a sampled token again."""
        [stage], following = self.stages, batch.token_ids.roll(-1).where(batch.after > 0, batch.next_ids)
        x = fold_streams(self._joined(hidden.states, following), stage.attention_mixer, stage.attention_norm)
        stage.attention.remember(x, self.trunk.rope.plain(batch.positions), batch)

    def propose(self, states: Tensor, batch: Batch, draw: Draw) -> Tensor:
        tokens = [batch.token_ids]
        for depth in range(self.drafts):
            rows = replace(batch, positions=(batch.positions + (depth - 1)).where(batch.positions >= 0, -1))
            turn = self.trunk.rope.plain(rows.positions)
            states, _ = self.stages[0](self._joined(states, tokens[-1]), None, turn, rows)
            logits = self.trunk.project(fold_streams(states, self.fold, self.norm))
            tokens.append(draw(logits, depth))
        return torch.stack(tokens[1:], 1)

    def _joined(self, streams: Tensor, token_ids: Tensor) -> Tensor:
        token = linear(rms_norm(self.trunk.embed(token_ids), self.token_norm), self.token_projection)
        projected = linear(rms_norm(streams.flatten(0, 1), self.stream_norm), self.stream_projection)
        return projected.view_as(streams).add_(token[:, None])
