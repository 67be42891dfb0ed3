"""The attention layer of DeepSeek V4 and V4.1."""

from collections.abc import Callable

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.region import CacheRegion
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.kv_records import encode_window_records, write_ring
from rorqual.ops.linear import grouped_linear, linear, round_to_fp8
from rorqual.ops.norm import rms_norm
from rorqual.ops.sparse_attention import SparseAttentionParams, sparse_attention

# Takes the queries' low-rank form, which the indexer shares. What it starts runs beside the queries' own product.
StartIndexer = Callable[[Tensor], SideStreamTask[Tensor | None]]


class LatentAttention:
    """All of attention but the making and picking of compressed entries."""

    def __init__(
        self,
        config: DeepseekConfig,
        weights: WeightLoader,
        index: int,
        window: CacheRegion,
        entries: CacheRegion | None = None,
    ) -> None:
        prefix, eps, self.config = f"{config.get_layer_prefix(index)}.attn", config.rms_norm_eps, config
        self.wq_a_wkv = weights.load_linear(f"{prefix}.wq_a", f"{prefix}.wkv")
        self.q_norm = weights.load_norm(f"{prefix}.q_norm", eps)
        self.kv_norm = weights.load_norm(f"{prefix}.kv_norm", eps)
        self.wq_b = weights.load_linear(f"{prefix}.wq_b")
        self.wo_a = weights.load_linear(f"{prefix}.wo_a", num_groups=config.o_groups).split_rows(config.o_groups)
        self.tp_group = weights.mesh.tp_group
        self.wo_b = weights.load_linear(f"{prefix}.wo_b")
        self.rounds_output = config.has_fp8_attention_output and config.is_quantized
        sinks, head_eps = weights.load_tensor(f"{prefix}.attn_sink"), eps if config.has_query_head_norm else None
        self.sparse = SparseAttentionParams(
            sinks, head_eps, config.sliding_window, window, config.get_compress_ratio(index), entries
        )

    def __call__(self, x: Tensor, pick: StartIndexer | None, turn: Tensor, batch: Batch) -> Tensor:
        config, rank, window = self.config, self.config.q_lora_rank, self.sparse.window_region
        down = linear(x, self.wq_a_wkv, precise=True)
        fresh = batch.cp_all_gather(encode_window_records(down[:, rank:], self.kv_norm, turn, window))
        low_rank = rms_norm(down[:, :rank], self.q_norm)
        picks = pick and pick(low_rank)
        heads = linear(low_rank, self.wq_b).view(len(x), config.num_attention_heads, -1)
        heads = sparse_attention(heads, fresh, picks.join() if picks else None, turn, self.sparse, batch)
        # Without a causal mask they are drafts' rows, which nothing reads again.
        saved = SideStreamTask(
            lambda: write_ring(fresh, window, batch.unsharded) if self.sparse.is_causal else None, len(x)
        )
        if self.rounds_output:
            heads = round_to_fp8(heads, config.fp8_block_size)
        out = linear(grouped_linear(heads.view(len(x), config.o_groups, -1), self.wo_a), self.wo_b)
        saved.join()
        return self.tp_group.all_reduce(out)

    def write_window(self, x: Tensor, turn: Tensor, batch: Batch) -> None:
        """Writes the tokens' window rows, and attends to nothing."""
        latents = linear(x, self.wq_a_wkv.drop_first_rows(self.config.q_lora_rank), precise=True)
        write_ring(
            encode_window_records(latents, self.kv_norm, turn, self.sparse.window_region),
            self.sparse.window_region,
            batch,
        )
