"""The parts of a layer that both generations have."""

from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.layers.embedding import embed, head_logits
from rorqual.models.layers.mhc import mixer
from rorqual.models.layers.moe import MoE
from rorqual.models.layers.rope import Rope


class Trunk:
    """The ends of a model, which its drafter borrows."""

    def __init__(self, config: DeepseekConfig, weights: Weights) -> None:
        self.config, self.group, self.rope = config, weights.mesh.tensor, Rope(config, weights.device)
        self.embedding, self.head = weights.tensor("embed.weight", weights.dtype), weights.fastest_matrix("head")
        self.norm = weights.norm("norm", config.rms_norm_eps)
        cached = weights.expert_cache.layers if weights.expert_cache else {}
        self.cached = [layer for name, layer in cached.items() if name.startswith("layers.")]

    def send_for_experts(self, batch: Batch) -> None:
        """Those of the first layer. Each of the others is announced by the one before."""
        if self.cached:
            self.cached[0].expect(batch.whole)

    def embed(self, token_ids: Tensor) -> Tensor:
        return embed(self.embedding, token_ids, self.group)

    def first_streams(self, token_ids: Tensor) -> Tensor:
        return self.embed(token_ids)[:, None].repeat(1, self.config.hc_mult, 1)

    def project(self, x: Tensor) -> Tensor:
        return head_logits(x, self.head, self.group)


class Block:
    """A layer's mixers, norms and experts."""

    def __init__(self, config: DeepseekConfig, weights: Weights, index: int) -> None:
        self.ratio, prefix = config.ratio(index), config.prefix(index)
        self.attention_mixer = mixer(config, weights, f"{prefix}.hc_attn")
        self.attention_norm = weights.norm(f"{prefix}.attn_norm", config.rms_norm_eps)
        self.moe_mixer = mixer(config, weights, f"{prefix}.hc_ffn")
        self.moe_norm = weights.norm(f"{prefix}.ffn_norm", config.rms_norm_eps)
        self.moe = MoE(config, weights, index)
