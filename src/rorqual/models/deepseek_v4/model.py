"""DeepSeek V4's forward pass.

Activations have the model's dtype unless a comment gives another. The residual holds `hc_mult` copies of each token's
hidden state, which hyper-connections (mHC) mix before and after every sublayer.
"""

from collections.abc import Sequence

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase, DeepseekLayerBase
from rorqual.models.deepseek_v4.attention import DeepseekV4Attention
from rorqual.models.deepseek_v4.config import DeepseekV4Config
from rorqual.models.interface import ForwardPass, ModelOutput, run_to_end
from rorqual.models.layers.mhc import load_hyper_connection
from rorqual.models.layers.rope import RopeCosSin
from rorqual.ops.mhc import hc_head, hc_post, hc_pre


class DeepseekV4Layer(DeepseekLayerBase):
    """Attention followed by the MoE, each inside a hyper-connection."""

    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        super().__init__(config, weights, layer_idx)
        self.attn = DeepseekV4Attention(config, weights, layout, layer_idx)

    def __call__(self, residual: Tensor, cos_sin_by_ratio: dict[int, RopeCosSin], batch: Batch) -> Tensor:
        """Returns the next residual, [num_tokens, hc_mult, hidden_size]."""
        # Only `hc_post` needs the gates, so they are computed while the sublayer runs.
        x, gates_task = hc_pre(residual, self.hc_attn, self.attn_norm)
        x = self.attn(x, cos_sin_by_ratio[self.compress_ratio], batch)
        residual = hc_post(residual, x, gates_task.join())

        x, gates_task = hc_pre(residual, self.hc_ffn, self.ffn_norm)
        x = self.ffn(x, batch)
        return hc_post(residual, x, gates_task.join())


class DeepseekV4Model(DeepseekBase):
    """DeepSeek V4 without its drafter. It implements `Model`."""

    host_embedding = None

    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout) -> None:
        super().__init__(config, weights)
        self.layers = [
            DeepseekV4Layer(config, weights, layout, layer_idx) for layer_idx in range(config.num_hidden_layers)
        ]
        self.hc_head = load_hyper_connection(weights, "hc_head", config.hc_eps, config.hc_sinkhorn_iters)

    def forward(self, batch: Batch, aux_hidden_layers: Sequence[int] = ()) -> ModelOutput:
        return run_to_end(self.iter_forward(batch, aux_hidden_layers))

    def iter_forward(self, batch: Batch, aux_hidden_layers: Sequence[int] = ()) -> ForwardPass:
        """Runs all layers, and takes the auxiliary hidden states from the outputs of `aux_hidden_layers`.

        The hidden states are the whole residual, [num_tokens, hc_mult, hidden_size], because MTP reads every copy.
        """
        self.prefetch_experts(batch)
        residual = self.embed_residual(batch.token_ids)
        cos_sin_by_ratio = self.rope(batch)

        aux_hidden_states = []
        for layer_idx, layer in enumerate(self.layers):
            if layer_idx:
                yield
            residual = layer(residual, cos_sin_by_ratio, batch)
            for aux_layer_idx in aux_hidden_layers:  # A layer may be listed more than once.
                if aux_layer_idx == layer_idx:
                    aux_hidden_states.append(batch.restore_all_tokens(residual.mean(1)))
        return ModelOutput(batch.restore_all_tokens(residual), aux_hidden_states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hc_head(hidden_states, self.hc_head, self.norm))
