"""Multi-token prediction (MTP), the drafter of DeepSeek V4's first release, which runs one pass for each draft."""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase
from rorqual.models.deepseek.sizes import build_attention_sizes
from rorqual.models.drafters.context import DraftContext
from rorqual.models.drafters.draft_layer import DraftLayer
from rorqual.models.interface import ModelOutput
from rorqual.models.layers.mhc import Residual, hc_head, load_hyper_connection
from rorqual.ops.linear import linear
from rorqual.ops.norm import rms_norm
from rorqual.ops.sampling import sample_drafts


class MTPDrafter:
    """One layer that predicts token t + 2 from the target model's final residual at position t and token t + 1.

    For each further draft, the layer's own output takes the place of the target model's residual.
    """

    aux_hidden_layers = ()
    needs_next_token = True

    def __init__(self, target: DeepseekBase, weights: WeightLoader, layout: KVCacheLayout) -> None:
        config = target.config
        self.target = target

        attention_sizes = build_attention_sizes(config, config.num_hidden_layers)
        self.layers = [DraftLayer(config, weights, layout, attention_sizes, draft_layer_idx=0)]
        self.enorm = weights.load_norm("mtp.0.enorm", config.rms_norm_eps)
        self.hnorm = weights.load_norm("mtp.0.hnorm", config.rms_norm_eps)
        self.norm = weights.load_norm("mtp.0.norm", config.rms_norm_eps)
        self.e_proj = weights.load_linear("mtp.0.e_proj")
        self.h_proj = weights.load_linear("mtp.0.h_proj")
        self.hc_head = load_hyper_connection(weights, "mtp.0.hc_head", config.hc_eps, config.hc_sinkhorn_iters)

    def observe(self, output: ModelOutput, batch: Batch) -> None:
        """Writes the layer's sliding window. With only one layer, the records do not depend on any attention.

        The token after the last position may not be sampled yet, so `propose` writes that position's record again.
        """
        if batch.descriptor.is_decode and batch.descriptor.max_query_len == 1:
            return  # Every position is its sequence's last.
        hidden_states, batch = self.layers[0].select_cached_tokens(output.hidden_states, batch)
        next_token_ids = batch.token_ids.roll(-1).where(batch.tokens_after > 0, batch.next_token_ids)
        self._write_window(hidden_states, next_token_ids, batch)

    def propose(self, hidden_states: Tensor, context: DraftContext) -> Tensor:
        # The layer runs one position before its input token.
        batch = context.build_batch(position_offset=-1)
        if context.num_drafts == 0:
            self._write_window(hidden_states, batch.token_ids, batch)
            return batch.token_ids.new_empty(len(hidden_states), 0)

        [layer] = self.layers
        token_ids = batch.token_ids
        draft_ids = []
        for depth in range(context.num_drafts):
            if depth:
                batch = context.build_batch(position_offset=depth - 1)
            copies, cos_sin = self._prepare_inputs(hidden_states, token_ids, batch)
            residual = Residual(copies)
            layer(residual, cos_sin, batch)
            hidden_states = residual.get_copies()

            logits = self.target.head(hc_head(hidden_states, self.hc_head, self.norm))
            token_ids = sample_drafts(logits, context.seq_indices, depth, context.sampler)
            draft_ids.append(token_ids)
        return torch.stack(draft_ids, dim=1)

    def _write_window(self, residual: Tensor, next_token_ids: Tensor, batch: Batch) -> None:
        [layer] = self.layers
        copies, cos_sin = self._prepare_inputs(residual, next_token_ids, batch)
        layer.attn.write_window(hc_head(copies, layer.hc_attn, layer.attn_norm), cos_sin, batch)

    def _prepare_inputs(self, residual: Tensor, next_token_ids: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the layer's input, and its RoPE table. `next_token_ids` is [num_tokens] int32.

        `residual` and the input are [num_tokens, hc_mult, hidden_size]. The input is each copy of the residual,
        projected, plus the next token's projected embedding.
        """

        def project_residual() -> tuple[Tensor, Tensor]:
            projected = linear(rms_norm(residual.flatten(0, 1), self.hnorm), self.h_proj)
            return projected.view_as(residual), self.target.rope.compute_window_cos_sin(batch.positions)

        task = SideStreamTask(project_residual, len(residual))
        projected_embedding = linear(rms_norm(self.target.embed(next_token_ids), self.enorm), self.e_proj)
        projected_residual, cos_sin = task.join()
        return projected_residual.add_(projected_embedding[:, None]), cos_sin
