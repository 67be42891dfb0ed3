"""The transformer layer that DeepSeek's MTP and DSpark drafters are made of."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekLayerBase
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.attention import AttentionSizes, LatentAttention
from rorqual.ops.mhc import hc_post, hc_pre


class DraftLayer(DeepseekLayerBase):
    """A DeepSeek layer that attends only to its sliding window. Its weights are under `mtp.DRAFT_LAYER_IDX`."""

    def __init__(
        self,
        config: DeepseekConfig,
        weights: WeightLoader,
        layout: KVCacheLayout,
        attention_sizes: AttentionSizes,
        draft_layer_idx: int,
    ) -> None:
        layer_idx = config.num_hidden_layers + draft_layer_idx
        super().__init__(config, weights, layer_idx)
        window_region = layout.regions[f"{layer_idx}.window"]
        self.attn = LatentAttention(attention_sizes, weights, f"mtp.{draft_layer_idx}.attn", window_region)

    def __call__(
        self, residual: Tensor, previous_gates: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Returns the next residual, [num_tokens, hc_mult, hidden_size], and the MoE's mHC gates.

        Gates are [num_tokens, num_hc_gates] float32. With `previous_gates`, each sublayer reads the residual with the
        gates of the sublayer before it, as in V4.1. Without them it reads with its own, as in V4.
        """
        x, gates_task = hc_pre(residual, self.hc_attn, self.attn_norm, previous_gates)
        x = self.attn(x, None, cos_sin, batch)
        gates = gates_task.join()
        residual = hc_post(residual, x, gates)

        if previous_gates is not None:
            previous_gates = gates
        x, gates_task = hc_pre(residual, self.hc_ffn, self.ffn_norm, previous_gates)
        x = self.ffn(x, batch)
        gates = gates_task.join()
        return hc_post(residual, x, gates), gates
