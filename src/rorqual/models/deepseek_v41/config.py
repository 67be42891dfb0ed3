"""The keys of DeepSeek V4.1's config.json."""

from typing import Annotated, ClassVar

import msgspec

from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.interface import Size, require


class DeepseekV41Config(DeepseekConfig, kw_only=True):
    """The lists of layers may name layers that an override has dropped."""

    fp8_block_size: ClassVar[int] = 32
    has_query_head_norm: ClassVar[bool] = False
    has_fp8_attention_output: ClassVar[bool] = True
    allowed_compress_ratios: ClassVar[tuple[int, ...]] = (0, 1, 2, 4)
    markov_weight_names: ClassVar[tuple[str, str]] = ("embed", "head")

    kv_source_layer_ids: list[int]
    index_source_layer_ids: list[int]
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: Size = 2048
    candidate_block_size: Size = 8

    engram_layer_ids: list[int] = msgspec.field(default_factory=list)
    engram_num_embeddings: list[Annotated[int, msgspec.Meta(ge=1, le=2**40)]] = msgspec.field(default_factory=list)
    engram_max_ngram_size: Annotated[int, msgspec.Meta(ge=2, le=64)] = 4
    engram_n_heads: Annotated[int, msgspec.Meta(ge=1, le=256)] = 8
    engram_head_dim: Size = 256
    engram_vocab_size: Size = 16_000_000
    engram_compressed_vocab_size: Size = 99092
    engram_pad_token_id: Annotated[int, msgspec.Meta(ge=0)] = 2

    dspark_n_routed_experts: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 128
    dspark_num_experts_per_tok: Size = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.head_dim % 32 == 0 or not self.is_quantized, "a quantised head_dim must be a multiple of 32")
        require(self.engram_head_dim % 32 == 0 or not self.is_quantized, "engram_head_dim must be a multiple of 32")
        require(len(self.engram_layer_ids) <= len(self.engram_num_embeddings), "an Engram layer has no table size")
        require(self.engram_pad_token_id < self.vocab_size, "engram_pad_token_id is not in the vocabulary")
        pooled = (self.candidate_topk_blocks - 1) * self.candidate_block_size + 1
        require(
            self.candidate_source_layer_id < 0 or pooled >= self.index_topk, "the candidates cannot fill index_topk"
        )
        for layer, ratio in enumerate(self.layer_compress_ratios):
            makes, picks = layer in self.kv_source_layer_ids, layer in self.index_source_layer_ids
            require(picks or not makes, f"layer {layer} is a KV source, so it must be an index source")
            require(picks or layer != self.candidate_source_layer_id, "the candidate source must be an index source")
            if ratio or picks:
                source = self.find_kv_source(layer)
                fits = ratio and source is not None and self.layer_compress_ratios[source] == ratio
                require(fits, f"layer {layer} needs a KV source of its own ratio, at or before it")
            require(not makes or not 0 <= self.candidate_source_layer_id < layer, "a KV source follows the candidates")

    def get_expert_counts(self, block: int) -> tuple[int, int]:
        drafts = block >= self.num_hidden_layers
        return (
            (self.dspark_n_routed_experts, self.dspark_num_experts_per_tok)
            if drafts
            else super().get_expert_counts(block)
        )

    def find_kv_source(self, layer: int) -> int | None:
        """The layer whose entries and keys this one reads."""
        return max((source for source in self.kv_source_layer_ids if 0 <= source <= layer), default=None)

    @property
    def first_decoder_layer(self) -> int:
        """From the last KV source on, layers keep nothing of a token but its window rows."""
        source = self.find_kv_source(self.num_hidden_layers - 1)
        return self.num_hidden_layers if source is None else source

    def compute_lookback(self, layer: int, bounded_replay: bool) -> int:
        """Each decoder layer reads one window further back than the next. Bounded replay pretends that none does."""
        return (1 if bounded_replay else self.num_hidden_layers - layer) * (self.sliding_window - 1)

    @property
    def engram_layers(self) -> list[int]:
        return [layer for layer in self.engram_layer_ids if 0 <= layer < self.num_hidden_layers]

    @property
    def engram_num_hashes(self) -> int:
        """Table rows that a token reads in one layer: one for each length of n-gram and head."""
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads
