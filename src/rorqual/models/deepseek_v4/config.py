"""The keys of DeepSeek V4's config.json."""

from itertools import takewhile
from typing import Annotated, ClassVar

import msgspec

from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.interface import require

CSA_RATIO = 4  # layers of this ratio pool overlapping runs, and have an indexer


class DeepseekV4Config(DeepseekConfig, kw_only=True):
    fp8_block_size: ClassVar[int] = 128
    has_query_head_norm: ClassVar[bool] = True
    has_fp8_attention_output: ClassVar[bool] = False
    allowed_compress_ratios: ClassVar[tuple[int, ...]] = (0, CSA_RATIO, 128)
    markov_weight_names: ClassVar[tuple[str, str]] = ("markov_w1", "markov_w2")

    num_hash_layers: Annotated[int, msgspec.Meta(ge=0)]

    def __post_init__(self) -> None:
        super().__post_init__()
        still = self.head_dim - self.qk_rope_head_dim
        packs = still and still % 64 == 0
        require(packs or not self.is_quantized, "a quantised head's unrotated part must be a multiple of 64")

    @property
    def num_draft_layers(self) -> int:
        """DSpark's config still says 1. Stages are counted from the end, since an override may shorten the trunk."""
        if not self.dspark_block_size:
            return self.num_nextn_predict_layers
        return len(list(takewhile(lambda ratio: not ratio, reversed(self.compress_ratios[self.num_hidden_layers :]))))
