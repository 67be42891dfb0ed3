"""DeepSeek V4's attention, with its compressors and indexer."""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.sizes import build_attention_sizes
from rorqual.models.deepseek_v4.config import CSA_RATIO, DeepseekV4Config
from rorqual.models.layers.attention import LatentAttention
from rorqual.models.layers.rope import RopeCosSin
from rorqual.ops.common.formats import LinearInput
from rorqual.ops.compressor import CompressorParams, PoolingParams, compress
from rorqual.ops.indexer import IndexerParams, indexer_topk, prepare_indexer_queries
from rorqual.ops.linear import linear


class DeepseekV4Attention:
    """One layer's attention, with its compressors and indexer.

    Every layer attends to a sliding window. Its compress ratio decides what else it attends to:

    - 0: nothing else.
    - 4, compressed sparse attention (CSA): the `index_topk` compressed entries that the indexer selects.
    - 128, heavily compressed attention (HCA): every compressed entry.
    """

    def __init__(self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        prefix = f"layers.{layer_idx}.attn"
        self.compress_ratio = config.get_compress_ratio(layer_idx)
        self.has_indexer = self.compress_ratio == CSA_RATIO
        self.num_index_heads = config.index_n_heads
        self.latent_attention = LatentAttention(
            build_attention_sizes(config, layer_idx),
            weights,
            prefix,
            window_region=layout.regions[f"{layer_idx}.window"],
            entry_region=layout.regions.get(f"{layer_idx}.entries"),
        )
        if self.has_indexer:
            self.indexer = IndexerParams(
                key_region=layout.regions[f"{layer_idx}.keys"],
                compress_ratio=self.compress_ratio,
                top_k=config.index_topk,
                use_hadamard=config.is_quantized,
            )
            self.indexer_wq_b = weights.load_linear(f"{prefix}.indexer.wq_b")
        if self.compress_ratio:
            self._load_compressors(config, weights, layout, layer_idx)

    def _load_compressors(
        self, config: DeepseekV4Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int
    ) -> None:
        """Loads the compressor that writes the entries and, in a CSA layer, the one that writes the indexer's keys.

        One matmul with `compressor_proj` gives each compressor's values and gates, and then the indexer's head weights.
        """
        prefix = f"layers.{layer_idx}.attn"
        region_name_by_compressor = {f"{prefix}.compressor": "entries"}
        if self.has_indexer:
            region_name_by_compressor[f"{prefix}.indexer.compressor"] = "keys"

        self.compressor_state = layout.regions[f"{layer_idx}.compressor_state"]
        self.compressors: list[CompressorParams] = []
        projection_names = []
        first_column = 0
        for name, region_name in region_name_by_compressor.items():
            norm = weights.load_norm(f"{name}.norm", config.rms_norm_eps)
            # [compress_ratio, 1 or 2, head_dim] float32. A CSA layer pools each token into two entries.
            position_bias = weights.load_tensor(f"{name}.ape").view(self.compress_ratio, -1, len(norm.weight))
            compressor = CompressorParams(
                compress_ratio=self.compress_ratio,
                pooling=PoolingParams(self.compressor_state, first_column, position_bias),
                norm=norm,
                entry_region=layout.regions[f"{layer_idx}.{region_name}"],
                use_hadamard=region_name == "keys" and config.is_quantized,
                dtype=weights.dtype,
            )
            self.compressors.append(compressor)
            projection_names += [f"{name}.wkv", f"{name}.wgate"]
            num_gates = position_bias[0].numel()
            first_column += 2 * num_gates  # There is a value for each gate.

        if self.has_indexer:
            projection_names.append(f"{prefix}.indexer.weights_proj")
        self.compressor_proj = weights.load_linear(*projection_names)

    def __call__(self, x: LinearInput, cos_sin: RopeCosSin, batch: Batch) -> Tensor:
        """Attends and updates the cache. `x` and the result are [num_tokens, hidden_size]."""
        if not self.compress_ratio:
            return self.latent_attention(x, None, cos_sin.token, batch)

        num_tokens = x.values.shape[0]
        # Under context parallelism the compressors need an all-gather, which must not run on a side stream.
        is_sharded = batch.cp_info is not None
        compress_task = SideStreamTask(lambda: self._compress(x.values, cos_sin, batch), num_tokens, inline=is_sharded)

        def start_indexer(q_lora: LinearInput) -> SideStreamTask[Tensor | None]:
            # An HCA layer selects nothing, but its attention must still wait for the new entries.
            queries = linear(q_lora, self.indexer_wq_b, precise=True) if self.has_indexer else None
            return SideStreamTask(lambda: self._run_indexer(queries, compress_task.join(), cos_sin, batch), num_tokens)

        return self.latent_attention(x, start_indexer, cos_sin.token, batch)

    def _compress(self, x: Tensor, cos_sin: RopeCosSin, batch: Batch) -> Tensor:
        """Writes the entries and keys that this batch completes, and returns the float32 `compressor_proj` output."""
        projected = linear(x, self.compressor_proj, torch.float32)

        # Every context-parallel rank keeps the whole cache, so each compresses all the tokens.
        compress(batch.cp_all_gather(projected), self.compressors, cos_sin.entry, batch.unsharded)
        return projected

    def _run_indexer(
        self, queries: Tensor | None, projected: Tensor, cos_sin: RopeCosSin, batch: Batch
    ) -> Tensor | None:
        """Returns the selected entries as [num_tokens, index_topk] int32, or None if the layer has no indexer.

        `queries` is [num_tokens, index_n_heads * index_head_dim], and `projected` is the result of `_compress`.
        """
        if queries is None:
            return None
        queries = queries.view(len(projected), self.num_index_heads, -1)
        head_weights = projected[:, -self.num_index_heads :]
        queries, head_weights = prepare_indexer_queries(queries, head_weights, cos_sin.token, self.indexer)
        return indexer_topk(queries, head_weights, self.indexer, batch)
