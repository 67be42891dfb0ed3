"""The keys of config.json that only DeepSeek V4.1 has, and the constants of that generation."""

from typing import Annotated, ClassVar

import msgspec

from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.validation import Size, require


class DeepseekV41Config(DeepseekConfig, kw_only=True):
    """DeepSeek V4.1's config.json. Its lists of layers may name layers that an override has dropped."""

    fp8_block_size: ClassVar[int] = 32
    has_query_head_norm: ClassVar[bool] = False
    has_fp8_attention_output: ClassVar[bool] = True
    allowed_compress_ratios: ClassVar[tuple[int, ...]] = (0, 1, 2, 4)
    markov_weight_names: ClassVar[tuple[str, str]] = ("embed", "head")

    # The layers whose results later layers share. `model.py` describes the three kinds.
    kv_source_layer_ids: list[int]
    index_source_layer_ids: list[int]
    candidate_source_layer_id: int = -1  # A negative value means that there is none.
    candidate_topk_blocks: Size = 2048
    candidate_block_size: Size = 8  # The entries in one candidate block.

    # Engram. `engram_num_embeddings` gives the rows in the table of each layer in `engram_layer_ids`.
    engram_layer_ids: list[int] = msgspec.field(default_factory=list)
    engram_num_embeddings: list[Annotated[int, msgspec.Meta(ge=1, le=2**40)]] = msgspec.field(default_factory=list)
    engram_max_ngram_size: Annotated[int, msgspec.Meta(ge=2, le=64)] = 4
    engram_n_heads: Annotated[int, msgspec.Meta(ge=1, le=256)] = 8
    engram_head_dim: Size = 256
    engram_vocab_size: Size = 16_000_000  # Each hash has at least this many rows of a table to itself.
    engram_compressed_vocab_size: Size = 99092  # The distinct tokens that remain once their text is normalized.
    engram_pad_token_id: Annotated[int, msgspec.Meta(ge=0)] = 2

    # The drafter's layers have their own, smaller MoE.
    dspark_n_routed_experts: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 128
    dspark_num_experts_per_tok: Size = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_quantized:
            block_size = self.fp8_block_size
            require(self.head_dim % block_size == 0, f"a quantized head_dim must be a multiple of {block_size}")
            require(self.engram_head_dim % block_size == 0, f"engram_head_dim must be a multiple of {block_size}")
        require(
            len(self.engram_layer_ids) <= len(self.engram_num_embeddings),
            "engram_num_embeddings is shorter than engram_layer_ids",
        )
        require(self.engram_pad_token_id < self.vocab_size, "engram_pad_token_id is not in the vocabulary")

        if self.has_candidate_source:
            # The block with the newest entry is always a candidate, and may hold only that entry.
            min_candidates = (self.candidate_topk_blocks - 1) * self.candidate_block_size + 1
            require(min_candidates >= self.index_topk, "the candidate blocks cannot fill index_topk")
        for layer_idx in range(self.num_hidden_layers):
            self._check_sources(layer_idx)

    def _check_sources(self, layer_idx: int) -> None:
        """Checks that a layer's roles as a source are consistent, and that the entries that it reads exist."""
        compress_ratio = self.compress_ratios[layer_idx]
        is_kv_source = layer_idx in self.kv_source_layer_ids
        is_index_source = layer_idx in self.index_source_layer_ids
        if is_kv_source:
            require(is_index_source, f"layer {layer_idx} is a KV source, so it must be an index source")
        if layer_idx == self.candidate_source_layer_id:
            require(is_index_source, "the candidate source must be an index source")

        if compress_ratio or is_index_source:
            source_idx = self.find_kv_source(layer_idx)
            require(
                compress_ratio and source_idx is not None and self.compress_ratios[source_idx] == compress_ratio,
                f"layer {layer_idx} needs a KV source of its own ratio, at or before it",
            )

        # The candidate blocks refer to one KV source's entries, so no other KV source may come after them.
        if is_kv_source and self.has_candidate_source:
            require(layer_idx <= self.candidate_source_layer_id, "a KV source follows the candidate source")

    def get_expert_counts(self, layer_idx: int) -> tuple[int, int]:
        if layer_idx >= self.num_hidden_layers:
            return self.dspark_n_routed_experts, self.dspark_num_experts_per_tok
        return super().get_expert_counts(layer_idx)

    @property
    def has_candidate_source(self) -> bool:
        return self.candidate_source_layer_id >= 0

    def find_kv_source(self, layer_idx: int) -> int | None:
        """Returns the layer whose entries and keys the given layer reads: the last KV source at or before it."""
        earlier_sources = [source_idx for source_idx in self.kv_source_layer_ids if 0 <= source_idx <= layer_idx]
        return max(earlier_sources, default=None)

    @property
    def first_decoder_layer(self) -> int:
        """The last KV source. Once it has written its entries, the remaining layers cache only sliding windows."""
        source_idx = self.find_kv_source(self.num_hidden_layers - 1)
        return self.num_hidden_layers if source_idx is None else source_idx

    def compute_lookback(self, layer_idx: int, bounded_replay: bool) -> int:
        """Returns how many tokens a decoder layer must run before the first token whose output is needed.

        For an exact result, each layer reaches one window further back than the layer after it. Bounded replay is an
        approximation in which every layer reaches back by only one window.
        """
        num_windows = 1 if bounded_replay else self.num_hidden_layers - layer_idx
        return num_windows * (self.sliding_window - 1)

    @property
    def engram_layers(self) -> list[int]:
        """The layers of `engram_layer_ids` that the model still has after any override."""
        return [layer_idx for layer_idx in self.engram_layer_ids if 0 <= layer_idx < self.num_hidden_layers]

    @property
    def engram_num_hashes(self) -> int:
        """The rows that a token reads from one layer's table: one for each n-gram length from 2 up, and each head."""
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    def get_engram_num_rows(self, layer_idx: int) -> int:
        """Returns the number of rows in an Engram layer's table."""
        return self.engram_num_embeddings[self.engram_layer_ids.index(layer_idx)]
