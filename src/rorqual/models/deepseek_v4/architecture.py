"""What DeepSeek V4 stores: its tensors, its cache and its scratch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from rorqual.cache.layout import Growing, Layout, Recent, Record, State
from rorqual.checkpoint.manifest import Header, Manifest
from rorqual.checkpoint.weights import Weights
from rorqual.errors import ConfigError
from rorqual.models.deepseek_v4.config import INDEXED_RATIO, DeepseekV4Config
from rorqual.models.deepseek_v4.model import DeepseekV4Model
from rorqual.models.deepseek_v4.tensors import Tensors
from rorqual.models.interface import Model, parse, require
from rorqual.ops import indexer
from rorqual.ops.formats import FP4_GROUP, FP8_CACHE_GROUP
from rorqual.ops.region import round_up


class DeepseekV4(DeepseekV4Config):
    default_block_size: ClassVar[int] = 256
    has_window_rings: ClassVar[bool] = True

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> "DeepseekV4":
        resaved = "rope_parameters" in raw and "rope_scaling" not in raw
        require(not resaved, "transformers saved this in its own layout; DeepSeek's released layout is needed")
        return parse(raw, cls)

    @property
    def block_multiple(self) -> int:
        return max(*self.ratios, 1)

    def manifest(self, headers: Mapping[str, Header]) -> Manifest:
        tensors = Tensors(self, headers)
        return tensors.trunk() | {name: spec._replace(loaded=False) for name, spec in tensors.drafter().items()}

    def state(self, float_bytes: int, window_multiple: int) -> State:
        latent, key = Record(self.head_dim * float_bytes), Record(self.index_head_dim * float_bytes)
        if self.quantized:
            still = self.head_dim - self.qk_rope_head_dim
            latent = Record(still + 2 * self.qk_rope_head_dim, round_up(still // FP8_CACHE_GROUP, 8))
            key = Record(self.index_head_dim // 2, self.index_head_dim // FP4_GROUP)
        state: dict[str, Growing | Recent] = {}
        for layer, ratio in enumerate(self.ratios):
            state[f"{layer}.window"] = Recent(latent, self.sliding_window, window_multiple)
            if ratio:
                pooled = 2 * ratio if ratio == INDEXED_RATIO else ratio
                state[f"{layer}.carry"] = Recent(Record(4 * self.carry_columns(ratio)), pooled)
                state[f"{layer}.entries"] = Growing(latent, ratio)
            if ratio == INDEXED_RATIO:
                state[f"{layer}.keys"] = Growing(key, ratio)
        return state

    def scratch_per_token(self, float_bytes: int) -> int:
        hidden, choices, inner = self.hidden_size, self.num_experts_per_tok, self.moe_intermediate_size
        heads, index = self.num_attention_heads * self.head_dim, self.index_n_heads * self.index_head_dim
        streams = (3 * self.hc_mult + 3) * hidden
        attention = 2 * (heads + index + self.q_lora_rank + self.head_dim + self.o_groups * self.o_lora_rank) + hidden
        moe = (choices + 1) * (3 * inner + 2 * hidden)
        floats = self.carry_columns(INDEXED_RATIO) + 9 * self.index_topk + self.n_routed_experts + 1024
        return float_bytes * (streams + max(attention, moe)) + 4 * floats

    def workspace_floats(self, max_tokens: int, max_length: int) -> int:
        return indexer.workspace_floats(max_tokens, max_length, INDEXED_RATIO) if INDEXED_RATIO in self.ratios else 0

    def check_kernels(self) -> None:
        for key, lowest, highest in (
            ("hc_mult", 2, 8),
            ("head_dim", 16, 512),
            ("qk_rope_head_dim", 16, 128),
            ("index_head_dim", 32, 128),
        ):
            size = getattr(self, key)
            if size.bit_count() != 1 or not lowest <= size <= highest:
                allowed = f"a power of two from {lowest} to {highest}"
                raise ConfigError(f"the GPU kernels need {key} to be {allowed}, not {size}; use the CPU")

    def build(self, weights: Weights, layout: Layout) -> Model:
        return DeepseekV4Model(self, weights, layout)
