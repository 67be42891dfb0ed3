"""DeepSeek V4.1's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase, DeepseekLayerBase
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.engram import Engram, EngramTables
from rorqual.models.interface import ModelOutput
from rorqual.models.layers.attention import LatentAttention
from rorqual.models.layers.rope import RopeCosSin
from rorqual.ops.compressor import CompressorParams, PoolingParams, compress
from rorqual.ops.indexer import CandidateBlocks, IndexerParams, indexer_topk, prepare_indexer_queries
from rorqual.ops.kv_records import write_ring
from rorqual.ops.linear import linear
from rorqual.ops.mhc import hc_head, hc_post, hc_pre


@dataclass
class IndexerResult:
    """What the latest index source leaves for the layers after it."""

    topk_indices: Tensor | None = None
    candidates: CandidateBlocks | None = None

    def select_tokens(self, kept: Tensor) -> None:
        self.topk_indices = None if self.topk_indices is None else self.topk_indices.index_select(0, kept)
        self.candidates = self.candidates and self.candidates._replace(
            block_indices=self.candidates.block_indices.index_select(0, kept)
        )


class KVSource:
    """Makes the entries and index keys that the layers up to the next source share."""

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, index: int) -> None:
        prefix, ratio, eps, regions = (
            f"layers.{index}.attn",
            config.layer_compress_ratios[index],
            config.rms_norm_eps,
            layout.regions,
        )
        self.compressor_proj = weights.load_linear(
            f"{prefix}.compressor.wkv", *[f"{prefix}.compressor.wgate"] * (ratio > 1)
        )
        self.indexer_wk = weights.load_linear(f"{prefix}.indexer.wk")
        norm, key_norm = (
            weights.load_norm(f"{prefix}.compressor.norm", eps),
            weights.load_norm(f"{prefix}.indexer.k_norm", eps),
        )
        no_bias = norm.weight.new_zeros(ratio, 1, config.head_dim)
        pooling = PoolingParams(regions[f"{index}.carry"], 0, no_bias) if ratio > 1 else None
        self.entry_compressor = CompressorParams(
            ratio, pooling, norm, regions[f"{index}.entries"], False, weights.dtype
        )
        self.key_compressor = CompressorParams(ratio, None, key_norm, regions[f"{index}.keys"], False, weights.dtype)

    def __call__(self, x: Tensor, turn: RopeCosSin, batch: Batch, replays: bool) -> None:
        projected, batch = batch.cp_all_gather(linear(x, self.compressor_proj, torch.float32)), batch.unsharded
        if replays:
            batch = replace(batch, positions=batch.positions.where(batch.is_replayed == 0, -1))
        latents = compress(projected, self.entry_compressor, turn.entry, batch)
        compress(linear(latents, self.indexer_wk, torch.float32), self.key_compressor, turn.entry, batch)
        if self.entry_compressor.pooling is not None:
            write_ring(projected.view(torch.uint8), self.entry_compressor.pooling.compressor_state, batch)


class DeepseekV41Attention:
    def __init__(self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, index: int) -> None:
        prefix, regions, source = f"layers.{index}.attn.indexer", layout.regions, config.find_kv_source(index)
        self.config, self.compress_ratio, self.is_candidate_source = (
            config,
            config.layer_compress_ratios[index],
            index == config.candidate_source_layer_id,
        )
        window, entries = regions[f"{index}.window"], regions[f"{source}.entries"] if self.compress_ratio else None
        self.latent_attention = LatentAttention(config, weights, index, window, entries)
        self.indexer = None
        if index in config.index_source_layer_ids:
            self.indexer = IndexerParams(
                regions[f"{source}.keys"], self.compress_ratio, config.index_topk, use_hadamard=False
            )
            self.indexer_wq_b, self.indexer_weights_proj = (
                weights.load_linear(f"{prefix}.wq_b"),
                weights.load_linear(f"{prefix}.weights_proj"),
            )

    def __call__(self, x: Tensor, selection: IndexerResult, turn: RopeCosSin, batch: Batch) -> Tensor:
        def pick(low_rank: Tensor) -> SideStreamTask[Tensor | None]:
            if self.indexer is None:
                return SideStreamTask(
                    lambda: selection.topk_indices if self.compress_ratio else None, len(x), inline=True
                )
            queries = linear(low_rank, self.indexer_wq_b, precise=True).view(len(x), self.config.index_n_heads, -1)
            return SideStreamTask(lambda: self._run_indexer(x, queries, selection, turn, batch), len(x))

        return self.latent_attention(x, pick, turn.token, batch)

    def _run_indexer(
        self, x: Tensor, queries: Tensor, selection: IndexerResult, turn: RopeCosSin, batch: Batch
    ) -> Tensor:
        assert self.indexer is not None
        within, fill = selection.candidates, None
        if self.is_candidate_source:
            blocks = batch.seq_indices.new_empty(len(x), self.config.candidate_topk_blocks)
            selection.candidates = fill = CandidateBlocks(blocks, self.config.candidate_block_size)
        prepared = prepare_indexer_queries(
            queries, linear(x, self.indexer_weights_proj, torch.float32), turn.token, self.indexer
        )
        selection.topk_indices = indexer_topk(*prepared, self.indexer, batch, within, fill)
        return selection.topk_indices


class DeepseekV41Layer(DeepseekLayerBase):
    def __init__(
        self,
        config: DeepseekV41Config,
        weights: WeightLoader,
        layout: KVCacheLayout,
        tables: EngramTables | None,
        index: int,
    ) -> None:
        super().__init__(config, weights, index)
        self.engram = Engram(config, weights, tables, index) if tables and index in config.engram_layers else None
        self.kv_source = KVSource(config, weights, layout, index) if index in config.kv_source_layer_ids else None
        self.attn = DeepseekV41Attention(config, weights, layout, index)


class DeepseekV41Model(DeepseekBase):
    config: DeepseekV41Config

    def __init__(
        self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool
    ) -> None:
        super().__init__(config, weights)
        self.bounded_replay, self.host_embedding = (
            bounded_replay,
            EngramTables(config, weights) if config.engram_layers else None,
        )
        self.layers = [
            DeepseekV41Layer(config, weights, layout, self.host_embedding, index)
            for index in range(config.num_hidden_layers)
        ]
        self.initial_gates = torch.eye(1, (config.hc_mult + 2) * config.hc_mult, dtype=torch.float32).to(weights.device)

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> ModelOutput:
        """The states are the head's normalised input, and a tap is a layer's input. Skipped tokens' are arbitrary."""
        self.prefetch(batch)
        config, count, streams = self.config, len(batch.unsharded.seq_indices), self.embed_residual(batch.token_ids)
        gates, turn, selection, means = (
            self.initial_gates.repeat(len(streams), 1),
            self.rope(batch),
            IndexerResult(),
            [],
        )
        for index, layer in enumerate(self.layers):
            if layer.engram is not None and batch.engram_rows is not None:
                streams = layer.engram(streams, batch.engram_rows)
            means += [batch.restore_all_tokens(streams.mean(1)) for tap in taps if tap == index]
            x, later = hc_pre(streams, layer.hc_attn, layer.attn_norm, gates)
            if layer.kv_source is not None:
                layer.kv_source(x, turn[layer.compress_ratio], batch, self.bounded_replay)
            kept = None
            if index >= config.first_decoder_layer:
                batch, kept = batch.drop_unneeded(config.compute_lookback(index, self.bounded_replay))
            if kept is not None:
                gates = later.join()
                if not len(kept):
                    for cached in self.cached_layers:
                        cached.skip()
                    nothing = x.new_zeros(count, x.shape[1])
                    return ModelOutput(nothing, [nothing] * len(taps))
                streams, x, gates = (tensor.index_select(0, kept) for tensor in (streams, x, gates))
                turn = self.rope(batch)
                selection.select_tokens(kept)
            y = layer.attn(x, selection, turn[layer.compress_ratio], batch)
            if kept is None:
                gates = later.join()
            streams = hc_post(streams, y, gates)
            x, later = hc_pre(streams, layer.hc_ffn, layer.ffn_norm, gates)
            streams = hc_post(streams, layer.ffn(x, batch), gates := later.join())
        return ModelOutput(batch.restore_all_tokens(hc_head(streams, gates, self.norm)), means)

    def compute_logits(self, states: Tensor) -> Tensor:
        return self.project(states)
