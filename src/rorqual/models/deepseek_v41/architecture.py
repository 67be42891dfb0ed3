"""What DeepSeek V4.1 stores: its tensors, its cache and its scratch."""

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
from rorqual.models.interface import Drafter, DrafterShape, Model, parse_config


class DeepseekV41(DeepseekV41Config):
    default_block_size: ClassVar[int] = 256
    key_rules: ClassVar[KeyRules] = build_key_rules(
        read=DeepseekV41Config.__struct_fields__,
        restricted={"layer_types": (), "mlp_layer_types": (), "compress_rates": ()},  # transformers' keys for V4
    )
    standardize = staticmethod(standardize)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> "DeepseekV41":
        architecture = parse_config(raw, cls)
        check_synonyms(raw, architecture)
        return architecture

    @property
    def decoder_reach(self) -> int:
        return self.compute_lookback(self.first_decoder_layer, bounded_replay=False)

    @property
    def bounded_replay_len(self) -> int:
        return self.sliding_window

    @property
    def drafter_shape(self) -> DrafterShape | None:
        return self.build_dspark_shape(self.num_nextn_predict_layers)

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        if with_drafter:
            self.check_drafter()
        tensors = V41ManifestBuilder(self, headers)
        stages = tensors.drafter_specs() if with_drafter else mark_not_loaded(tensors.drafter_specs())
        return tensors.model_specs() | stages | mark_not_loaded(tensors.vision_specs())

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        """Engram's hash depends on the text of each token, and must fit the tables' sizes."""
        if not self.engram_layers:
            return {}
        token_map = read_token_map(folder / "tokenizer.json", self)
        hashing = NgramHasher(self, token_map)
        for index, layer in enumerate(self.engram_layers):
            rows = self.engram_num_embeddings[self.engram_layer_ids.index(layer)]
            hashing.check_table(index, f"layers.{layer}.engram.embed.weight", rows)
        return {"tokenizer.json": f"a vocabulary with checksum {zlib.crc32(token_map.tobytes()):08x}"}

    def cache_specs(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> CacheSpecs:
        window = RingCacheSpec(
            self.build_record(RecordFormat.FP8, self.head_dim, float_bytes), self.sliding_window, window_multiple
        )
        state: dict[str, FullCacheSpec | RingCacheSpec] = {}
        for layer, ratio in enumerate(self.layer_compress_ratios + [0] * draft_windows):
            state[f"{layer}.window"] = window
            if ratio and layer in self.kv_source_layer_ids:
                state[f"{layer}.entries"] = FullCacheSpec(
                    self.build_record(RecordFormat.NVFP4, self.head_dim, float_bytes), ratio
                )
                state[f"{layer}.keys"] = FullCacheSpec(
                    self.build_record(RecordFormat.MXFP4, self.index_head_dim, float_bytes), ratio
                )
                if ratio > 1:
                    state[f"{layer}.carry"] = RingCacheSpec(
                        RecordSpec(8 * self.head_dim), ratio
                    )  # float32 values and gates
        return state

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        """Engram's rows are held as bytes, then decoded. A pool is ranked in four times its size."""
        engram = self.engram_num_hashes * self.engram_head_dim * (10 + 2 * len(self.engram_layers) * float_bytes)
        pool = 4 * (10 * self.candidate_topk_blocks + 8 * self.index_topk) if self.candidate_source_layer_id >= 0 else 0
        return super().scratch_bytes_per_token(float_bytes) + engram + pool

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        ratios = {*self.layer_compress_ratios} - {0}
        return (min(ratios), self.index_head_dim) if ratios else None

    def check_kernel_support(self) -> None:
        super().check_kernel_support()
        if self.candidate_block_size.bit_count() != 1 or self.candidate_topk_blocks > 4096:
            needs = "a power of two for candidate_block_size, and at most 4096 candidate_topk_blocks"
            raise ConfigError(f"the GPU kernels need {needs}; use the CPU")

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        return DeepseekV41Model(self, weights, layout, bounded_replay)

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        return DSparkDrafter(model, weights, layout, speculation, model.initial_gates)
