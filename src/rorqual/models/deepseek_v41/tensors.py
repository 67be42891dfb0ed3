"""The specs of every tensor in a DeepSeek V4.1 checkpoint, under their released names."""

from rorqual.checkpoint.manifest import (
    E8M0,
    FLOAT_DTYPES,
    FP8,
    RANDOM_FP8_STD,
    Manifest,
    TensorSpec,
    linear_specs,
    norm_spec,
)
from rorqual.models.deepseek.tensors import ManifestBuilder
from rorqual.models.deepseek_v41.config import DeepseekV41Config

_VISION_PREFIXES = ("vision.", "aligner.", "image_start", "image_end", "image_newline")
_VISION_ROUTER_BIAS_SUFFIX = ".gate.bias_vl"


class V41ManifestBuilder(ManifestBuilder):
    """Lists the tensors of a V4.1 text model, of its drafter and of its vision encoder."""

    config: DeepseekV41Config

    def model_specs(self) -> Manifest:
        config = self.config
        specs = self.embedding_and_head_specs()
        for layer_idx, compress_ratio in enumerate(config.layer_compress_ratios):
            prefix = f"layers.{layer_idx}"
            specs |= self.layer_specs(prefix, config.n_routed_experts)
            specs |= self.router_bias_specs(prefix, config.n_routed_experts)
            if layer_idx in config.kv_source_layer_ids:
                specs |= self._kv_source_specs(f"{prefix}.attn", compress_ratio)
            if layer_idx in config.index_source_layer_ids:
                specs |= self.indexer_specs(f"{prefix}.attn.indexer")
            if layer_idx in config.engram_layer_ids:
                specs |= self._engram_specs(f"{prefix}.engram", config.get_engram_num_rows(layer_idx))
        return specs

    def drafter_specs(self) -> Manifest:
        """Returns DSpark's tensors, which are under `mtp.`."""
        config = self.config
        if not config.num_draft_layers:
            return {}

        specs = self.dspark_specs()
        for draft_layer_idx in range(config.num_draft_layers):
            prefix = f"mtp.{draft_layer_idx}"
            specs |= self.layer_specs(prefix, config.dspark_n_routed_experts)
            specs |= self.router_bias_specs(prefix, config.dspark_n_routed_experts)
        return specs

    def vision_specs(self) -> Manifest:
        """Returns whichever tensors for images the checkpoint has, as they are stored. Text never uses them."""
        return {
            name: TensorSpec(header.dtype, header.shape)
            for name, header in self.headers.items()
            if name.startswith(_VISION_PREFIXES) or name.endswith(_VISION_ROUTER_BIAS_SUFFIX)
        }

    def _kv_source_specs(self, prefix: str, compress_ratio: int) -> Manifest:
        config = self.config
        specs = {
            f"{prefix}.compressor.norm.weight": norm_spec(config.head_dim),
            f"{prefix}.indexer.k_norm.weight": norm_spec(config.index_head_dim),
            **linear_specs(f"{prefix}.compressor.wkv", config.head_dim, config.hidden_size),
            **linear_specs(f"{prefix}.indexer.wk", config.index_head_dim, config.head_dim),
        }
        if compress_ratio > 1:
            specs |= linear_specs(f"{prefix}.compressor.wgate", config.head_dim, config.hidden_size)
        return specs

    def _engram_specs(self, prefix: str, num_rows: int) -> Manifest:
        config = self.config
        specs = self.quantized_linear_specs(
            f"{prefix}.wkv",
            out_features=(config.hc_mult + 1) * config.hidden_size,
            in_features=config.engram_num_hashes * config.engram_head_dim,
        )
        for name in ("q_weight", "k_weight"):
            specs[f"{prefix}.{name}"] = TensorSpec("BF16", (config.hc_mult, config.hidden_size), mean=1.0, std=0.05)

        table_name = f"{prefix}.embed.weight"
        table_shape = (num_rows, config.engram_head_dim)
        header = self.headers.get(table_name)
        is_stored_unquantized = header is not None and header.dtype in FLOAT_DTYPES
        if not config.is_quantized or is_stored_unquantized:
            specs[table_name] = TensorSpec("BF16", table_shape, std=1.0, is_mapped=True)
            return specs

        # Each row of the table has its own scales, whereas the rows of a linear layer share theirs in blocks.
        scale_shape = (num_rows, config.engram_head_dim // config.fp8_block_size)
        specs[table_name] = TensorSpec(FP8, table_shape, is_mapped=True)
        specs[f"{prefix}.embed.scale"] = TensorSpec(E8M0, scale_shape, mean=1 / RANDOM_FP8_STD, is_mapped=True)
        return specs
