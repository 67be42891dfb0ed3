"""The transformer layer that DeepSeek's MTP and DSpark drafters are made of."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekLayerBase
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.attention import AttentionSizes, LatentAttention
from rorqual.models.layers.mhc import Residual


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
        self.attn_fp8_group_size = self.attn.input_fp8_group_size

    def select_cached_tokens(self, x: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        """Drops from `x` and its batch the start of each long chunk, which the window's ring would not keep."""
        ring_len = self.attn.params.window_region.ring_len
        # The warm-up's steps with a short context thus keep all their tokens, and compile the kernels for every size.
        if batch.descriptor.max_seq_len <= ring_len:
            return x, batch
        batch, selection = batch.keep_chunk_ends(ring_len)
        return x if selection is None else selection.apply(x), batch

    def __call__(self, residual: Residual, cos_sin: Tensor, batch: Batch) -> None:
        """Runs attention and the MoE, which both write to the residual."""
        x = self.read_attn_input(residual)
        residual.write(self.attn(x, None, cos_sin, batch))
        self.run_ffn(residual, batch)
