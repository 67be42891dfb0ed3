"""The attention layer of DeepSeek V4 and V4.1."""

from collections.abc import Callable

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.device.side_streams import Branch
from rorqual.kv_cache.region import Region
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.kv_records import save_recent, window_records
from rorqual.ops.linear import grouped_linear, linear, round_to_fp8
from rorqual.ops.norm import rms_norm
from rorqual.ops.sparse_attention import SparseAttention, sparse_attention

# Takes the queries' low-rank form, which the indexer shares. What it starts runs beside the queries' own product.
Pick = Callable[[Tensor], Branch[Tensor | None]]


class LatentAttention:
    """All of attention but the making and picking of compressed entries."""

    def __init__(
        self, config: DeepseekConfig, weights: Weights, index: int, window: Region, entries: Region | None = None
    ) -> None:
        prefix, eps, self.config = f"{config.prefix(index)}.attn", config.rms_norm_eps, config
        self.down = weights.matrix(f"{prefix}.wq_a", f"{prefix}.wkv")
        self.query_norm = weights.norm(f"{prefix}.q_norm", eps)
        self.latent_norm = weights.norm(f"{prefix}.kv_norm", eps)
        self.up = weights.matrix(f"{prefix}.wq_b")
        self.output_groups = weights.matrix(f"{prefix}.wo_a", groups=config.o_groups).split(config.o_groups)
        self.group = weights.mesh.tensor
        self.output = weights.matrix(f"{prefix}.wo_b")
        self.rounds_output = config.rounds_output and config.quantized
        sinks, head_eps = weights.tensor(f"{prefix}.attn_sink"), eps if config.norms_heads else None
        self.sparse = SparseAttention(sinks, head_eps, config.sliding_window, window, config.ratio(index), entries)

    def __call__(self, x: Tensor, pick: Pick | None, turn: Tensor, batch: Batch) -> Tensor:
        config, rank, window = self.config, self.config.q_lora_rank, self.sparse.window
        down = linear(x, self.down, precise=True)
        fresh = batch.gather(window_records(down[:, rank:], self.latent_norm, turn, window))
        low_rank = rms_norm(down[:, :rank], self.query_norm)
        picks = pick and pick(low_rank)
        heads = linear(low_rank, self.up).view(len(x), config.num_attention_heads, -1)
        heads = sparse_attention(heads, fresh, picks.join() if picks else None, turn, self.sparse, batch)
        # Without a causal mask they are drafts' rows, which nothing reads again.
        saved = Branch(lambda: save_recent(fresh, window, batch.whole) if self.sparse.causal else None, len(x))
        if self.rounds_output:
            heads = round_to_fp8(heads, config.fp8_block)
        out = linear(grouped_linear(heads.view(len(x), config.o_groups, -1), self.output_groups), self.output)
        saved.join()
        return self.group.sum(out)

    def remember(self, x: Tensor, turn: Tensor, batch: Batch) -> None:
        """Writes the tokens' window rows, and attends to nothing."""
        latents = linear(x, self.down.rows_from(self.config.q_lora_rank), precise=True)
        save_recent(window_records(latents, self.latent_norm, turn, self.sparse.window), self.sparse.window, batch)
