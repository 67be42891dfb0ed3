"""The specs of the tensors that DeepSeek V4 and V4.1 both have, under their released names."""

from collections.abc import Mapping

from rorqual.checkpoint.manifest import (
    FLOAT_DTYPES,
    FP4,
    FP8,
    Manifest,
    TensorHeader,
    TensorSpec,
    linear_specs,
    norm_spec,
)
from rorqual.models.deepseek.config import DeepseekConfig


class ManifestBuilder:
    """Lists the tensors of each part of a DeepSeek model. The subclasses for V4 and V4.1 combine the parts.

    `headers` holds the checkpoint's headers, and is empty if there is no checkpoint.
    """

    def __init__(self, config: DeepseekConfig, headers: Mapping[str, TensorHeader]) -> None:
        self.config = config
        self.headers = headers

    def embedding_and_head_specs(self) -> Manifest:
        hidden_size = self.config.hidden_size
        shape = (self.config.vocab_size, hidden_size)
        return {
            "embed.weight": TensorSpec("BF16", shape, std=1.0, must_be_nonzero=True),
            "norm.weight": norm_spec(hidden_size),
            "head.weight": TensorSpec("BF16", shape, std=hidden_size**-0.5, must_be_nonzero=True),
        }

    def layer_specs(self, prefix: str, num_experts: int) -> Manifest:
        """Returns the tensors that every layer has. Compressors, indexers and the router's bias are not among them."""
        specs = self._attention_specs(f"{prefix}.attn")
        specs |= self._moe_specs(f"{prefix}.ffn", num_experts)
        for sublayer in ("attn", "ffn"):
            # There is a scale for each kind of gate: to read the residual, to write it, and to mix its copies.
            specs |= self._hyper_connection_specs(f"{prefix}.hc_{sublayer}", self.config.num_hc_gates, num_scales=3)
            specs[f"{prefix}.{sublayer}_norm.weight"] = norm_spec(self.config.hidden_size)
        return specs

    def router_bias_specs(self, prefix: str, num_experts: int) -> Manifest:
        return {f"{prefix}.ffn.gate.bias": TensorSpec("F32", (num_experts,), std=0.01)}

    def indexer_specs(self, prefix: str) -> Manifest:
        """Returns the indexer's projections for its queries and its head weights."""
        config = self.config
        query_size = config.index_n_heads * config.index_head_dim
        specs = self.quantized_linear_specs(f"{prefix}.wq_b", query_size, config.q_lora_rank)
        specs |= linear_specs(f"{prefix}.weights_proj", config.index_n_heads, config.hidden_size)
        return specs

    def dspark_specs(self) -> Manifest:
        """Returns DSpark's input projection and heads, which are stored with its first and last layer respectively."""
        config = self.config
        hidden_size = config.hidden_size
        num_aux_layers = max(len(config.dspark_target_layer_ids), 1)
        specs = self.quantized_linear_specs("mtp.0.main_proj", hidden_size, num_aux_layers * hidden_size)
        specs["mtp.0.main_norm.weight"] = norm_spec(hidden_size)

        prefix = f"mtp.{config.num_draft_layers - 1}"
        specs[f"{prefix}.norm.weight"] = norm_spec(hidden_size)
        markov_shape = (config.vocab_size, config.dspark_markov_rank)
        for name in config.markov_weight_names:
            specs[f"{prefix}.markov_head.{name}.weight"] = TensorSpec("BF16", markov_shape)
        specs |= linear_specs(f"{prefix}.confidence_head.proj", 1, hidden_size + config.dspark_markov_rank)
        return specs

    def hc_head_specs(self, prefix: str) -> Manifest:
        """Returns the hyper-connection before an LM head, which only reads the residual."""
        return self._hyper_connection_specs(prefix, num_gates=self.config.hc_mult, num_scales=1)

    def quantized_linear_specs(
        self, name: str, out_features: int, in_features: int, is_routed: bool = False
    ) -> Manifest:
        """Returns a linear layer that is quantized in the released checkpoints. Only routed experts can be FP4.

        The stored format takes precedence over the released one, because the base models have FP8 experts, and
        copies of a model differ in what they leave unquantized.
        """
        if not self.config.is_quantized:
            return linear_specs(name, out_features, in_features)

        dtype = FP4 if is_routed and self.config.expert_dtype == "fp4" else FP8
        supported_dtypes = (*FLOAT_DTYPES, FP8, FP4) if is_routed else (*FLOAT_DTYPES, FP8)
        header = self.headers.get(f"{name}.weight")
        if header is not None and header.dtype in supported_dtypes:
            dtype = header.dtype
        return linear_specs(name, out_features, in_features, dtype, self.config.fp8_block_size)

    def _hyper_connection_specs(self, prefix: str, num_gates: int, num_scales: int) -> Manifest:
        residual_size = self.config.hc_mult * self.config.hidden_size
        return {
            f"{prefix}_fn": TensorSpec("F32", (num_gates, residual_size), std=residual_size**-0.5),
            f"{prefix}_base": TensorSpec("F32", (num_gates,), std=0.5),
            f"{prefix}_scale": TensorSpec("F32", (num_scales,), mean=0.5, std=0.1),
        }

    def _attention_specs(self, prefix: str) -> Manifest:
        config = self.config
        query_size = config.num_attention_heads * config.head_dim
        o_lora_size = config.o_groups * config.o_lora_rank
        return {
            f"{prefix}.attn_sink": TensorSpec("F32", (config.num_attention_heads,), std=1.0),
            f"{prefix}.q_norm.weight": norm_spec(config.q_lora_rank),
            f"{prefix}.kv_norm.weight": norm_spec(config.head_dim),
            **self.quantized_linear_specs(f"{prefix}.wq_a", config.q_lora_rank, config.hidden_size),
            **self.quantized_linear_specs(f"{prefix}.wq_b", query_size, config.q_lora_rank),
            **self.quantized_linear_specs(f"{prefix}.wkv", config.head_dim, config.hidden_size),
            **self.quantized_linear_specs(f"{prefix}.wo_a", o_lora_size, query_size // config.o_groups),
            **self.quantized_linear_specs(f"{prefix}.wo_b", config.hidden_size, o_lora_size),
        }

    def _moe_specs(self, prefix: str, num_experts: int) -> Manifest:
        hidden_size = self.config.hidden_size
        intermediate_size = self.config.moe_intermediate_size
        shape_by_projection = {
            "w1": (intermediate_size, hidden_size),
            "w3": (intermediate_size, hidden_size),
            "w2": (hidden_size, intermediate_size),
        }

        specs = linear_specs(f"{prefix}.gate", num_experts, hidden_size)
        for projection, (out_features, in_features) in shape_by_projection.items():
            specs |= self.quantized_linear_specs(f"{prefix}.shared_experts.{projection}", out_features, in_features)
            for expert_idx in range(num_experts):
                name = f"{prefix}.experts.{expert_idx}.{projection}"
                specs |= self.quantized_linear_specs(name, out_features, in_features, is_routed=True)
        return specs


def mark_not_loaded(specs: Manifest) -> Manifest:
    """Returns the specs of tensors that stay on disk. They may be absent, but their headers are checked if present."""
    return {name: spec._replace(is_loaded=False) for name, spec in specs.items()}
