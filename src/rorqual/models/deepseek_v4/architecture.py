"""DeepSeek V4's implementation of `Architecture`: its manifest, its cache, and the classes that run it."""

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
from rorqual.models.deepseek_v4.config import CSA_RATIO, HCA_RATIO, DeepseekV4Config
from rorqual.models.deepseek_v4.keys import KEY_RULES, standardize
from rorqual.models.deepseek_v4.model import DeepseekV4Model
from rorqual.models.deepseek_v4.tensors import V4ManifestBuilder
from rorqual.models.drafters.dspark import DSparkDrafter
from rorqual.models.drafters.mtp import MTPDrafter
from rorqual.models.interface import Drafter, DrafterShape, Model
from rorqual.models.validation import parse_config, require

_MAX_MTP_DRAFTS = 16  # Each draft takes its own pass through the MTP layer.
_STATE_BYTES_PER_CHANNEL = 8  # A compressor keeps a float32 value and a float32 gate for each channel of a token.


class DeepseekV4(DeepseekV4Config):
    """The architecture of `DeepseekV4ForCausalLM`."""

    default_block_size: ClassVar[int] = 256
    decoder_reach: ClassVar[int] = 0  # Layers do not share compressed entries, so none of them can skip a token.
    bounded_replay_len: ClassVar[int] = 0
    key_rules: ClassVar[KeyRules] = KEY_RULES
    standardize = staticmethod(standardize)

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "DeepseekV4":
        """Parses and validates the settings that `standardize` returned."""
        require(
            settings.get("compress_ratios") is not None,
            "it has neither compress_ratios, as in DeepSeek's released layout, nor transformers' layer_types",
        )
        architecture = parse_config(settings, cls)
        check_synonyms(settings, architecture)
        return architecture

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        if CSA_RATIO not in self.layer_compress_ratios:
            return None
        return CSA_RATIO, self.index_head_dim

    @property
    def drafter_shape(self) -> DrafterShape | None:
        if self.dspark_block_size:
            return self.build_dspark_shape()
        if self.num_draft_layers != 1:
            return None
        return DrafterShape(
            method="mtp", num_layers=1, max_drafts=_MAX_MTP_DRAFTS, tokens_per_pass=1, aux_hidden_size=0
        )

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        if with_drafter:
            self.check_drafter()
        builder = V4ManifestBuilder(self, headers)
        manifest = builder.model_specs()
        drafter_specs = builder.drafter_specs()
        manifest |= drafter_specs if with_drafter else mark_not_loaded(drafter_specs)
        return manifest

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        return {}

    def cache_specs(self, float_bytes: int, window_multiple: int, num_draft_layers: int = 0) -> CacheSpecs:
        kv_record = self.build_record(RecordFormat.FP8_BF16_ROPE, self.head_dim, float_bytes)
        key_record = self.build_record(RecordFormat.MXFP4, self.index_head_dim, float_bytes)

        # A compressor's state holds the projections of the tokens that future entries will pool. In a CSA layer an
        # entry also pools the tokens of the entry before it, so each token is projected twice and kept twice as long.
        # That layer's two compressors share one record.
        hca_state = RingCacheSpec(RecordSpec(_STATE_BYTES_PER_CHANNEL * self.head_dim), window_len=HCA_RATIO)
        num_csa_channels = 2 * (self.head_dim + self.index_head_dim)
        csa_state = RingCacheSpec(RecordSpec(_STATE_BYTES_PER_CHANNEL * num_csa_channels), window_len=2 * CSA_RATIO)

        specs: dict[str, FullCacheSpec | RingCacheSpec] = {}
        for layer_idx in range(self.num_hidden_layers + num_draft_layers):
            compress_ratio = self.get_compress_ratio(layer_idx)
            specs[f"{layer_idx}.window"] = RingCacheSpec(kv_record, self.sliding_window, window_multiple)
            if compress_ratio:
                specs[f"{layer_idx}.compressor_state"] = csa_state if compress_ratio == CSA_RATIO else hca_state
                specs[f"{layer_idx}.entries"] = FullCacheSpec(kv_record, compress_ratio)
            if compress_ratio == CSA_RATIO:
                specs[f"{layer_idx}.keys"] = FullCacheSpec(key_record, compress_ratio)
        return specs

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        return DeepseekV4Model(self, weights, layout)

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        if speculation.method == "mtp":
            return MTPDrafter(model, weights, layout)
        return DSparkDrafter(model, weights, layout, speculation)
