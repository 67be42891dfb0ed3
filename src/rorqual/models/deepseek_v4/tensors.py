"""Every tensor of a DeepSeek V4 checkpoint, by its released name."""

from collections.abc import Mapping

from rorqual.checkpoint.manifest import Header, Manifest, Spec, matrix_specs, norm_spec
from rorqual.models.deepseek.tensors import SharedTensors
from rorqual.models.deepseek_v4.config import INDEXED_RATIO, DeepseekV4Config


class Tensors(SharedTensors):
    def __init__(self, config: DeepseekV4Config, headers: Mapping[str, Header]) -> None:
        super().__init__(config, headers)
        self.config = config

    def trunk(self) -> Manifest:
        config, experts = self.config, self.config.n_routed_experts
        specs = self.ends() | self.mixer("hc_head", config.hc_mult, 1)
        for layer, ratio in enumerate(config.ratios):
            prefix = f"layers.{layer}"
            specs |= self.block(prefix, experts)
            if layer < config.num_hash_layers:
                shape = config.vocab_size, config.num_experts_per_tok
                specs[f"{prefix}.ffn.gate.tid2eid"] = Spec("I64", shape, bound=experts, nonzero=experts > 1)
            else:
                specs |= self.router_bias(prefix, experts)
            if ratio:
                specs |= self._compressor(f"{prefix}.attn.compressor", ratio, config.head_dim)
            if ratio == INDEXED_RATIO:
                specs |= self._compressor(f"{prefix}.attn.indexer.compressor", ratio, config.index_head_dim)
                specs |= self.indexer(f"{prefix}.attn.indexer")
        return specs

    def drafter(self) -> Manifest:
        config, hidden, blocks = self.config, self.config.hidden_size, self.config.draft_blocks
        specs: Manifest = {}
        for prefix in (f"mtp.{block}" for block in range(blocks)):
            specs |= self.block(prefix, config.n_routed_experts) | self.router_bias(prefix, config.n_routed_experts)
            if not config.dspark_block_size:
                specs |= self.mixer(f"{prefix}.hc_head", config.hc_mult, 1)
                specs |= {f"{prefix}.{name}.weight": norm_spec(hidden) for name in ("enorm", "hnorm", "norm")}
                specs |= self.linear(f"{prefix}.e_proj", hidden, hidden) | self.linear(
                    f"{prefix}.h_proj", hidden, hidden
                )
        if config.dspark_block_size and blocks:
            specs |= self.dspark_ends(blocks, ("markov_w1", "markov_w2"))
            specs |= self.mixer(f"mtp.{blocks - 1}.hc_head", config.hc_mult, 1)
        return specs

    def _compressor(self, prefix: str, ratio: int, width: int) -> Manifest:
        columns = 2 * width if ratio == INDEXED_RATIO else width
        return {
            f"{prefix}.ape": Spec("F32", (ratio, columns), spread=0.5),
            f"{prefix}.norm.weight": norm_spec(width),
            **matrix_specs(f"{prefix}.wkv", columns, self.config.hidden_size),
            **matrix_specs(f"{prefix}.wgate", columns, self.config.hidden_size),
        }
