"""The DSpark drafter."""

import logging

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import SpeculativeConfig
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.drafters.draft_layer import DraftLayer
from rorqual.models.interface import DraftSampler, ModelOutput
from rorqual.models.layers.mhc import load_hyper_connection
from rorqual.ops.linear import linear
from rorqual.ops.mhc import hc_head, hc_pre
from rorqual.ops.norm import rms_norm
from rorqual.ops.sampling import NO_TOKEN

logger = logging.getLogger(__name__)


class DSparkDrafter:
    """One pass over the sampled token and some noise tokens gives every draft's logits, but for a Markov term.

    `first_gates` is for V4.1, whose streams are folded by the last sublayer's gates rather than by a mixer.
    """

    def __init__(
        self,
        config: DeepseekConfig,
        trunk: DeepseekBase,
        weights: WeightLoader,
        layout: KVCacheLayout,
        speculation: SpeculativeConfig,
        stages: int,
        markov_names: tuple[str, str],
        first_gates: Tensor | None = None,
    ) -> None:
        self.config, self.target, self.initial_gates = config, trunk, first_gates
        self.num_speculative_tokens, self.min_confidence = (
            speculation.num_speculative_tokens,
            speculation.min_confidence,
        )
        self.aux_hidden_layers = [min(layer, config.num_hidden_layers - 1) for layer in config.dspark_target_layer_ids]
        if self.aux_hidden_layers != config.dspark_target_layer_ids:
            logger.warning("DSpark reads layers that this model lacks. It gets the last one, so its drafts are poor")
        self.main_proj = weights.load_linear("mtp.0.main_proj")
        self.main_norm = weights.load_norm("mtp.0.main_norm", config.rms_norm_eps)
        self.layers = [DraftLayer(config, weights, layout, number) for number in range(stages)]
        for attention in (stage.attn for stage in self.layers):
            window_size = config.sliding_window + config.dspark_block_size
            attention.sparse = attention.sparse._replace(sliding_window=window_size, is_causal=False)
        last = f"mtp.{stages - 1}"
        self.hc_head = load_hyper_connection(config, weights, f"{last}.hc_head") if first_gates is None else None
        self.norm = weights.load_norm(f"{last}.norm", config.rms_norm_eps)
        self.markov_embed = weights.load_tensor(f"{last}.markov_head.{markov_names[0]}.weight", weights.dtype)
        self.markov_head = weights.load_linear(f"{last}.markov_head.{markov_names[1]}")
        self.confidence_head = weights.load_tensor(f"{last}.confidence_head.proj.weight")[0]

    def observe(self, hidden: ModelOutput, batch: Batch) -> None:
        context = rms_norm(linear(torch.cat(list(hidden.aux_hidden_states), 1), self.main_proj), self.main_norm)
        turn = self.target.rope.compute_window_cos_sin(batch.positions)
        for stage in self.layers:
            stage.attn.write_window(context, turn, batch)

    def propose(self, states: Tensor, batch: Batch, draw: DraftSampler) -> Tensor:
        config, count, tokens = self.config, len(states), [batch.token_ids]
        ids = batch.token_ids.new_full((count, config.dspark_block_size), config.dspark_noise_token_id)
        ids[:, 0] = batch.token_ids
        batch = batch.expand_for_drafts(ids)
        streams = self.target.embed_residual(batch.token_ids)
        earlier = None if self.initial_gates is None else self.initial_gates.repeat(len(streams), 1)
        turn = self.target.rope.compute_window_cos_sin(batch.positions)
        for stage in self.layers:
            streams, gates = stage(streams, earlier, turn, batch)
            earlier = None if earlier is None else gates
        if self.hc_head is None:
            x = hc_head(streams, gates, self.norm)
        else:
            x, folding = hc_pre(streams, self.hc_head, self.norm)
            gates = folding.join()
        by_depth = (
            x.view(count, -1, x.shape[1])[:, : self.num_speculative_tokens].transpose(0, 1).flatten(0, 1).contiguous()
        )
        for depth, base in enumerate(self.target.project(by_depth).split(count)):
            markov = linear(self.markov_embed.index_select(0, tokens[-1]), self.markov_head, torch.float32)
            tokens.append(draw(markov.add_(base), depth))
        chain = torch.stack(tokens, 1)
        if not self.min_confidence:
            return chain[:, 1:]
        # A draft's confidence depends on earlier tokens alone, so dropping by it leaves sampling exact.
        survival = self.compute_confidence(streams, gates, chain[:, :-1]).sigmoid().cumprod(1)
        return chain[:, 1:].where(survival >= self.min_confidence, NO_TOKEN)

    def compute_confidence(self, streams: Tensor, gates: Tensor, previous: Tensor) -> Tensor:
        """float32 [n, drafts]: the logit of the chance that a draft is accepted, if those before it are."""
        folded = (gates[:, : streams.shape[1], None] * streams).sum(1).to(streams.dtype)
        folded = folded.view(len(previous), -1, folded.shape[1])[:, : self.num_speculative_tokens]
        return (torch.cat((folded, self.markov_embed[previous]), 2).float() * self.confidence_head).sum(2)
