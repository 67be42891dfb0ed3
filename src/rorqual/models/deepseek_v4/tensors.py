"""Every tensor of a DeepSeek V4 checkpoint, by its released name."""

from collections.abc import Mapping
from itertools import takewhile

from rorqual.checkpoint.manifest import FLOATS, FP4, FP8, Header, Manifest, Spec, matrix_specs, norm_spec
from rorqual.models.deepseek_v4.config import INDEXED_RATIO, DeepseekV4Config


class Tensors:
    def __init__(self, config: DeepseekV4Config, headers: Mapping[str, Header]) -> None:
        self.config = config
        self.headers = headers
        self.dense = FP8 if config.quantized else "BF16"

    def trunk(self) -> Manifest:
        config = self.config
        specs = {"embed.weight": Spec("BF16", (config.vocab_size, config.hidden_size), spread=1.0)}
        specs |= matrix_specs("head", config.vocab_size, config.hidden_size) | self._fold("")
        for layer, ratio in enumerate(config.ratios):
            specs |= self._block(f"layers.{layer}", ratio, hashed=layer < config.num_hash_layers)
        return specs

    def drafter(self) -> Manifest:
        config, hidden = self.config, self.config.hidden_size
        specs: Manifest = {}
        if not config.dspark_block_size:
            for prefix in (f"mtp.{stage}" for stage in range(config.num_nextn_predict_layers)):
                specs |= self._block(prefix, 0, hashed=False) | self._fold(f"{prefix}.")
                for source in "eh":
                    specs |= self._linear(f"{prefix}.{source}_proj", hidden, hidden)
                    specs[f"{prefix}.{source}norm.weight"] = norm_spec(hidden)
            return specs
        # Counted from the end, because an override may have dropped layers of the trunk.
        beyond = config.compress_ratios[config.num_hidden_layers :]
        stages = len(list(takewhile(lambda ratio: not ratio, reversed(beyond))))
        for stage in range(stages):
            specs |= self._block(f"mtp.{stage}", 0, hashed=False)
        last, rank = f"mtp.{stages - 1}", config.dspark_markov_rank
        specs |= self._linear("mtp.0.main_proj", hidden, max(len(config.dspark_target_layer_ids), 1) * hidden)
        specs |= {"mtp.0.main_norm.weight": norm_spec(hidden)} | self._fold(f"{last}.")
        specs |= {f"{last}.markov_head.markov_w{i}.weight": Spec("BF16", (config.vocab_size, rank)) for i in (1, 2)}
        return specs | matrix_specs(f"{last}.confidence_head.proj", 1, hidden + rank)

    def _block(self, prefix: str, ratio: int, hashed: bool) -> Manifest:
        streams = self.config.hc_mult
        specs = self._attention(f"{prefix}.attn", ratio) | self._moe(f"{prefix}.ffn", hashed)
        for part in "attn", "ffn":
            specs |= self._mixer(f"{prefix}.hc_{part}", (2 + streams) * streams, 3)
            specs[f"{prefix}.{part}_norm.weight"] = norm_spec(self.config.hidden_size)
        return specs

    def _fold(self, prefix: str) -> Manifest:
        norm = {f"{prefix}norm.weight": norm_spec(self.config.hidden_size)}
        return norm | self._mixer(f"{prefix}hc_head", self.config.hc_mult, 1)

    def _mixer(self, prefix: str, gates: int, kinds: int) -> Manifest:
        width = self.config.hc_mult * self.config.hidden_size
        return {
            f"{prefix}_fn": Spec("F32", (gates, width), spread=width**-0.5),
            f"{prefix}_base": Spec("F32", (gates,), spread=0.5),
            f"{prefix}_scale": Spec("F32", (kinds,), mean=0.5, spread=0.1),
        }

    def _attention(self, prefix: str, ratio: int) -> Manifest:
        config = self.config
        hidden, rank, width = config.hidden_size, config.q_lora_rank, config.head_dim
        heads, outputs = config.num_attention_heads, config.o_groups * config.o_lora_rank
        specs = {
            f"{prefix}.attn_sink": Spec("F32", (heads,), spread=1.0),
            f"{prefix}.q_norm.weight": norm_spec(rank),
            f"{prefix}.kv_norm.weight": norm_spec(width),
            **self._linear(f"{prefix}.wq_a", rank, hidden),
            **self._linear(f"{prefix}.wq_b", heads * width, rank),
            **self._linear(f"{prefix}.wkv", width, hidden),
            **self._linear(f"{prefix}.wo_a", outputs, heads * width // config.o_groups),
            **self._linear(f"{prefix}.wo_b", hidden, outputs),
        }
        if ratio:
            specs |= self._compressor(f"{prefix}.compressor", ratio, width)
        if ratio == INDEXED_RATIO:
            specs |= self._compressor(f"{prefix}.indexer.compressor", ratio, config.index_head_dim)
            specs |= self._linear(f"{prefix}.indexer.wq_b", config.index_n_heads * config.index_head_dim, rank)
            specs |= matrix_specs(f"{prefix}.indexer.weights_proj", config.index_n_heads, hidden)
        return specs

    def _compressor(self, prefix: str, ratio: int, width: int) -> Manifest:
        columns = 2 * width if ratio == INDEXED_RATIO else width
        return {
            f"{prefix}.ape": Spec("F32", (ratio, columns), spread=0.5),
            f"{prefix}.norm.weight": norm_spec(width),
            **matrix_specs(f"{prefix}.wkv", columns, self.config.hidden_size),
            **matrix_specs(f"{prefix}.wgate", columns, self.config.hidden_size),
        }

    def _moe(self, prefix: str, hashed: bool) -> Manifest:
        config = self.config
        hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
        specs = matrix_specs(f"{prefix}.gate", count, hidden)
        if hashed:
            specs[f"{prefix}.gate.tid2eid"] = Spec("I64", (config.vocab_size, config.num_experts_per_tok), bound=count)
        else:
            specs[f"{prefix}.gate.bias"] = Spec("F32", (count,), spread=0.01)
        for name, shape in ("w1", (inner, hidden)), ("w3", (inner, hidden)), ("w2", (hidden, inner)):
            specs |= self._linear(f"{prefix}.shared_experts.{name}", *shape)
            for expert in range(count):
                specs |= self._linear(f"{prefix}.experts.{expert}.{name}", *shape, routed=True)
        return specs

    def _linear(self, name: str, rows: int, columns: int, routed: bool = False) -> Manifest:
        """The -Base releases have FP8 experts, and copies differ in what they leave unquantised."""
        dtype = FP4 if routed and self.config.quantized and self.config.expert_dtype == "fp4" else self.dense
        header = self.headers.get(f"{name}.weight")
        if header and self.config.quantized and header.dtype in (*FLOATS, FP8, *[FP4] * routed):
            dtype = header.dtype
        return matrix_specs(name, rows, columns, dtype)
