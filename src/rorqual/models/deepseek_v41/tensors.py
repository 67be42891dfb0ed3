"""Every tensor of a DeepSeek V4.1 checkpoint, by its released name."""

from collections.abc import Mapping

from rorqual.checkpoint.manifest import (
    E8M0,
    FLOAT_DTYPES,
    FP8,
    RANDOM_FP8_STD,
    Manifest,
    TensorHeader,
    TensorSpec,
    linear_specs,
    norm_spec,
)
from rorqual.models.deepseek.tensors import ManifestBuilder
from rorqual.models.deepseek_v41.config import DeepseekV41Config

_VISION_PREFIXES = ("vision.", "aligner.", "image_start", "image_end", "image_newline")


class V41ManifestBuilder(ManifestBuilder):
    def __init__(self, config: DeepseekV41Config, headers: Mapping[str, TensorHeader]) -> None:
        super().__init__(config, headers)
        self.config = config

    def model_specs(self) -> Manifest:
        config, specs = self.config, self.embedding_and_head_specs()
        for layer, ratio in enumerate(config.layer_compress_ratios):
            prefix = f"layers.{layer}"
            specs |= self.layer_specs(prefix, config.n_routed_experts) | self.router_bias_specs(
                prefix, config.n_routed_experts
            )
            if layer in config.kv_source_layer_ids:
                specs |= self._kv_source_specs(f"{prefix}.attn", ratio)
            if layer in config.index_source_layer_ids:
                specs |= self.indexer_specs(f"{prefix}.attn.indexer")
            if layer in config.engram_layer_ids:
                specs |= self._engram_specs(
                    f"{prefix}.engram", config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
                )
        return specs

    def drafter_specs(self) -> Manifest:
        stages, experts = self.config.num_nextn_predict_layers, self.config.dspark_n_routed_experts
        specs = self.dspark_specs(stages, ("embed", "head")) if stages else {}
        for prefix in (f"mtp.{stage}" for stage in range(stages)):
            specs |= self.layer_specs(prefix, experts) | self.router_bias_specs(prefix, experts)
        return specs

    def vision_specs(self) -> Manifest:
        """Whatever the checkpoint has for images, which no text touches."""
        names = (name for name in self.headers if name.startswith(_VISION_PREFIXES) or name.endswith(".gate.bias_vl"))
        return {name: TensorSpec(*self.headers[name][:2]) for name in names}

    def _kv_source_specs(self, prefix: str, ratio: int) -> Manifest:
        width, keys, hidden = self.config.head_dim, self.config.index_head_dim, self.config.hidden_size
        specs = {
            f"{prefix}.compressor.norm.weight": norm_spec(width),
            f"{prefix}.indexer.k_norm.weight": norm_spec(keys),
        }
        specs |= linear_specs(f"{prefix}.compressor.wkv", width, hidden) | linear_specs(
            f"{prefix}.indexer.wk", keys, width
        )
        return specs | (linear_specs(f"{prefix}.compressor.wgate", width, hidden) if ratio > 1 else {})

    def _engram_specs(self, prefix: str, rows: int) -> Manifest:
        config, width, hidden = self.config, self.config.engram_head_dim, self.config.hidden_size
        specs = self.quantized_linear_specs(
            f"{prefix}.wkv", (config.hc_mult + 1) * hidden, config.engram_num_hashes * width
        )
        specs |= {f"{prefix}.{name}_weight": TensorSpec("BF16", (config.hc_mult, hidden), 1.0, 0.05) for name in "qk"}
        header = self.headers.get(f"{prefix}.embed.weight")
        if not config.is_quantized or (header and header.dtype in FLOAT_DTYPES):
            return specs | {f"{prefix}.embed.weight": TensorSpec("BF16", (rows, width), std=1.0, is_mapped=True)}
        specs[f"{prefix}.embed.weight"] = TensorSpec(FP8, (rows, width), is_mapped=True)
        return specs | {
            f"{prefix}.embed.scale": TensorSpec(E8M0, (rows, width // 32), 1 / RANDOM_FP8_STD, is_mapped=True)
        }
