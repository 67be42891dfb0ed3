"""The drafters that come with DeepSeek's checkpoints. Their blocks are layers that have only a window."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.kv_cache.layout import Layout
from rorqual.models.deepseek.base import Block
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.attention import LatentAttention
from rorqual.ops.mhc import read_streams, write_streams


class Stage(Block):
    def __init__(self, config: DeepseekConfig, weights: Weights, layout: Layout, number: int) -> None:
        index = config.num_hidden_layers + number
        super().__init__(config, weights, index)
        self.attention = LatentAttention(config, weights, index, layout.regions[f"{index}.window"])

    def __call__(self, streams: Tensor, earlier: Tensor | None, turn: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Given `earlier` gates, each sublayer reads with those of the one before, as in V4.1."""
        x, gates = read_streams(streams, self.attention_mixer, self.attention_norm, earlier)
        streams = write_streams(streams, self.attention(x, None, turn, batch), gates.join())
        x, gates = read_streams(streams, self.moe_mixer, self.moe_norm, None if earlier is None else gates.join())
        return write_streams(streams, self.moe(x, batch), gates.join()), gates.join()
