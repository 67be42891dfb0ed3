"""DeepSeek V4.1's implementation of `Architecture`: its manifest, its cache, and the classes that run it."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rorqual.checkpoint.manifest import Manifest, TensorHeader
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import SpeculativeConfig
from rorqual.errors import ConfigError
from rorqual.kv_cache.layout import CacheSpecs, FullCacheSpec, KVCacheLayout, RecordSpec, RingCacheSpec
from rorqual.kv_cache.region import RecordFormat
from rorqual.models.config_keys import KeyRules
from rorqual.models.deepseek.keys import build_key_rules, check_synonyms, standardize
from rorqual.models.deepseek.tensors import mark_not_loaded
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.hashing import NgramHasher, read_token_map
from rorqual.models.deepseek_v41.model import DeepseekV41Model
from rorqual.models.deepseek_v41.tensors import V41ManifestBuilder
from rorqual.models.drafters.dspark import DSparkDrafter
from rorqual.models.interface import Drafter, DrafterShape, Model
from rorqual.models.validation import parse_config

_STATE_BYTES_PER_CHANNEL = 8  # A compressor keeps a float32 value and a float32 gate for each channel of a token.
_MAX_KERNEL_CANDIDATE_BLOCKS = 4096


class DeepseekV41(DeepseekV41Config):
    """The architecture of `DeepseekV41ForCausalLM`."""

    default_block_size: ClassVar[int] = 256
    key_rules: ClassVar[KeyRules] = build_key_rules(
        read=DeepseekV41Config.__struct_fields__,
        # transformers writes these keys for V4, and they have no meaning for V4.1.
        restricted={"layer_types": (), "mlp_layer_types": (), "compress_rates": ()},
    )
    standardize = staticmethod(standardize)

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "DeepseekV41":
        """Parses and validates the settings that `standardize` returned."""
        architecture = parse_config(settings, cls)
        check_synonyms(settings, architecture)
        return architecture

    @property
    def decoder_reach(self) -> int:
        return self.compute_lookback(self.first_decoder_layer, bounded_replay=False)

    @property
    def bounded_replay_len(self) -> int:
        return self.sliding_window

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        compress_ratios = [ratio for ratio in self.layer_compress_ratios if ratio]
        if not compress_ratios:
            return None
        return min(compress_ratios), self.index_head_dim

    @property
    def drafter_shape(self) -> DrafterShape | None:
        return self.build_dspark_shape()

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        if with_drafter:
            self.check_drafter()
        builder = V41ManifestBuilder(self, headers)
        drafter_specs = builder.drafter_specs()
        if not with_drafter:
            drafter_specs = mark_not_loaded(drafter_specs)
        return builder.model_specs() | drafter_specs | mark_not_loaded(builder.vision_specs())

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        """Fingerprints the tokenizer, since Engram hashes each token's text, and checks the hash against the tables."""
        if not self.engram_layers:
            return {}

        token_map = read_token_map(folder / "tokenizer.json", self)
        hasher = NgramHasher(self, token_map)
        for engram_idx, layer_idx in enumerate(self.engram_layers):
            num_rows = self.get_engram_num_rows(layer_idx)
            hasher.check_table(engram_idx, f"layers.{layer_idx}.engram.embed.weight", num_rows)
        return {"tokenizer.json": f"a vocabulary with checksum {zlib.crc32(token_map.tobytes()):08x}"}

    def cache_specs(self, float_bytes: int, window_multiple: int, num_draft_layers: int = 0) -> CacheSpecs:
        window_record = self.build_record(RecordFormat.FP8, self.head_dim, float_bytes)
        entry_record = self.build_record(RecordFormat.NVFP4, self.head_dim, float_bytes)
        key_record = self.build_record(RecordFormat.MXFP4, self.index_head_dim, float_bytes)
        # A compressor's state holds the projections of the tokens that its next entry will pool.
        state_record = RecordSpec(_STATE_BYTES_PER_CHANNEL * self.head_dim)

        specs: dict[str, FullCacheSpec | RingCacheSpec] = {}
        for layer_idx in range(self.num_hidden_layers + num_draft_layers):
            compress_ratio = self.get_compress_ratio(layer_idx)
            specs[f"{layer_idx}.window"] = RingCacheSpec(window_record, self.sliding_window, window_multiple)
            if compress_ratio and layer_idx in self.kv_source_layer_ids:
                specs[f"{layer_idx}.entries"] = FullCacheSpec(entry_record, compress_ratio)
                specs[f"{layer_idx}.keys"] = FullCacheSpec(key_record, compress_ratio)
                if compress_ratio > 1:
                    specs[f"{layer_idx}.compressor_state"] = RingCacheSpec(state_record, window_len=compress_ratio)
        return specs

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        # The stored rows of every Engram layer are held for the whole step, and one layer at a time dequantizes them
        # through float32. As in the base class, the constant factors are allowances and not exact counts.
        engram_values = self.engram_num_hashes * self.engram_head_dim
        stored_bytes_per_value = 2 * len(self.engram_layers) * float_bytes
        temporary_bytes_per_value = 10
        engram_bytes = engram_values * (stored_bytes_per_value + temporary_bytes_per_value)

        # Ranking the candidate blocks, and mapping the selected candidates back to entries, need 4-byte temporaries.
        candidate_bytes = 0
        if self.has_candidate_source:
            candidate_bytes = 4 * (10 * self.candidate_topk_blocks + 8 * self.index_topk)
        return super().scratch_bytes_per_token(float_bytes) + engram_bytes + candidate_bytes

    def check_kernel_support(self) -> None:
        super().check_kernel_support()
        if self.candidate_block_size.bit_count() != 1 or self.candidate_topk_blocks > _MAX_KERNEL_CANDIDATE_BLOCKS:
            raise ConfigError(
                "the GPU kernels need a power of two for candidate_block_size, "
                f"and at most {_MAX_KERNEL_CANDIDATE_BLOCKS} candidate_topk_blocks; use the CPU"
            )

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        return DeepseekV41Model(self, weights, layout, bounded_replay)

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        return DSparkDrafter(model, weights, layout, speculation, model.initial_gates)
