"""What DeepSeek V4 stores: its tensors, its cache and its scratch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rorqual.checkpoint.manifest import Header, Manifest
from rorqual.checkpoint.weights import Weights
from rorqual.config import Speculation
from rorqual.kv_cache.layout import Growing, Layout, Recent, Record, State
from rorqual.kv_cache.region import Format
from rorqual.models.config_keys import Keys
from rorqual.models.deepseek.keys import check_synonyms
from rorqual.models.deepseek.tensors import left_on_disk
from rorqual.models.deepseek_v4.config import INDEXED_RATIO, DeepseekV4Config
from rorqual.models.deepseek_v4.keys import KEYS, standardized
from rorqual.models.deepseek_v4.model import DeepseekV4Model
from rorqual.models.deepseek_v4.tensors import Tensors
from rorqual.models.drafters.dspark import DSpark
from rorqual.models.drafters.mtp import Mtp
from rorqual.models.interface import Drafter, DrafterShape, Model, parse, require

_MOST_MTP_DRAFTS = 16  # each takes a pass of its own


class DeepseekV4(DeepseekV4Config):
    default_block_size: ClassVar[int] = 256
    decoder_reach: ClassVar[int] = 0  # every layer makes entries of its own
    replay_window: ClassVar[int] = 0
    keys: ClassVar[Keys] = KEYS
    standardized = staticmethod(standardized)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> "DeepseekV4":
        lack = "it has neither compress_ratios, as in DeepSeek's released layout, nor transformers' layer_types"
        require(raw.get("compress_ratios") is not None, lack)
        architecture = parse(raw, cls)
        check_synonyms(raw, architecture)
        return architecture

    @property
    def drafter_shape(self) -> DrafterShape | None:
        if self.dspark_block_size:
            return self.dspark_shape(self.draft_blocks)
        return DrafterShape("mtp", 1, _MOST_MTP_DRAFTS, 1, 0) if self.draft_blocks == 1 else None

    def manifest(self, headers: Mapping[str, Header], drafter: bool = False) -> Manifest:
        if drafter:
            self.check_drafter()
        tensors = Tensors(self, headers)
        return tensors.trunk() | (tensors.drafter() if drafter else left_on_disk(tensors.drafter()))

    def file_fingerprints(self, folder: Path) -> dict[str, str]:
        return {}

    def state(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> State:
        latent = self.record(Format.FP8_WITH_TAIL, self.head_dim, float_bytes)
        state: dict[str, Growing | Recent] = {}
        for layer, ratio in enumerate(self.ratios + [0] * draft_windows):
            state[f"{layer}.window"] = Recent(latent, self.sliding_window, window_multiple)
            if ratio:
                # A carry row is float32 values and gates: where runs overlap, two halves, and the indexer's too.
                state[f"{layer}.carry"] = Recent(Record(8 * self.head_dim), ratio)
                state[f"{layer}.entries"] = Growing(latent, ratio)
            if ratio == INDEXED_RATIO:
                state[f"{layer}.carry"] = Recent(Record(16 * (self.head_dim + self.index_head_dim)), 2 * ratio)
                state[f"{layer}.keys"] = Growing(self.record(Format.MXFP4, self.index_head_dim, float_bytes), ratio)
        return state

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        return (INDEXED_RATIO, self.index_head_dim) if INDEXED_RATIO in self.ratios else None

    def build(self, weights: Weights, layout: Layout, bounded_replay: bool = False) -> Model:
        return DeepseekV4Model(self, weights, layout)

    def build_drafter(self, model: Any, weights: Weights, layout: Layout, speculation: Speculation) -> Drafter:
        if speculation.method == "mtp":
            return Mtp(self, model, weights, layout, speculation.num_speculative_tokens)
        return DSpark(self, model, weights, layout, speculation, self.draft_blocks, ("markov_w1", "markov_w2"))
