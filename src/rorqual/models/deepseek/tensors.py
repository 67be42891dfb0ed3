"""The tensors that both generations have, by their released names."""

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
    def __init__(self, config: DeepseekConfig, headers: Mapping[str, TensorHeader]) -> None:
        self.shared = config
        self.headers = headers

    def embedding_and_head_specs(self) -> Manifest:
        shape = self.shared.vocab_size, self.shared.hidden_size
        return {
            "embed.weight": TensorSpec("BF16", shape, std=1.0, must_be_nonzero=True),
            "norm.weight": norm_spec(shape[1]),
            "head.weight": TensorSpec("BF16", shape, std=shape[1] ** -0.5, must_be_nonzero=True),
        }

    def layer_specs(self, prefix: str, experts: int) -> Manifest:
        """A layer that has only a window, and whose router lacks its bias."""
        streams = self.shared.hc_mult
        specs = self._attention_specs(f"{prefix}.attn") | self._moe_specs(f"{prefix}.ffn", experts)
        for part in "attn", "ffn":
            specs |= self.hyper_connection_specs(f"{prefix}.hc_{part}", (2 + streams) * streams, 3)
            specs[f"{prefix}.{part}_norm.weight"] = norm_spec(self.shared.hidden_size)
        return specs

    def router_bias_specs(self, prefix: str, experts: int) -> Manifest:
        return {f"{prefix}.ffn.gate.bias": TensorSpec("F32", (experts,), std=0.01)}

    def indexer_specs(self, prefix: str) -> Manifest:
        config = self.shared
        queries = self.quantized_linear_specs(
            f"{prefix}.wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank
        )
        return queries | linear_specs(f"{prefix}.weights_proj", config.index_n_heads, config.hidden_size)

    def dspark_specs(self, stages: int, markov_names: tuple[str, str]) -> Manifest:
        config, hidden, last = self.shared, self.shared.hidden_size, f"mtp.{stages - 1}"
        specs = self.quantized_linear_specs(
            "mtp.0.main_proj", hidden, max(len(config.dspark_target_layer_ids), 1) * hidden
        )
        specs |= dict.fromkeys(("mtp.0.main_norm.weight", f"{last}.norm.weight"), norm_spec(hidden))
        for name in markov_names:
            specs[f"{last}.markov_head.{name}.weight"] = TensorSpec(
                "BF16", (config.vocab_size, config.dspark_markov_rank)
            )
        return specs | linear_specs(f"{last}.confidence_head.proj", 1, hidden + config.dspark_markov_rank)

    def hyper_connection_specs(self, prefix: str, gates: int, kinds: int) -> Manifest:
        width = self.shared.hc_mult * self.shared.hidden_size
        return {
            f"{prefix}_fn": TensorSpec("F32", (gates, width), std=width**-0.5),
            f"{prefix}_base": TensorSpec("F32", (gates,), std=0.5),
            f"{prefix}_scale": TensorSpec("F32", (kinds,), mean=0.5, std=0.1),
        }

    def quantized_linear_specs(self, name: str, rows: int, columns: int, is_routed: bool = False) -> Manifest:
        """The -Base releases have FP8 experts, and copies differ in what they leave unquantised."""
        if not self.shared.is_quantized:
            return linear_specs(name, rows, columns)
        dtype, header = (
            FP4 if is_routed and self.shared.expert_dtype == "fp4" else FP8,
            self.headers.get(f"{name}.weight"),
        )
        if header and header.dtype in (*FLOAT_DTYPES, FP8, *[FP4] * is_routed):
            dtype = header.dtype
        return linear_specs(name, rows, columns, dtype, self.shared.fp8_block_size)

    def _attention_specs(self, prefix: str) -> Manifest:
        config = self.shared
        hidden, rank, width = config.hidden_size, config.q_lora_rank, config.head_dim
        heads, outputs = config.num_attention_heads, config.o_groups * config.o_lora_rank
        return {
            f"{prefix}.attn_sink": TensorSpec("F32", (heads,), std=1.0),
            f"{prefix}.q_norm.weight": norm_spec(rank),
            f"{prefix}.kv_norm.weight": norm_spec(width),
            **self.quantized_linear_specs(f"{prefix}.wq_a", rank, hidden),
            **self.quantized_linear_specs(f"{prefix}.wq_b", heads * width, rank),
            **self.quantized_linear_specs(f"{prefix}.wkv", width, hidden),
            **self.quantized_linear_specs(f"{prefix}.wo_a", outputs, heads * width // config.o_groups),
            **self.quantized_linear_specs(f"{prefix}.wo_b", hidden, outputs),
        }

    def _moe_specs(self, prefix: str, experts: int) -> Manifest:
        hidden, inner = self.shared.hidden_size, self.shared.moe_intermediate_size
        specs = linear_specs(f"{prefix}.gate", experts, hidden)
        for name, shape in ("w1", (inner, hidden)), ("w3", (inner, hidden)), ("w2", (hidden, inner)):
            specs |= self.quantized_linear_specs(f"{prefix}.shared_experts.{name}", *shape)
            for expert in range(experts):
                specs |= self.quantized_linear_specs(f"{prefix}.experts.{expert}.{name}", *shape, is_routed=True)
        return specs


def mark_not_loaded(specs: Manifest) -> Manifest:
    return {name: spec._replace(is_loaded=False) for name, spec in specs.items()}
