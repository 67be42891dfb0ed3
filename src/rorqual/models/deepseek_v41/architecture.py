"""What DeepSeek V4.1 stores: its tensors, its cache and its scratch."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rorqual.checkpoint.manifest import Header, Manifest
from rorqual.checkpoint.weights import Weights
from rorqual.config import Speculation
from rorqual.errors import ConfigError
from rorqual.kv_cache.layout import Growing, Layout, Recent, Record, State
from rorqual.kv_cache.region import Format
from rorqual.models.config_keys import Keys
from rorqual.models.deepseek.keys import check_synonyms, deepseek_keys, standardized
from rorqual.models.deepseek.tensors import left_on_disk
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.hashing import NgramHash, read_token_map
from rorqual.models.deepseek_v41.model import DeepseekV41Model
from rorqual.models.deepseek_v41.tensors import Tensors
from rorqual.models.drafters.dspark import DSpark
from rorqual.models.interface import Drafter, DrafterShape, Model, parse


class DeepseekV41(DeepseekV41Config):
    default_block_size: ClassVar[int] = 256
    keys: ClassVar[Keys] = deepseek_keys(
        read=DeepseekV41Config.__struct_fields__,
        fixed={"layer_types": (), "mlp_layer_types": (), "compress_rates": ()},  # transformers' keys for V4
    )
    standardized = staticmethod(standardized)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> "DeepseekV41":
        architecture = parse(raw, cls)
        check_synonyms(raw, architecture)
        return architecture

    @property
    def decoder_reach(self) -> int:
        return self.lookback(self.decoder_start, bounded_replay=False)

    @property
    def replay_window(self) -> int:
        return self.sliding_window

    @property
    def drafter_shape(self) -> DrafterShape | None:
        return self.dspark_shape(self.num_nextn_predict_layers)

    def manifest(self, headers: Mapping[str, Header], drafter: bool = False) -> Manifest:
        if drafter:
            self.check_drafter()
        tensors = Tensors(self, headers)
        stages = tensors.drafter() if drafter else left_on_disk(tensors.drafter())
        return tensors.trunk() | stages | left_on_disk(tensors.vision())

    def file_fingerprints(self, folder: Path) -> dict[str, str]:
        """Engram's hash depends on the text of each token, and must fit the tables' sizes."""
        if not self.engram_layers:
            return {}
        token_map = read_token_map(folder / "tokenizer.json", self)
        hashing = NgramHash(self, token_map)
        for index, layer in enumerate(self.engram_layers):
            rows = self.engram_num_embeddings[self.engram_layer_ids.index(layer)]
            hashing.check_table(index, f"layers.{layer}.engram.embed.weight", rows)
        return {"tokenizer.json": f"a vocabulary with checksum {zlib.crc32(token_map.tobytes()):08x}"}

    def state(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> State:
        window = Recent(self.record(Format.FP8, self.head_dim, float_bytes), self.sliding_window, window_multiple)
        state: dict[str, Growing | Recent] = {}
        for layer, ratio in enumerate(self.ratios + [0] * draft_windows):
            state[f"{layer}.window"] = window
            if ratio and layer in self.kv_source_layer_ids:
                state[f"{layer}.entries"] = Growing(self.record(Format.NVFP4, self.head_dim, float_bytes), ratio)
                state[f"{layer}.keys"] = Growing(self.record(Format.MXFP4, self.index_head_dim, float_bytes), ratio)
                if ratio > 1:
                    state[f"{layer}.carry"] = Recent(Record(8 * self.head_dim), ratio)  # float32 values and gates
        return state

    def scratch_per_token(self, float_bytes: int) -> int:
        """Engram's rows are held as bytes, then decoded. A pool is ranked in four times its size."""
        engram = self.engram_columns * self.engram_head_dim * (10 + 2 * len(self.engram_layers) * float_bytes)
        pool = 4 * (10 * self.candidate_topk_blocks + 8 * self.index_topk) if self.candidate_source_layer_id >= 0 else 0
        return super().scratch_per_token(float_bytes) + engram + pool

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        ratios = {*self.ratios} - {0}
        return (min(ratios), self.index_head_dim) if ratios else None

    def check_kernels(self) -> None:
        super().check_kernels()
        if self.candidate_block_size.bit_count() != 1 or self.candidate_topk_blocks > 4096:
            needs = "a power of two for candidate_block_size, and at most 4096 candidate_topk_blocks"
            raise ConfigError(f"the GPU kernels need {needs}; use the CPU")

    def build(self, weights: Weights, layout: Layout, bounded_replay: bool = False) -> Model:
        return DeepseekV41Model(self, weights, layout, bounded_replay)

    def build_drafter(self, model: Any, weights: Weights, layout: Layout, speculation: Speculation) -> Drafter:
        stages = self.num_nextn_predict_layers
        return DSpark(self, model, weights, layout, speculation, stages, ("embed", "head"), model.first_gates)
