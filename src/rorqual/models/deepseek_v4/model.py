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
from rorqual.models.interface import ForwardPass, ModelOutput
from rorqual.models.layers.mhc import AuxHiddenStates, Residual, hc_head, load_hyper_connection


class DeepseekV4Layer(DeepseekLayerBase):
    """Attention followed by the MoE, each inside a hyper-connection."""

    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        super().__init__(config, weights, layer_idx)
        self.attn = DeepseekV4Attention(config, weights, layout, layer_idx)
        self.attn_fp8_group_size = self.attn.latent_attention.input_fp8_group_size


class DeepseekV4Model(DeepseekBase):
    """DeepSeek V4 without its drafter. It implements `Model`."""

    host_embedding = None

    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout) -> None:
        super().__init__(config, weights)
        self.layers = [
            DeepseekV4Layer(config, weights, layout, layer_idx) for layer_idx in range(config.num_hidden_layers)
        ]
        self.hc_head = load_hyper_connection(weights, "hc_head", config.hc_eps, config.hc_sinkhorn_iters)

    def iter_forward(self, batch: Batch, aux_hidden_layers: Sequence[int] = ()) -> ForwardPass:
        """Runs all layers, and takes the auxiliary hidden states from the outputs of `aux_hidden_layers`.

        The hidden states are the whole residual, [num_tokens, hc_mult, hidden_size], because MTP reads every copy.
        """
        self.prefetch_experts(batch)
        residual = Residual(self.embed_residual(batch.token_ids))
        aux_hidden_states = AuxHiddenStates(aux_hidden_layers, batch, residual.get_copies())
        cos_sin_by_ratio = self.rope(batch)

        for layer_idx, layer in enumerate(self.layers):
            if layer_idx:
                yield
            x = layer.read_attn_input(residual)
            aux_hidden_states.record(layer_idx - 1, residual, batch)  # The read has added the previous layer's output.
            residual.write(layer.attn(x, cos_sin_by_ratio[layer.compress_ratio], batch))
            layer.run_ffn(residual, batch)

        aux_hidden_states.record(len(self.layers) - 1, residual, batch)
        return ModelOutput(batch.restore_all_tokens(residual.get_copies()), aux_hidden_states.values)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hc_head(hidden_states, self.hc_head, self.norm))
