"""The multi-token prediction drafter."""

from dataclasses import replace

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.drafters.draft_layer import DraftLayer
from rorqual.models.interface import DraftSampler, ModelOutput
from rorqual.models.layers.mhc import load_hyper_connection
from rorqual.ops.linear import linear
from rorqual.ops.mhc import hc_head
from rorqual.ops.norm import rms_norm


class MTPDrafter:
    """Row t takes the trunk's streams at t and token t + 1, and predicts the token after that."""

    aux_hidden_layers = ()

    def __init__(
        self, config: DeepseekConfig, trunk: DeepseekBase, weights: WeightLoader, layout: KVCacheLayout, drafts: int
    ) -> None:
        self.target, self.num_speculative_tokens, self.layers = trunk, drafts, [DraftLayer(config, weights, layout, 0)]
        self.enorm, self.hnorm, self.norm = (
            weights.load_norm(f"mtp.0.{name}", config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")
        )
        self.e_proj, self.h_proj = weights.load_linear("mtp.0.e_proj"), weights.load_linear("mtp.0.h_proj")
        self.hc_head = load_hyper_connection(config, weights, "mtp.0.hc_head")

    def observe(self, hidden: ModelOutput, batch: Batch) -> None:
        """With one block, a window row needs no attention. `propose` writes the row before a sampled token again."""
        [stage], following = self.layers, batch.token_ids.roll(-1).where(batch.tokens_after > 0, batch.next_token_ids)
        x = hc_head(self._combine_inputs(hidden.hidden_states, following), stage.hc_attn, stage.attn_norm)
        stage.attn.write_window(x, self.target.rope.compute_window_cos_sin(batch.positions), batch)

    def propose(self, states: Tensor, batch: Batch, draw: DraftSampler) -> Tensor:
        tokens = [batch.token_ids]
        for depth in range(self.num_speculative_tokens):
            rows = replace(batch, positions=(batch.positions + (depth - 1)).where(batch.positions >= 0, -1))
            turn = self.target.rope.compute_window_cos_sin(rows.positions)
            states, _ = self.layers[0](self._combine_inputs(states, tokens[-1]), None, turn, rows)
            logits = self.target.project(hc_head(states, self.hc_head, self.norm))
            tokens.append(draw(logits, depth))
        return torch.stack(tokens[1:], 1)

    def _combine_inputs(self, streams: Tensor, token_ids: Tensor) -> Tensor:
        token = linear(rms_norm(self.target.embed(token_ids), self.enorm), self.e_proj)
        projected = linear(rms_norm(streams.flatten(0, 1), self.hnorm), self.h_proj)
        return projected.view_as(streams).add_(token[:, None])
