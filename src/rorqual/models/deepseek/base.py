"""The parts of a layer that both generations have."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.embedding import embed, head_logits
from rorqual.models.layers.mhc import load_hyper_connection
from rorqual.models.layers.moe import MoE
from rorqual.models.layers.rope import RotaryEmbedding


class DeepseekBase:
    """The ends of a model, which its drafter borrows."""

    def __init__(self, config: DeepseekConfig, weights: WeightLoader) -> None:
        self.config, self.tp_group, self.rope = config, weights.mesh.tp_group, RotaryEmbedding(config, weights.device)
        self.embedding, self.head = (
            weights.load_tensor("embed.weight", weights.dtype),
            weights.load_prepacked_linear("head"),
        )
        self.norm = weights.load_norm("norm", config.rms_norm_eps)
        cached = weights.expert_cache.layers if weights.expert_cache else {}
        self.cached_layers = [layer for name, layer in cached.items() if name.startswith("layers.")]

    def prefetch(self, batch: Batch) -> None:
        """Those of the first layer. Each of the others is announced by the one before."""
        if self.cached_layers:
            self.cached_layers[0].prefetch(batch.unsharded)

    def embed(self, token_ids: Tensor) -> Tensor:
        return embed(self.embedding, token_ids, self.tp_group)

    def embed_residual(self, token_ids: Tensor) -> Tensor:
        return self.embed(token_ids)[:, None].repeat(1, self.config.hc_mult, 1)

    def project(self, x: Tensor) -> Tensor:
        return head_logits(x, self.head, self.tp_group)


class DeepseekLayerBase:
    """A layer's mixers, norms and experts."""

    def __init__(self, config: DeepseekConfig, weights: WeightLoader, index: int) -> None:
        self.compress_ratio, prefix = config.get_compress_ratio(index), config.get_layer_prefix(index)
        self.hc_attn = load_hyper_connection(config, weights, f"{prefix}.hc_attn")
        self.attn_norm = weights.load_norm(f"{prefix}.attn_norm", config.rms_norm_eps)
        self.hc_ffn = load_hyper_connection(config, weights, f"{prefix}.hc_ffn")
        self.ffn_norm = weights.load_norm(f"{prefix}.ffn_norm", config.rms_norm_eps)
        self.ffn = MoE(config, weights, index)
