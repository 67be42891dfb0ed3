"""The base classes of DeepSeek V4's and V4.1's models and layers."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.deepseek.sizes import build_moe_sizes, build_rope_sizes
from rorqual.models.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from rorqual.models.layers.mhc import Residual, load_hyper_connection
from rorqual.models.layers.moe import MoE
from rorqual.models.layers.rope import RotaryEmbedding
from rorqual.ops.common.formats import LinearInput


class DeepseekBase:
    """A model's RoPE, embedding, final norm and LM head. A drafter uses all of them except the norm."""

    def __init__(self, config: DeepseekConfig, weights: WeightLoader) -> None:
        self.config = config
        self.rope = RotaryEmbedding(build_rope_sizes(config), weights.device)

        tp_group = weights.mesh.tp_group
        self.embed = VocabParallelEmbedding(weights.load_tensor("embed.weight", weights.dtype), tp_group)
        self.head = ParallelLMHead(weights.load_prepacked_linear("head"), tp_group)
        self.norm = weights.load_norm("norm", config.rms_norm_eps)

        # The model's MoE layers that use the expert cache, in order. Draft layers are left out.
        all_cached_layers = weights.expert_cache.layers if weights.expert_cache else {}
        self.cached_layers = [layer for name, layer in all_cached_layers.items() if name.startswith("layers.")]

    def prefetch_experts(self, batch: Batch) -> None:
        """Starts copying the first layer's offloaded experts to the GPU. Each layer does the same for the next one."""
        if self.cached_layers:
            self.cached_layers[0].prefetch(batch.unsharded)

    def embed_residual(self, token_ids: Tensor) -> Tensor:
        """Returns the first residual, [num_tokens, hc_mult, hidden_size], as a view that repeats the embedding."""
        return self.embed(token_ids)[:, None].expand(-1, self.config.hc_mult, -1)


class DeepseekLayerBase:
    """A layer's hyper-connections, norms and MoE. A subclass adds the attention, as `attn`."""

    attn_fp8_group_size: int

    def __init__(self, config: DeepseekConfig, weights: WeightLoader, layer_idx: int) -> None:
        prefix = config.get_layer_prefix(layer_idx)
        self.compress_ratio = config.get_compress_ratio(layer_idx)
        self.hc_attn = load_hyper_connection(weights, f"{prefix}.hc_attn", config.hc_eps, config.hc_sinkhorn_iters)
        self.attn_norm = weights.load_norm(f"{prefix}.attn_norm", config.rms_norm_eps)
        self.hc_ffn = load_hyper_connection(weights, f"{prefix}.hc_ffn", config.hc_eps, config.hc_sinkhorn_iters)
        self.ffn_norm = weights.load_norm(f"{prefix}.ffn_norm", config.rms_norm_eps)
        self.ffn = MoE(build_moe_sizes(config, layer_idx, weights.mesh.parallel_rank), weights, f"{prefix}.ffn")
        self.ffn_fp8_group_size = self.ffn.input_fp8_group_size

    def read_attn_input(self, residual: Residual) -> LinearInput:
        """Returns attention's normalized [num_tokens, hidden_size] input."""
        return residual.read(self.hc_attn, self.attn_norm, self.attn_fp8_group_size)

    def run_ffn(self, residual: Residual, batch: Batch) -> None:
        """Runs the MoE inside its hyper-connection."""
        x = residual.read(self.hc_ffn, self.ffn_norm, self.ffn_fp8_group_size)
        residual.write(self.ffn(x, batch))
