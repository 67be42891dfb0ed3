"""DeepSeek V4.1's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.device.side_streams import Branch
from rorqual.kv_cache.layout import Layout
from rorqual.models.deepseek.base import Block, Trunk
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.engram import Engram, Tables
from rorqual.models.interface import Hidden
from rorqual.models.layers.attention import LatentAttention
from rorqual.models.layers.rope import Turns
from rorqual.ops.compressor import Compressor, Pooling, compress
from rorqual.ops.indexer import Indexer, Pool, pick_entries, prepare_queries
from rorqual.ops.kv_records import save_recent
from rorqual.ops.linear import linear
from rorqual.ops.mhc import fold_streams, read_streams, write_streams


@dataclass
class Selection:
    """What the latest index source leaves for the layers after it."""

    picks: Tensor | None = None
    pool: Pool | None = None

    def narrow(self, kept: Tensor) -> None:
        self.picks = None if self.picks is None else self.picks.index_select(0, kept)
        self.pool = self.pool and self.pool._replace(blocks=self.pool.blocks.index_select(0, kept))


class Source:
    """Makes the entries and index keys that the layers up to the next source share."""

    def __init__(self, config: DeepseekV41Config, weights: Weights, layout: Layout, index: int) -> None:
        prefix, ratio, eps, regions = f"layers.{index}.attn", config.ratios[index], config.rms_norm_eps, layout.regions
        self.projection = weights.matrix(f"{prefix}.compressor.wkv", *[f"{prefix}.compressor.wgate"] * (ratio > 1))
        self.key_projection = weights.matrix(f"{prefix}.indexer.wk")
        norm, key_norm = weights.norm(f"{prefix}.compressor.norm", eps), weights.norm(f"{prefix}.indexer.k_norm", eps)
        no_bias = norm.weight.new_zeros(ratio, 1, config.head_dim)
        pooling = Pooling(regions[f"{index}.carry"], 0, no_bias) if ratio > 1 else None
        self.entries = Compressor(ratio, pooling, norm, regions[f"{index}.entries"], False, weights.dtype)
        self.keys = Compressor(ratio, None, key_norm, regions[f"{index}.keys"], False, weights.dtype)

    def __call__(self, x: Tensor, turn: Turns, batch: Batch, replays: bool) -> None:
        projected, batch = batch.gather(linear(x, self.projection, torch.float32)), batch.whole
        if replays:
            batch = replace(batch, positions=batch.positions.where(batch.replayed == 0, -1))
        latents = compress(projected, self.entries, turn.run, batch)
        compress(linear(latents, self.key_projection, torch.float32), self.keys, turn.run, batch)
        if self.entries.pooling is not None:
            save_recent(projected.view(torch.uint8), self.entries.pooling.carry, batch)


class Attention:
    def __init__(self, config: DeepseekV41Config, weights: Weights, layout: Layout, index: int) -> None:
        prefix, regions, source = f"layers.{index}.attn.indexer", layout.regions, config.source_of(index)
        self.config, self.ratio, self.fills_pool = (
            config,
            config.ratios[index],
            index == config.candidate_source_layer_id,
        )
        window, entries = regions[f"{index}.window"], regions[f"{source}.entries"] if self.ratio else None
        self.attend = LatentAttention(config, weights, index, window, entries)
        self.indexer = None
        if index in config.index_source_layer_ids:
            self.indexer = Indexer(regions[f"{source}.keys"], self.ratio, config.index_topk, spread=False)
            self.indexer_up, self.head_weights = (
                weights.matrix(f"{prefix}.wq_b"),
                weights.matrix(f"{prefix}.weights_proj"),
            )

    def __call__(self, x: Tensor, selection: Selection, turn: Turns, batch: Batch) -> Tensor:
        def pick(low_rank: Tensor) -> Branch[Tensor | None]:
            if self.indexer is None:
                return Branch(lambda: selection.picks if self.ratio else None, len(x), in_line=True)
            queries = linear(low_rank, self.indexer_up, precise=True).view(len(x), self.config.index_n_heads, -1)
            return Branch(lambda: self._pick(x, queries, selection, turn, batch), len(x))

        return self.attend(x, pick, turn.own, batch)

    def _pick(self, x: Tensor, queries: Tensor, selection: Selection, turn: Turns, batch: Batch) -> Tensor:
        assert self.indexer is not None
        within, fill = selection.pool, None
        if self.fills_pool:
            blocks = batch.rows.new_empty(len(x), self.config.candidate_topk_blocks)
            selection.pool = fill = Pool(blocks, self.config.candidate_block_size)
        prepared = prepare_queries(queries, linear(x, self.head_weights, torch.float32), turn.own, self.indexer)
        selection.picks = pick_entries(*prepared, self.indexer, batch, within, fill)
        return selection.picks


class Layer(Block):
    def __init__(
        self, config: DeepseekV41Config, weights: Weights, layout: Layout, tables: Tables | None, index: int
    ) -> None:
        super().__init__(config, weights, index)
        self.engram = Engram(config, weights, tables, index) if tables and index in config.engram_layers else None
        self.source = Source(config, weights, layout, index) if index in config.kv_source_layer_ids else None
        self.attention = Attention(config, weights, layout, index)


class DeepseekV41Model(Trunk):
    config: DeepseekV41Config

    def __init__(self, config: DeepseekV41Config, weights: Weights, layout: Layout, bounded_replay: bool) -> None:
        super().__init__(config, weights)
        self.bounded_replay, self.lookup = bounded_replay, Tables(config, weights) if config.engram_layers else None
        self.layers = [Layer(config, weights, layout, self.lookup, index) for index in range(config.num_hidden_layers)]
        self.first_gates = torch.eye(1, (config.hc_mult + 2) * config.hc_mult, dtype=torch.float32).to(weights.device)

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> Hidden:
        """The states are the head's normalised input, and a tap is a layer's input. Skipped tokens' are arbitrary."""
        self.send_for_experts(batch)
        config, count, streams = self.config, len(batch.whole.rows), self.first_streams(batch.token_ids)
        gates, turn, selection, means = self.first_gates.repeat(len(streams), 1), self.rope(batch), Selection(), []
        for index, layer in enumerate(self.layers):
            if layer.engram is not None and batch.fetched is not None:
                streams = layer.engram(streams, batch.fetched)
            means += [batch.restore(streams.mean(1)) for tap in taps if tap == index]
            x, later = read_streams(streams, layer.attention_mixer, layer.attention_norm, gates)
            if layer.source is not None:
                layer.source(x, turn[layer.ratio], batch, self.bounded_replay)
            kept = None
            if index >= config.decoder_start:
                batch, kept = batch.narrowed(config.lookback(index, self.bounded_replay))
            if kept is not None:
                gates = later.join()
                if not len(kept):
                    for cached in self.cached:
                        cached.skip()
                    nothing = x.new_zeros(count, x.shape[1])
                    return Hidden(nothing, [nothing] * len(taps))
                streams, x, gates = (tensor.index_select(0, kept) for tensor in (streams, x, gates))
                turn = self.rope(batch)
                selection.narrow(kept)
            y = layer.attention(x, selection, turn[layer.ratio], batch)
            if kept is None:
                gates = later.join()
            streams = write_streams(streams, y, gates)
            x, later = read_streams(streams, layer.moe_mixer, layer.moe_norm, gates)
            streams = write_streams(streams, layer.moe(x, batch), gates := later.join())
        return Hidden(batch.restore(fold_streams(streams, gates, self.norm)), means)

    def logits(self, states: Tensor) -> Tensor:
        return self.project(states)
