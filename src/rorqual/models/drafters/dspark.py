"""The DSpark drafter."""

import logging

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.config import Speculation
from rorqual.kv_cache.layout import Layout
from rorqual.models.deepseek.base import Trunk
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.drafters.draft_layer import Stage
from rorqual.models.interface import Draw, Hidden
from rorqual.models.layers.mhc import mixer
from rorqual.ops.linear import linear
from rorqual.ops.mhc import fold_streams, read_streams
from rorqual.ops.norm import rms_norm
from rorqual.ops.sampling import NO_TOKEN

logger = logging.getLogger(__name__)


class DSpark:
    """One pass over the sampled token and some noise tokens gives every draft's logits, but for a Markov term.

    `first_gates` is for V4.1, whose streams are folded by the last sublayer's gates rather than by a mixer.
    """

    def __init__(
        self,
        config: DeepseekConfig,
        trunk: Trunk,
        weights: Weights,
        layout: Layout,
        speculation: Speculation,
        stages: int,
        markov_names: tuple[str, str],
        first_gates: Tensor | None = None,
    ) -> None:
        self.config, self.trunk, self.first_gates = config, trunk, first_gates
        self.drafts, self.min_confidence = speculation.num_speculative_tokens, speculation.min_confidence
        self.taps = [min(layer, config.num_hidden_layers - 1) for layer in config.dspark_target_layer_ids]
        if self.taps != config.dspark_target_layer_ids:
            logger.warning("DSpark reads layers that this model lacks. It gets the last one, so its drafts are poor")
        self.context = weights.matrix("mtp.0.main_proj")
        self.context_norm = weights.norm("mtp.0.main_norm", config.rms_norm_eps)
        self.stages = [Stage(config, weights, layout, number) for number in range(stages)]
        for attention in (stage.attention for stage in self.stages):
            window_size = config.sliding_window + config.dspark_block_size
            attention.sparse = attention.sparse._replace(window_size=window_size, causal=False)
        last = f"mtp.{stages - 1}"
        self.fold = mixer(config, weights, f"{last}.hc_head") if first_gates is None else None
        self.norm = weights.norm(f"{last}.norm", config.rms_norm_eps)
        self.markov_embedding = weights.tensor(f"{last}.markov_head.{markov_names[0]}.weight", weights.dtype)
        self.markov_head = weights.matrix(f"{last}.markov_head.{markov_names[1]}")
        self.confidence_head = weights.tensor(f"{last}.confidence_head.proj.weight")[0]

    def observe(self, hidden: Hidden, batch: Batch) -> None:
        context = rms_norm(linear(torch.cat(list(hidden.taps), 1), self.context), self.context_norm)
        turn = self.trunk.rope.plain(batch.positions)
        for stage in self.stages:
            stage.attention.remember(context, turn, batch)

    def propose(self, states: Tensor, batch: Batch, draw: Draw) -> Tensor:
        config, count, tokens = self.config, len(states), [batch.token_ids]
        ids = batch.token_ids.new_full((count, config.dspark_block_size), config.dspark_noise_token_id)
        ids[:, 0] = batch.token_ids
        batch = batch.widened(ids)
        streams = self.trunk.first_streams(batch.token_ids)
        earlier = None if self.first_gates is None else self.first_gates.repeat(len(streams), 1)
        turn = self.trunk.rope.plain(batch.positions)
        for stage in self.stages:
            streams, gates = stage(streams, earlier, turn, batch)
            earlier = None if earlier is None else gates
        if self.fold is None:
            x = fold_streams(streams, gates, self.norm)
        else:
            x, folding = read_streams(streams, self.fold, self.norm)
            gates = folding.join()
        by_depth = x.view(count, -1, x.shape[1])[:, : self.drafts].transpose(0, 1).flatten(0, 1).contiguous()
        for depth, base in enumerate(self.trunk.project(by_depth).split(count)):
            markov = linear(self.markov_embedding.index_select(0, tokens[-1]), self.markov_head, torch.float32)
            tokens.append(draw(markov.add_(base), depth))
        chain = torch.stack(tokens, 1)
        if not self.min_confidence:
            return chain[:, 1:]
        # A draft's confidence depends on earlier tokens alone, so dropping by it leaves sampling exact.
        survival = self.confidence(streams, gates, chain[:, :-1]).sigmoid().cumprod(1)
        return chain[:, 1:].where(survival >= self.min_confidence, NO_TOKEN)

    def confidence(self, streams: Tensor, gates: Tensor, previous: Tensor) -> Tensor:
        """float32 [n, drafts]: the logit of the chance that a draft is accepted, if those before it are."""
        folded = (gates[:, : streams.shape[1], None] * streams).sum(1).to(streams.dtype)
        folded = folded.view(len(previous), -1, folded.shape[1])[:, : self.drafts]
        return (torch.cat((folded, self.markov_embedding[previous]), 2).float() * self.confidence_head).sum(2)
