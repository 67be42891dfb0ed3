"""DeepSeek V4's forward pass."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase, DeepseekLayerBase
from rorqual.models.deepseek_v4.config import CSA_RATIO, DeepseekV4Config
from rorqual.models.interface import ModelOutput
from rorqual.models.layers.attention import LatentAttention
from rorqual.models.layers.mhc import load_hyper_connection
from rorqual.models.layers.rope import RopeCosSin
from rorqual.ops.compressor import CompressorParams, PoolingParams, compress
from rorqual.ops.indexer import IndexerParams, indexer_topk, prepare_indexer_queries
from rorqual.ops.kv_records import write_ring
from rorqual.ops.linear import linear
from rorqual.ops.mhc import hc_head, hc_post, hc_pre


class DeepseekV4Attention:
    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout, index: int) -> None:
        prefix, regions = f"layers.{index}.attn", layout.regions
        self.compress_ratio, self.num_index_heads = config.layer_compress_ratios[index], config.index_n_heads
        window, entries = regions[f"{index}.window"], regions.get(f"{index}.entries")
        self.latent_attention = LatentAttention(config, weights, index, window, entries)
        if not self.compress_ratio:
            return
        indexed = self.compress_ratio == CSA_RATIO
        if indexed:
            self.indexer = IndexerParams(
                regions[f"{index}.keys"], self.compress_ratio, config.index_topk, config.is_quantized
            )
            self.indexer_wq_b = weights.load_linear(f"{prefix}.indexer.wq_b")

        # One float32 product feeds both compressors and the indexer's head weights.
        self.compressor_state = regions[f"{index}.carry"]
        names: list[str] = []
        self.compressors, column = [], 0
        for name, target in [("compressor", "entries"), ("indexer.compressor", "keys")][: 1 + indexed]:
            norm = weights.load_norm(f"{prefix}.{name}.norm", config.rms_norm_eps)
            bias = weights.load_tensor(f"{prefix}.{name}.ape").view(self.compress_ratio, -1, len(norm.weight))
            pooling, spread = (
                PoolingParams(self.compressor_state, column, bias),
                target == "keys" and config.is_quantized,
            )
            self.compressors.append(
                CompressorParams(
                    self.compress_ratio, pooling, norm, regions[f"{index}.{target}"], spread, weights.dtype
                )
            )
            names += f"{prefix}.{name}.wkv", f"{prefix}.{name}.wgate"
            column += 2 * bias[0].numel()
        self.compressor_proj = weights.load_linear(*names, *[f"{prefix}.indexer.weights_proj"] * indexed)

    def __call__(self, x: Tensor, turn: RopeCosSin, batch: Batch) -> Tensor:
        if not self.compress_ratio:
            return self.latent_attention(x, None, turn.token, batch)
        compressed = SideStreamTask(lambda: self._compress(x, turn, batch), len(x), inline=batch.cp_info is not None)

        def pick(low_rank: Tensor) -> SideStreamTask[Tensor | None]:
            queries = linear(low_rank, self.indexer_wq_b, precise=True) if self.compress_ratio == CSA_RATIO else None
            return SideStreamTask(lambda: self._run_indexer(queries, compressed.join(), turn, batch), len(x))

        return self.latent_attention(x, pick, turn.token, batch)

    def _run_indexer(self, queries: Tensor | None, side: Tensor, turn: RopeCosSin, batch: Batch) -> Tensor | None:
        if queries is None:
            return None
        queries, weights = queries.view(len(side), self.num_index_heads, -1), side[:, -self.num_index_heads :]
        return indexer_topk(*prepare_indexer_queries(queries, weights, turn.token, self.indexer), self.indexer, batch)

    def _compress(self, x: Tensor, turn: RopeCosSin, batch: Batch) -> Tensor:
        """Returns the product, which ends with the indexer's head weights."""
        side = linear(x, self.compressor_proj, torch.float32)
        projected, whole = batch.cp_all_gather(side), batch.unsharded
        for branch in [
            SideStreamTask(partial(compress, projected, each, turn.entry, whole), len(x)) for each in self.compressors
        ]:
            branch.join()
        write_ring(projected.view(torch.uint8), self.compressor_state, whole)
        return side


class DeepseekV4Layer(DeepseekLayerBase):
    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout, index: int) -> None:
        super().__init__(config, weights, index)
        self.attn = DeepseekV4Attention(config, weights, layout, index)

    def __call__(self, streams: Tensor, turn: dict[int, RopeCosSin], batch: Batch) -> Tensor:
        x, gates = hc_pre(streams, self.hc_attn, self.attn_norm)
        streams = hc_post(streams, self.attn(x, turn[self.compress_ratio], batch), gates.join())
        x, gates = hc_pre(streams, self.hc_ffn, self.ffn_norm)
        return hc_post(streams, self.ffn(x, batch), gates.join())


class DeepseekV4Model(DeepseekBase):
    host_embedding = None

    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout) -> None:
        super().__init__(config, weights)
        self.layers = [DeepseekV4Layer(config, weights, layout, index) for index in range(config.num_hidden_layers)]
        self.hc_head = load_hyper_connection(config, weights, "hc_head")

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> ModelOutput:
        """The states are the streams before they are folded, which is what MTP reads. A tap is a layer's output."""
        self.prefetch(batch)
        streams, turn, means = self.embed_residual(batch.token_ids), self.rope(batch), []
        for index, layer in enumerate(self.layers):
            streams = layer(streams, turn, batch)
            means += [batch.restore_all_tokens(streams.mean(1)) for tap in taps if tap == index]
        return ModelOutput(batch.restore_all_tokens(streams), means)

    def compute_logits(self, states: Tensor) -> Tensor:
        return self.project(hc_head(states, self.hc_head, self.norm))
