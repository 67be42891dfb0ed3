"""The drafters that come with DeepSeek's checkpoints. Their blocks are layers that have only a window."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekLayerBase
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.attention import LatentAttention
from rorqual.ops.mhc import hc_post, hc_pre


class DraftLayer(DeepseekLayerBase):
    def __init__(self, config: DeepseekConfig, weights: WeightLoader, layout: KVCacheLayout, number: int) -> None:
        index = config.num_hidden_layers + number
        super().__init__(config, weights, index)
        self.attn = LatentAttention(config, weights, index, layout.regions[f"{index}.window"])

    def __call__(self, streams: Tensor, earlier: Tensor | None, turn: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Given `earlier` gates, each sublayer reads with those of the one before, as in V4.1."""
        x, gates = hc_pre(streams, self.hc_attn, self.attn_norm, earlier)
        streams = hc_post(streams, self.attn(x, None, turn, batch), gates.join())
        x, gates = hc_pre(streams, self.hc_ffn, self.ffn_norm, None if earlier is None else gates.join())
        return hc_post(streams, self.ffn(x, batch), gates.join()), gates.join()
