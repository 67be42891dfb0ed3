"""Every tensor of a DeepSeek V4.1 checkpoint, by its released name."""

from collections.abc import Mapping

from rorqual.checkpoint.manifest import (
    FLOATS,
    FP8,
    RANDOM_FP8_SPREAD,
    SCALE,
    Header,
    Manifest,
    Spec,
    matrix_specs,
    norm_spec,
)
from rorqual.models.deepseek.tensors import SharedTensors
from rorqual.models.deepseek_v41.config import DeepseekV41Config

_VISION_PREFIXES = ("vision.", "aligner.", "image_start", "image_end", "image_newline")


class Tensors(SharedTensors):
    def __init__(self, config: DeepseekV41Config, headers: Mapping[str, Header]) -> None:
        super().__init__(config, headers)
        self.config = config

    def trunk(self) -> Manifest:
        config, specs = self.config, self.ends()
        for layer, ratio in enumerate(config.ratios):
            prefix = f"layers.{layer}"
            specs |= self.block(prefix, config.n_routed_experts) | self.router_bias(prefix, config.n_routed_experts)
            if layer in config.kv_source_layer_ids:
                specs |= self._source(f"{prefix}.attn", ratio)
            if layer in config.index_source_layer_ids:
                specs |= self.indexer(f"{prefix}.attn.indexer")
            if layer in config.engram_layer_ids:
                specs |= self._engram(
                    f"{prefix}.engram", config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
                )
        return specs

    def drafter(self) -> Manifest:
        stages, experts = self.config.num_nextn_predict_layers, self.config.dspark_n_routed_experts
        specs = self.dspark_ends(stages, ("embed", "head")) if stages else {}
        for prefix in (f"mtp.{stage}" for stage in range(stages)):
            specs |= self.block(prefix, experts) | self.router_bias(prefix, experts)
        return specs

    def vision(self) -> Manifest:
        """Whatever the checkpoint has for images, which no text touches."""
        names = (name for name in self.headers if name.startswith(_VISION_PREFIXES) or name.endswith(".gate.bias_vl"))
        return {name: Spec(*self.headers[name][:2]) for name in names}

    def _source(self, prefix: str, ratio: int) -> Manifest:
        width, keys, hidden = self.config.head_dim, self.config.index_head_dim, self.config.hidden_size
        specs = {
            f"{prefix}.compressor.norm.weight": norm_spec(width),
            f"{prefix}.indexer.k_norm.weight": norm_spec(keys),
        }
        specs |= matrix_specs(f"{prefix}.compressor.wkv", width, hidden) | matrix_specs(
            f"{prefix}.indexer.wk", keys, width
        )
        return specs | (matrix_specs(f"{prefix}.compressor.wgate", width, hidden) if ratio > 1 else {})

    def _engram(self, prefix: str, rows: int) -> Manifest:
        config, width, hidden = self.config, self.config.engram_head_dim, self.config.hidden_size
        specs = self.linear(f"{prefix}.wkv", (config.hc_mult + 1) * hidden, config.engram_columns * width)
        specs |= {f"{prefix}.{name}_weight": Spec("BF16", (config.hc_mult, hidden), 1.0, 0.05) for name in "qk"}
        header = self.headers.get(f"{prefix}.embed.weight")
        if not config.quantized or (header and header.dtype in FLOATS):
            return specs | {f"{prefix}.embed.weight": Spec("BF16", (rows, width), spread=1.0, mapped=True)}
        specs[f"{prefix}.embed.weight"] = Spec(FP8, (rows, width), mapped=True)
        return specs | {f"{prefix}.embed.scale": Spec(SCALE, (rows, width // 32), 1 / RANDOM_FP8_SPREAD, mapped=True)}
