"""What DeepSeek V4 stores: its tensors, its cache and its scratch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rorqual.checkpoint.manifest import Manifest, TensorHeader
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import SpeculativeConfig
from rorqual.kv_cache.layout import CacheSpecs, FullCacheSpec, KVCacheLayout, RecordSpec, RingCacheSpec
from rorqual.kv_cache.region import RecordFormat
from rorqual.models.config_keys import KeyRules
from rorqual.models.deepseek.keys import check_synonyms
from rorqual.models.deepseek.tensors import mark_not_loaded
from rorqual.models.deepseek_v4.config import CSA_RATIO, DeepseekV4Config
from rorqual.models.deepseek_v4.keys import KEY_RULES, standardize
from rorqual.models.deepseek_v4.model import DeepseekV4Model
from rorqual.models.deepseek_v4.tensors import V4ManifestBuilder
from rorqual.models.drafters.dspark import DSparkDrafter
from rorqual.models.drafters.mtp import MTPDrafter
from rorqual.models.interface import Drafter, DrafterShape, Model, parse_config, require

_MAX_MTP_DRAFTS = 16  # each takes a pass of its own


class DeepseekV4(DeepseekV4Config):
    default_block_size: ClassVar[int] = 256
    decoder_reach: ClassVar[int] = 0  # every layer makes entries of its own
    bounded_replay_len: ClassVar[int] = 0
    key_rules: ClassVar[KeyRules] = KEY_RULES
    standardize = staticmethod(standardize)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> "DeepseekV4":
        lack = "it has neither compress_ratios, as in DeepSeek's released layout, nor transformers' layer_types"
        require(raw.get("compress_ratios") is not None, lack)
        architecture = parse_config(raw, cls)
        check_synonyms(raw, architecture)
        return architecture

    @property
    def drafter_shape(self) -> DrafterShape | None:
        if self.dspark_block_size:
            return self.build_dspark_shape(self.num_draft_layers)
        return DrafterShape("mtp", 1, _MAX_MTP_DRAFTS, 1, 0) if self.num_draft_layers == 1 else None

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        if with_drafter:
            self.check_drafter()
        tensors = V4ManifestBuilder(self, headers)
        return tensors.model_specs() | (
            tensors.drafter_specs() if with_drafter else mark_not_loaded(tensors.drafter_specs())
        )

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        return {}

    def cache_specs(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> CacheSpecs:
        latent = self.build_record(RecordFormat.FP8_BF16_ROPE, self.head_dim, float_bytes)
        state: dict[str, FullCacheSpec | RingCacheSpec] = {}
        for layer, ratio in enumerate(self.layer_compress_ratios + [0] * draft_windows):
            state[f"{layer}.window"] = RingCacheSpec(latent, self.sliding_window, window_multiple)
            if ratio:
                # A carry row is float32 values and gates: where runs overlap, two halves, and the indexer's too.
                state[f"{layer}.carry"] = RingCacheSpec(RecordSpec(8 * self.head_dim), ratio)
                state[f"{layer}.entries"] = FullCacheSpec(latent, ratio)
            if ratio == CSA_RATIO:
                state[f"{layer}.carry"] = RingCacheSpec(
                    RecordSpec(16 * (self.head_dim + self.index_head_dim)), 2 * ratio
                )
                state[f"{layer}.keys"] = FullCacheSpec(
                    self.build_record(RecordFormat.MXFP4, self.index_head_dim, float_bytes), ratio
                )
        return state

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        return (CSA_RATIO, self.index_head_dim) if CSA_RATIO in self.layer_compress_ratios else None

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        return DeepseekV4Model(self, weights, layout)

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        if speculation.method == "mtp":
            return MTPDrafter(model, weights, layout, speculation.num_speculative_tokens)
        return DSparkDrafter(model, weights, layout, speculation)
