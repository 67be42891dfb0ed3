"""The tensors that both generations have, by their released names."""

from collections.abc import Mapping

from rorqual.checkpoint.manifest import FLOATS, FP4, FP8, Header, Manifest, Spec, matrix_specs, norm_spec
from rorqual.models.deepseek.config import DeepseekConfig


class SharedTensors:
    def __init__(self, config: DeepseekConfig, headers: Mapping[str, Header]) -> None:
        self.shared = config
        self.headers = headers

    def ends(self) -> Manifest:
        shape = self.shared.vocab_size, self.shared.hidden_size
        return {
            "embed.weight": Spec("BF16", shape, spread=1.0, nonzero=True),
            "norm.weight": norm_spec(shape[1]),
            "head.weight": Spec("BF16", shape, spread=shape[1] ** -0.5, nonzero=True),
        }

    def block(self, prefix: str, experts: int) -> Manifest:
        """A layer that has only a window, and whose router lacks its bias."""
        streams = self.shared.hc_mult
        specs = self._attention(f"{prefix}.attn") | self._moe(f"{prefix}.ffn", experts)
        for part in "attn", "ffn":
            specs |= self.mixer(f"{prefix}.hc_{part}", (2 + streams) * streams, 3)
            specs[f"{prefix}.{part}_norm.weight"] = norm_spec(self.shared.hidden_size)
        return specs

    def router_bias(self, prefix: str, experts: int) -> Manifest:
        return {f"{prefix}.ffn.gate.bias": Spec("F32", (experts,), spread=0.01)}

    def indexer(self, prefix: str) -> Manifest:
        config = self.shared
        queries = self.linear(f"{prefix}.wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        return queries | matrix_specs(f"{prefix}.weights_proj", config.index_n_heads, config.hidden_size)

    def dspark_ends(self, stages: int, markov_names: tuple[str, str]) -> Manifest:
        config, hidden, last = self.shared, self.shared.hidden_size, f"mtp.{stages - 1}"
        specs = self.linear("mtp.0.main_proj", hidden, max(len(config.dspark_target_layer_ids), 1) * hidden)
        specs |= dict.fromkeys(("mtp.0.main_norm.weight", f"{last}.norm.weight"), norm_spec(hidden))
        for name in markov_names:
            specs[f"{last}.markov_head.{name}.weight"] = Spec("BF16", (config.vocab_size, config.dspark_markov_rank))
        return specs | matrix_specs(f"{last}.confidence_head.proj", 1, hidden + config.dspark_markov_rank)

    def mixer(self, prefix: str, gates: int, kinds: int) -> Manifest:
        width = self.shared.hc_mult * self.shared.hidden_size
        return {
            f"{prefix}_fn": Spec("F32", (gates, width), spread=width**-0.5),
            f"{prefix}_base": Spec("F32", (gates,), spread=0.5),
            f"{prefix}_scale": Spec("F32", (kinds,), mean=0.5, spread=0.1),
        }

    def linear(self, name: str, rows: int, columns: int, routed: bool = False) -> Manifest:
        """The -Base releases have FP8 experts, and copies differ in what they leave unquantised."""
        if not self.shared.quantized:
            return matrix_specs(name, rows, columns)
        dtype, header = FP4 if routed and self.shared.expert_dtype == "fp4" else FP8, self.headers.get(f"{name}.weight")
        if header and header.dtype in (*FLOATS, FP8, *[FP4] * routed):
            dtype = header.dtype
        return matrix_specs(name, rows, columns, dtype, self.shared.fp8_block)

    def _attention(self, prefix: str) -> Manifest:
        config = self.shared
        hidden, rank, width = config.hidden_size, config.q_lora_rank, config.head_dim
        heads, outputs = config.num_attention_heads, config.o_groups * config.o_lora_rank
        return {
            f"{prefix}.attn_sink": Spec("F32", (heads,), spread=1.0),
            f"{prefix}.q_norm.weight": norm_spec(rank),
            f"{prefix}.kv_norm.weight": norm_spec(width),
            **self.linear(f"{prefix}.wq_a", rank, hidden),
            **self.linear(f"{prefix}.wq_b", heads * width, rank),
            **self.linear(f"{prefix}.wkv", width, hidden),
            **self.linear(f"{prefix}.wo_a", outputs, heads * width // config.o_groups),
            **self.linear(f"{prefix}.wo_b", hidden, outputs),
        }

    def _moe(self, prefix: str, experts: int) -> Manifest:
        hidden, inner = self.shared.hidden_size, self.shared.moe_intermediate_size
        specs = matrix_specs(f"{prefix}.gate", experts, hidden)
        for name, shape in ("w1", (inner, hidden)), ("w3", (inner, hidden)), ("w2", (hidden, inner)):
            specs |= self.linear(f"{prefix}.shared_experts.{name}", *shape)
            for expert in range(experts):
                specs |= self.linear(f"{prefix}.experts.{expert}.{name}", *shape, routed=True)
        return specs


def left_on_disk(specs: Manifest) -> Manifest:
    return {name: spec._replace(loaded=False) for name, spec in specs.items()}
