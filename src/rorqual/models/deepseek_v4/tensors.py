"""Every tensor of a DeepSeek V4 checkpoint, by its released name."""

from collections.abc import Mapping

from rorqual.checkpoint.manifest import Manifest, TensorHeader, TensorSpec, linear_specs, norm_spec
from rorqual.models.deepseek.tensors import ManifestBuilder
from rorqual.models.deepseek_v4.config import CSA_RATIO, DeepseekV4Config


class V4ManifestBuilder(ManifestBuilder):
    def __init__(self, config: DeepseekV4Config, headers: Mapping[str, TensorHeader]) -> None:
        super().__init__(config, headers)
        self.config = config

    def model_specs(self) -> Manifest:
        config, experts = self.config, self.config.n_routed_experts
        specs = self.embedding_and_head_specs() | self.hyper_connection_specs("hc_head", config.hc_mult, 1)
        for layer, ratio in enumerate(config.layer_compress_ratios):
            prefix = f"layers.{layer}"
            specs |= self.layer_specs(prefix, experts)
            if layer < config.num_hash_layers:
                shape = config.vocab_size, config.num_experts_per_tok
                specs[f"{prefix}.ffn.gate.tid2eid"] = TensorSpec(
                    "I64", shape, index_bound=experts, must_be_nonzero=experts > 1
                )
            else:
                specs |= self.router_bias_specs(prefix, experts)
            if ratio:
                specs |= self._compressor_specs(f"{prefix}.attn.compressor", ratio, config.head_dim)
            if ratio == CSA_RATIO:
                specs |= self._compressor_specs(f"{prefix}.attn.indexer.compressor", ratio, config.index_head_dim)
                specs |= self.indexer_specs(f"{prefix}.attn.indexer")
        return specs

    def drafter_specs(self) -> Manifest:
        config, hidden, blocks = self.config, self.config.hidden_size, self.config.num_draft_layers
        specs: Manifest = {}
        for prefix in (f"mtp.{block}" for block in range(blocks)):
            specs |= self.layer_specs(prefix, config.n_routed_experts) | self.router_bias_specs(
                prefix, config.n_routed_experts
            )
            if not config.dspark_block_size:
                specs |= self.hyper_connection_specs(f"{prefix}.hc_head", config.hc_mult, 1)
                specs |= {f"{prefix}.{name}.weight": norm_spec(hidden) for name in ("enorm", "hnorm", "norm")}
                specs |= self.quantized_linear_specs(f"{prefix}.e_proj", hidden, hidden) | self.quantized_linear_specs(
                    f"{prefix}.h_proj", hidden, hidden
                )
        if config.dspark_block_size and blocks:
            specs |= self.dspark_specs(blocks, ("markov_w1", "markov_w2"))
            specs |= self.hyper_connection_specs(f"mtp.{blocks - 1}.hc_head", config.hc_mult, 1)
        return specs

    def _compressor_specs(self, prefix: str, ratio: int, width: int) -> Manifest:
        columns = 2 * width if ratio == CSA_RATIO else width
        return {
            f"{prefix}.ape": TensorSpec("F32", (ratio, columns), std=0.5),
            f"{prefix}.norm.weight": norm_spec(width),
            **linear_specs(f"{prefix}.wkv", columns, self.config.hidden_size),
            **linear_specs(f"{prefix}.wgate", columns, self.config.hidden_size),
        }
