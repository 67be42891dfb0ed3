"""DeepSeek V4's forward pass."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.device.side_streams import Branch
from rorqual.kv_cache.layout import Layout
from rorqual.models.deepseek.base import Block, Trunk
from rorqual.models.deepseek_v4.config import INDEXED_RATIO, DeepseekV4Config
from rorqual.models.interface import Hidden
from rorqual.models.layers.attention import LatentAttention
from rorqual.models.layers.mhc import mixer
from rorqual.models.layers.rope import Turns
from rorqual.ops.compressor import Compressor, Pooling, compress
from rorqual.ops.indexer import Indexer, pick_entries, prepare_queries
from rorqual.ops.kv_records import save_recent
from rorqual.ops.linear import linear
from rorqual.ops.mhc import fold_streams, read_streams, write_streams


class Attention:
    def __init__(self, config: DeepseekV4Config, weights: Weights, layout: Layout, index: int) -> None:
        prefix, regions = f"layers.{index}.attn", layout.regions
        self.ratio, self.index_heads = config.ratios[index], config.index_n_heads
        window, entries = regions[f"{index}.window"], regions.get(f"{index}.entries")
        self.attend = LatentAttention(config, weights, index, window, entries)
        if not self.ratio:
            return
        indexed = self.ratio == INDEXED_RATIO
        if indexed:
            self.indexer = Indexer(regions[f"{index}.keys"], self.ratio, config.index_topk, config.quantized)
            self.indexer_up = weights.matrix(f"{prefix}.indexer.wq_b")

        # One float32 product feeds both compressors and the indexer's head weights.
        self.carry = regions[f"{index}.carry"]
        names: list[str] = []
        self.compressors, column = [], 0
        for name, target in [("compressor", "entries"), ("indexer.compressor", "keys")][: 1 + indexed]:
            norm = weights.norm(f"{prefix}.{name}.norm", config.rms_norm_eps)
            bias = weights.tensor(f"{prefix}.{name}.ape").view(self.ratio, -1, len(norm.weight))
            pooling, spread = Pooling(self.carry, column, bias), target == "keys" and config.quantized
            self.compressors.append(
                Compressor(self.ratio, pooling, norm, regions[f"{index}.{target}"], spread, weights.dtype)
            )
            names += f"{prefix}.{name}.wkv", f"{prefix}.{name}.wgate"
            column += 2 * bias[0].numel()
        self.side = weights.matrix(*names, *[f"{prefix}.indexer.weights_proj"] * indexed)

    def __call__(self, x: Tensor, turn: Turns, batch: Batch) -> Tensor:
        if not self.ratio:
            return self.attend(x, None, turn.own, batch)
        compressed = Branch(lambda: self._compress(x, turn, batch), len(x), in_line=batch.split is not None)

        def pick(low_rank: Tensor) -> Branch[Tensor | None]:
            queries = linear(low_rank, self.indexer_up, precise=True) if self.ratio == INDEXED_RATIO else None
            return Branch(lambda: self._pick(queries, compressed.join(), turn, batch), len(x))

        return self.attend(x, pick, turn.own, batch)

    def _pick(self, queries: Tensor | None, side: Tensor, turn: Turns, batch: Batch) -> Tensor | None:
        if queries is None:
            return None
        queries, weights = queries.view(len(side), self.index_heads, -1), side[:, -self.index_heads :]
        return pick_entries(*prepare_queries(queries, weights, turn.own, self.indexer), self.indexer, batch)

    def _compress(self, x: Tensor, turn: Turns, batch: Batch) -> Tensor:
        """Returns the product, which ends with the indexer's head weights."""
        side = linear(x, self.side, torch.float32)
        projected, whole = batch.gather(side), batch.whole
        for branch in [
            Branch(partial(compress, projected, each, turn.run, whole), len(x)) for each in self.compressors
        ]:
            branch.join()
        save_recent(projected.view(torch.uint8), self.carry, whole)
        return side


class Layer(Block):
    def __init__(self, config: DeepseekV4Config, weights: Weights, layout: Layout, index: int) -> None:
        super().__init__(config, weights, index)
        self.attention = Attention(config, weights, layout, index)

    def __call__(self, streams: Tensor, turn: dict[int, Turns], batch: Batch) -> Tensor:
        x, gates = read_streams(streams, self.attention_mixer, self.attention_norm)
        streams = write_streams(streams, self.attention(x, turn[self.ratio], batch), gates.join())
        x, gates = read_streams(streams, self.moe_mixer, self.moe_norm)
        return write_streams(streams, self.moe(x, batch), gates.join())


class DeepseekV4Model(Trunk):
    lookup = None

    def __init__(self, config: DeepseekV4Config, weights: Weights, layout: Layout) -> None:
        super().__init__(config, weights)
        self.layers = [Layer(config, weights, layout, index) for index in range(config.num_hidden_layers)]
        self.fold = mixer(config, weights, "hc_head")

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> Hidden:
        """The states are the streams before they are folded, which is what MTP reads. A tap is a layer's output."""
        self.send_for_experts(batch)
        streams, turn, means = self.first_streams(batch.token_ids), self.rope(batch), []
        for index, layer in enumerate(self.layers):
            streams = layer(streams, turn, batch)
            means += [batch.restore(streams.mean(1)) for tap in taps if tap == index]
        return Hidden(batch.restore(streams), means)

    def logits(self, states: Tensor) -> Tensor:
        return self.project(fold_streams(states, self.fold, self.norm))
