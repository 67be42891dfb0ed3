"""The specs of every tensor in a DeepSeek V4 checkpoint, under their released names."""

from rorqual.checkpoint.manifest import Manifest, TensorSpec, linear_specs, norm_spec
from rorqual.models.deepseek.tensors import ManifestBuilder
from rorqual.models.deepseek_v4.config import CSA_RATIO, DeepseekV4Config


class V4ManifestBuilder(ManifestBuilder):
    """Lists the tensors of a V4 model and of its drafter."""

    config: DeepseekV4Config

    def model_specs(self) -> Manifest:
        config = self.config
        specs = self.embedding_and_head_specs()
        specs |= self.hc_head_specs("hc_head")
        for layer_idx, compress_ratio in enumerate(config.layer_compress_ratios):
            prefix = f"layers.{layer_idx}"
            specs |= self.layer_specs(prefix, config.n_routed_experts)
            if layer_idx < config.num_hash_layers:
                specs |= self._hash_table_specs(prefix)
            else:
                specs |= self.router_bias_specs(prefix, config.n_routed_experts)

            if compress_ratio:
                specs |= self._compressor_specs(f"{prefix}.attn.compressor", compress_ratio, config.head_dim)
            if compress_ratio == CSA_RATIO:
                indexer_prefix = f"{prefix}.attn.indexer"
                specs |= self._compressor_specs(f"{indexer_prefix}.compressor", compress_ratio, config.index_head_dim)
                specs |= self.indexer_specs(indexer_prefix)
        return specs

    def drafter_specs(self) -> Manifest:
        """Returns the tensors under `mtp.`, which belong to DSpark or to MTP, depending on the release."""
        config = self.config
        is_dspark = config.dspark_block_size > 0
        specs: Manifest = {}
        for draft_layer_idx in range(config.num_draft_layers):
            prefix = f"mtp.{draft_layer_idx}"
            specs |= self.layer_specs(prefix, config.n_routed_experts)
            specs |= self.router_bias_specs(prefix, config.n_routed_experts)
            if not is_dspark:
                specs |= self._mtp_specs(prefix)

        if is_dspark and config.num_draft_layers:
            specs |= self.dspark_specs()
            specs |= self.hc_head_specs(f"mtp.{config.num_draft_layers - 1}.hc_head")
        return specs

    def _hash_table_specs(self, prefix: str) -> Manifest:
        """Returns the table that maps a token id to its experts in a hash-routed layer."""
        num_experts = self.config.n_routed_experts
        shape = (self.config.vocab_size, self.config.num_experts_per_tok)
        spec = TensorSpec("I64", shape, index_bound=num_experts, must_be_nonzero=num_experts > 1)
        return {f"{prefix}.ffn.gate.tid2eid": spec}

    def _compressor_specs(self, prefix: str, compress_ratio: int, head_dim: int) -> Manifest:
        # In a CSA layer each token is pooled into two entries, with separate channels for each.
        num_channels = 2 * head_dim if compress_ratio == CSA_RATIO else head_dim
        return {
            f"{prefix}.ape": TensorSpec("F32", (compress_ratio, num_channels), std=0.5),  # The gates' position bias.
            f"{prefix}.norm.weight": norm_spec(head_dim),
            **linear_specs(f"{prefix}.wkv", num_channels, self.config.hidden_size),
            **linear_specs(f"{prefix}.wgate", num_channels, self.config.hidden_size),
        }

    def _mtp_specs(self, prefix: str) -> Manifest:
        """Returns what MTP has in addition to an ordinary layer."""
        hidden_size = self.config.hidden_size
        return {
            **self.hc_head_specs(f"{prefix}.hc_head"),
            f"{prefix}.enorm.weight": norm_spec(hidden_size),
            f"{prefix}.hnorm.weight": norm_spec(hidden_size),
            f"{prefix}.norm.weight": norm_spec(hidden_size),
            **self.quantized_linear_specs(f"{prefix}.e_proj", hidden_size, hidden_size),
            **self.quantized_linear_specs(f"{prefix}.h_proj", hidden_size, hidden_size),
        }
