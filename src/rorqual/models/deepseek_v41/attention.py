"""DeepSeek V4.1's attention, with its compressors and indexers.

Each layer has its own sliding window, but layers share the rest of attention:

- A KV source writes the compressed entries and indexer keys for itself and the layers up to the next KV source.
- An index source selects the top-k entries for itself and the layers up to the next index source.
- The candidate source is an index source that also selects blocks of entries. Later index sources score only
  those blocks.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rorqual.batch.batch import Batch, TokenSelection
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.sizes import build_attention_sizes
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.layers.attention import LatentAttention
from rorqual.models.layers.rope import RopeCosSin
from rorqual.ops.common.formats import LinearInput
from rorqual.ops.compressor import CompressorParams, PoolingParams, compress
from rorqual.ops.indexer import CandidateBlocks, IndexerParams, indexer_topk, prepare_indexer_queries
from rorqual.ops.linear import linear


@dataclass
class IndexerResult:
    """The selections that index sources pass on to later layers, during one forward pass."""

    topk_indices: Tensor | None = None  # [num_tokens, index_topk] int32, from the latest index source.
    candidates: CandidateBlocks | None = None  # This is None until the candidate source has run.

    def select_tokens(self, selection: TokenSelection) -> None:
        """Keeps only the rows of the given tokens, after the batch has dropped the others."""
        if self.topk_indices is not None:
            self.topk_indices = selection.apply(self.topk_indices)
        if self.candidates is not None:
            block_indices = selection.apply(self.candidates.block_indices)
            self.candidates = self.candidates._replace(block_indices=block_indices)


class KVSource:
    """The compressors of a KV source layer, which write the compressed entries and the indexer's keys."""

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        prefix = f"layers.{layer_idx}.attn"
        compress_ratio = config.get_compress_ratio(layer_idx)

        # At ratio 1 an entry comes from a single token, so there is no gate and nothing to pool.
        projection_names = [f"{prefix}.compressor.wkv"]
        if compress_ratio > 1:
            projection_names.append(f"{prefix}.compressor.wgate")
        self.compressor_proj = weights.load_linear(*projection_names)
        self.indexer_wk = weights.load_linear(f"{prefix}.indexer.wk")
        entry_norm = weights.load_norm(f"{prefix}.compressor.norm", config.rms_norm_eps)
        key_norm = weights.load_norm(f"{prefix}.indexer.k_norm", config.rms_norm_eps)

        pooling = None
        if compress_ratio > 1:
            pooling = PoolingParams(
                compressor_state=layout.regions[f"{layer_idx}.compressor_state"],
                first_column=0,
                position_bias=entry_norm.weight.new_zeros(compress_ratio, 1, config.head_dim),  # V4.1 has no bias.
            )
        self.entry_compressor = CompressorParams(
            compress_ratio=compress_ratio,
            pooling=pooling,
            norm=entry_norm,
            entry_region=layout.regions[f"{layer_idx}.entries"],
            use_hadamard=False,
            dtype=weights.dtype,
        )
        # A key is projected from its entry, which is pooled already.
        self.key_compressor = CompressorParams(
            compress_ratio=compress_ratio,
            pooling=None,
            norm=key_norm,
            entry_region=layout.regions[f"{layer_idx}.keys"],
            use_hadamard=False,
            dtype=weights.dtype,
        )

    def start(self, x: Tensor, cos_sin: RopeCosSin, batch: Batch, bounded_replay: bool) -> SideStreamTask[None]:
        """Starts to write the entries and keys that this batch completes. `x` is [num_tokens, hidden_size]."""
        # Under context parallelism the compressors need an all-gather, which must not run on a side stream.
        is_sharded = batch.cp_info is not None
        return SideStreamTask(lambda: self._compress(x, cos_sin, batch, bounded_replay), x.shape[0], inline=is_sharded)

    def _compress(self, x: Tensor, cos_sin: RopeCosSin, batch: Batch, bounded_replay: bool) -> None:
        # Every context-parallel rank keeps the whole cache, so each compresses all the tokens.
        unsharded = batch.unsharded
        if bounded_replay:
            # A replayed token becomes padding here, so that it does not overwrite the entry that is cached for it.
            unsharded = replace(unsharded, positions=unsharded.positions.where(unsharded.is_replayed == 0, -1))
        projected = batch.cp_all_gather(linear(x, self.compressor_proj, torch.float32))

        compressor = self.entry_compressor
        unrotated_entries = projected.new_empty(len(projected), len(compressor.norm.weight), dtype=compressor.dtype)
        compress(projected, [compressor], cos_sin.entry, unsharded, unrotated_entries)
        keys = linear(unrotated_entries, self.indexer_wk, torch.float32)
        compress(keys, [self.key_compressor], cos_sin.entry, unsharded)


class DeepseekV41Attention:
    """One layer's attention, with an indexer if the layer is an index source."""

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        prefix = f"layers.{layer_idx}.attn"
        source_idx = config.find_kv_source(layer_idx)
        self.config = config
        self.compress_ratio = config.get_compress_ratio(layer_idx)
        self.is_candidate_source = layer_idx == config.candidate_source_layer_id
        self.latent_attention = LatentAttention(
            build_attention_sizes(config, layer_idx),
            weights,
            prefix,
            window_region=layout.regions[f"{layer_idx}.window"],
            entry_region=layout.regions[f"{source_idx}.entries"] if self.compress_ratio else None,
        )

        self.indexer = None
        if layer_idx in config.index_source_layer_ids:
            self.indexer = IndexerParams(
                key_region=layout.regions[f"{source_idx}.keys"],
                compress_ratio=self.compress_ratio,
                top_k=config.index_topk,
                use_hadamard=False,
            )
            self.indexer_wq_b = weights.load_linear(f"{prefix}.indexer.wq_b")
            self.indexer_weights_proj = weights.load_linear(f"{prefix}.indexer.weights_proj")

    def __call__(
        self,
        x: LinearInput,
        indexer_result: IndexerResult,
        cos_sin: RopeCosSin,
        batch: Batch,
        kv_task: SideStreamTask[None] | None = None,
    ) -> Tensor:
        """Attends and updates the sliding window. `x` and the result are [num_tokens, hidden_size].

        An index source updates `indexer_result`, and any other layer reuses it. In a KV source layer, `kv_task` is the
        result of `KVSource.start`, which this call joins.
        """
        num_tokens = x.values.shape[0]

        def reuse_selection(_: object) -> SideStreamTask[Tensor | None]:
            if kv_task is not None:
                kv_task.join()
            topk_indices = indexer_result.topk_indices if self.compress_ratio else None
            return SideStreamTask(lambda: topk_indices, num_tokens, inline=True)

        if self.indexer is None:
            return self.latent_attention(x, reuse_selection, cos_sin.token, batch)

        weights_task = SideStreamTask(lambda: linear(x.values, self.indexer_weights_proj, torch.float32), num_tokens)

        def start_indexer(q_lora: LinearInput) -> SideStreamTask[Tensor | None]:
            queries = linear(q_lora, self.indexer_wq_b, precise=True).view(num_tokens, self.config.index_n_heads, -1)
            return SideStreamTask(
                lambda: self._run_indexer(queries, weights_task.join(), kv_task, indexer_result, cos_sin, batch),
                num_tokens,
            )

        return self.latent_attention(x, start_indexer, cos_sin.token, batch)

    def _run_indexer(
        self,
        queries: Tensor,
        head_weights: Tensor,
        kv_task: SideStreamTask[None] | None,
        indexer_result: IndexerResult,
        cos_sin: RopeCosSin,
        batch: Batch,
    ) -> Tensor:
        """Selects entries for the [num_tokens, index_n_heads, index_head_dim] queries.

        The [num_tokens, index_topk] int32 selection is stored in `indexer_result`, and also returned.
        """
        assert self.indexer is not None
        candidates = indexer_result.candidates
        candidates_out = None
        if self.is_candidate_source:
            block_indices = queries.new_empty(len(queries), self.config.candidate_topk_blocks, dtype=torch.int32)
            candidates_out = CandidateBlocks(block_indices, self.config.candidate_block_size)
            indexer_result.candidates = candidates_out

        queries, head_weights = prepare_indexer_queries(queries, head_weights, cos_sin.token, self.indexer)
        if kv_task is not None:
            kv_task.join()
        topk_indices = indexer_topk(queries, head_weights, self.indexer, batch, candidates, candidates_out)
        indexer_result.topk_indices = topk_indices
        return topk_indices
