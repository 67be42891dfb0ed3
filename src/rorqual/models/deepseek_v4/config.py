"""The keys of config.json that only DeepSeek V4 has, and the constants of that generation."""

from itertools import takewhile
from typing import Annotated, ClassVar

import msgspec

from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.validation import require

CSA_RATIO = 4  # Compressed sparse attention: neighboring entries overlap, and an indexer selects among them.
HCA_RATIO = 128  # Heavily compressed attention: a token attends to every entry.

_CACHE_FP8_GROUP_SIZE = 64  # This many unrotated channels of a cached vector share one scale.


class DeepseekV4Config(DeepseekConfig, kw_only=True):
    """DeepSeek V4's config.json."""

    fp8_block_size: ClassVar[int] = 128
    has_query_head_norm: ClassVar[bool] = True
    has_fp8_attention_output: ClassVar[bool] = False
    allowed_compress_ratios: ClassVar[tuple[int, ...]] = (0, CSA_RATIO, HCA_RATIO)
    markov_weight_names: ClassVar[tuple[str, str]] = ("markov_w1", "markov_w2")

    num_hash_layers: Annotated[int, msgspec.Meta(ge=0)]  # This many first layers choose their experts by token id.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_quantized:
            nope_dim = self.head_dim - self.qk_rope_head_dim
            require(
                nope_dim > 0 and nope_dim % _CACHE_FP8_GROUP_SIZE == 0,
                f"a quantized head's unrotated part must be a multiple of {_CACHE_FP8_GROUP_SIZE}",
            )

    @property
    def num_draft_layers(self) -> int:
        """The number of layers in the checkpoint's drafter.

        The DSpark release has three, but still sets `num_nextn_predict_layers` to 1. Its layers are therefore counted
        as the zeros at the end of `compress_ratios`, which also works if an override has dropped some model layers.
        """
        if not self.dspark_block_size:
            return self.num_nextn_predict_layers
        extra_ratios = self.compress_ratios[self.num_hidden_layers :]
        trailing_zeros = list(takewhile(lambda ratio: ratio == 0, reversed(extra_ratios)))
        return len(trailing_zeros)
