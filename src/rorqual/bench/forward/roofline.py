"""Computes a step's floor: the time that its memory reads or its FLOPs would take at the device's peak rates."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rorqual.bench.forward.peak_rates import PeakRates
from rorqual.checkpoint.manifest import FP4, FP8, Manifest
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.interface import Architecture
from rorqual.models.llama.config import LlamaConfig
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.sizes import cdiv

# A step reads only one row of these tables for each token, which is too little to count.
_LOOKUP_TABLE_NAME = re.compile(r"(embed|embed_tokens|markov_w1)\.(weight|scale)$|tid2eid$")
_LAYER_PREFIX = re.compile(r"(?:model\.)?(?P<kind>layers|mtp)\.(?P<index>\d+)\.")


class TokenRange(NamedTuple):
    """The positions that one sequence runs in a step."""

    start: int
    end: int
    needed_from: int = 0  # The model's output is not needed at any earlier position.


@dataclass(frozen=True)
class StepShape:
    """The sizes that decide a step's cost."""

    token_ranges: Sequence[TokenRange]
    num_samples: int  # The number of positions for which the LM head computes logits.
    runs_drafter: bool
    # This is the number of distinct experts that each MoE layer reads in one pass. The drafter's layers come last.
    used_experts_by_layer: dict[int, float]
    cp_size: int = 1  # This many context-parallel ranks share the step's tokens.


@dataclass
class StepCost:
    """The minimum number of bytes that one rank must read in a step, and of FLOPs that it must compute."""

    bytes: float = 0
    flops: int = 0
    fp8_flops: int = 0  # This is the part of `flops` that FP8 tensor cores could do.

    def add_flops(self, flops: int, is_quantized: bool) -> None:
        self.flops += flops
        if is_quantized:
            self.fp8_flops += flops

    def compute_floor(self, rates: PeakRates) -> dict[str, Any]:
        """Returns the `floor` object of the result file."""
        memory_s = self.bytes / rates.bytes_per_s
        compute_s = (self.flops - self.fp8_flops) / rates.flops_per_s + self.fp8_flops / rates.fp8_flops_per_s
        return {
            "us": max(memory_s, compute_s) * 1e6,
            "bound": "memory" if memory_s >= compute_s else "compute",
            "bytes": round(self.bytes),
            "flops": self.flops,
            "fp8_flops": self.fp8_flops,
            **rates._asdict(),
        }


class _WeightUse(NamedTuple):
    num_reads: float  # A step reads the whole weight this many times, on average.
    num_tokens: float  # A step multiplies the weight with this many tokens, on average.


@dataclass(frozen=True)
class Roofline:
    """Counts the cost of a model's steps.

    Each weight and each cached record is read once in a pass. Activations, writes and a drafter's attention are not
    counted.
    """

    architecture: Architecture
    manifest: Manifest
    resolved_config: ResolvedConfig
    float16_weights: Container[str] = ()  # These weights are held in float16 even if the model runs in float32.

    def compute_cost(self, shape: StepShape) -> StepCost:
        num_layers = self.architecture.num_hidden_layers
        ranges_by_layer = [self._find_computed_ranges(shape.token_ranges, layer_idx) for layer_idx in range(num_layers)]
        tokens_by_layer = [sum(end - start for start, end in ranges) for ranges in ranges_by_layer]

        cost = StepCost()
        self._add_weights(cost, shape, tokens_by_layer)
        for layer_idx, ranges in enumerate(ranges_by_layer):
            for start, end in ranges:
                # A query's context includes its own token. Under context parallelism, a rank has every n-th query.
                context_lens = np.arange(end, start, -shape.cp_size)
                self._add_attention(cost, layer_idx, num_cached_tokens=start, context_lens=context_lens)
        return cost

    def _find_computed_ranges(self, token_ranges: Sequence[TokenRange], layer_idx: int) -> list[tuple[int, int]]:
        """Returns the positions that a layer computes. V4.1's decoder skips those that no needed output depends on."""
        config = self.architecture
        lookback = math.inf
        if isinstance(config, DeepseekV41Config) and layer_idx >= config.first_decoder_layer:
            lookback = config.compute_lookback(layer_idx, bool(self.resolved_config.bounded_replay_len))
        return [(int(max(tokens.start, tokens.needed_from - lookback)), tokens.end) for tokens in token_ranges]

    def _add_weights(self, cost: StepCost, shape: StepShape, tokens_by_layer: list[int]) -> None:
        for name, spec in self.manifest.items():
            is_lookup_table = _LOOKUP_TABLE_NAME.search(name) and not self._is_lm_head(name)
            if not spec.is_loaded or spec.is_mapped or is_lookup_table:
                continue
            use = self._count_weight_use(name, shape, tokens_by_layer)

            # A float32 model widens the weights that are stored in bfloat16.
            size_factor = 1
            if spec.dtype == "BF16" and name not in self.float16_weights:
                size_factor = self.resolved_config.dtype.itemsize // 2
            cost.bytes += use.num_reads * spec.local_bytes * size_factor

            # The names of mHC's projection matrices end in `_fn`.
            is_matrix = len(spec.shape) == 2 and name.endswith((".weight", "_fn"))
            if is_matrix:
                values_per_element = 2 if spec.dtype == FP4 else 1
                num_values = math.prod(spec.local_shape) * values_per_element
                cost.add_flops(round(2 * use.num_tokens * num_values), is_quantized=spec.dtype in (FP4, FP8))

    def _count_weight_use(self, name: str, shape: StepShape, tokens_by_layer: list[int]) -> _WeightUse:
        num_seqs = len(shape.token_ranges)
        drafter = self.resolved_config.drafter_shape if shape.runs_drafter else None
        drafts_per_seq = self.resolved_config.num_speculative_tokens if drafter else 0
        tokens_per_pass = drafter.tokens_per_pass if drafter else 1
        num_drafter_passes = cdiv(drafts_per_seq, tokens_per_pass)

        if self._is_lm_head(name):
            num_target_passes = 1 if shape.num_samples else 0
            return _WeightUse(num_target_passes + num_drafter_passes, shape.num_samples + drafts_per_seq * num_seqs)
        prefix = _LAYER_PREFIX.match(name)
        if prefix is None:
            return _WeightUse(1, tokens_by_layer[0])

        layer_idx = int(prefix["index"])
        if prefix["kind"] == "layers":
            # Context parallelism splits the tokens for attention, but every rank's experts see all of them.
            num_splits = 1 if ".ffn." in name else shape.cp_size
            use = _WeightUse(1, tokens_by_layer[layer_idx] / num_splits)
        else:
            layer_idx += self.architecture.num_hidden_layers
            if "markov" in name:
                # DSpark's Markov head runs once for each draft.
                use = _WeightUse(drafts_per_seq, drafts_per_seq * num_seqs)
            else:
                use = _WeightUse(num_drafter_passes, num_drafter_passes * num_seqs * tokens_per_pass)

        if ".experts." in name and isinstance(self.architecture, DeepseekConfig):
            # Every routed expert gets an equal fraction of its layer's reads and tokens.
            num_experts, top_k = self.architecture.get_expert_counts(layer_idx)
            num_local_experts = len(self.architecture.get_local_experts(layer_idx, self.resolved_config.parallel_rank))
            num_used_experts = shape.used_experts_by_layer.get(layer_idx, 0)
            return _WeightUse(
                use.num_reads * num_used_experts / num_local_experts, use.num_tokens * top_k / num_experts
            )
        return use

    def _is_lm_head(self, name: str) -> bool:
        is_tied_embedding = name == "model.embed_tokens.weight" and "lm_head.weight" not in self.manifest
        return is_tied_embedding or name in ("head.weight", "lm_head.weight")

    def _add_attention(self, cost: StepCost, layer_idx: int, num_cached_tokens: int, context_lens: np.ndarray) -> None:
        """Adds one sequence's attention in one layer. `context_lens` is [num_queries] int64."""
        config = self.architecture
        assert isinstance(config, LlamaConfig | DeepseekConfig)
        if isinstance(config, LlamaConfig):
            window_len = config.attention_window
            region_name = f"{layer_idx}.kv"
        else:
            window_len = config.sliding_window
            region_name = f"{layer_idx}.window"
        self._add_cache_reads(cost, region_name, min(num_cached_tokens, window_len - 1))
        num_query_key_pairs = int(context_lens.clip(max=window_len).sum())

        if isinstance(config, DeepseekConfig) and config.layer_compress_ratios[layer_idx]:
            num_query_key_pairs += self._add_compressed_entries(
                cost, config, layer_idx=layer_idx, num_cached_tokens=num_cached_tokens, context_lens=context_lens
            )
        # For each pair and head, the score and the weighted value each take a multiply and an add per channel.
        cost.add_flops(4 * num_query_key_pairs * config.num_attention_heads * config.head_dim, is_quantized=False)

    def _add_compressed_entries(
        self, cost: StepCost, config: DeepseekConfig, layer_idx: int, num_cached_tokens: int, context_lens: np.ndarray
    ) -> int:
        """Adds the reads of compressed entries and the indexer's cost. Returns the number of query-entry pairs."""
        compress_ratio = config.layer_compress_ratios[layer_idx]
        num_cached_entries = num_cached_tokens // compress_ratio
        num_candidates = context_lens // compress_ratio  # [num_queries]
        if isinstance(config, DeepseekV41Config):
            source_layer = config.find_kv_source(layer_idx) or 0
            runs_indexer = layer_idx in config.index_source_layer_ids
            uses_topk = True
            if 0 <= config.candidate_source_layer_id < layer_idx:
                num_candidates = num_candidates.clip(max=config.candidate_topk_blocks * config.candidate_block_size)
        else:
            source_layer = layer_idx
            runs_indexer = f"{layer_idx}.keys" in self.resolved_config.layout.regions
            uses_topk = runs_indexer

        num_attended = num_candidates.clip(max=config.index_topk) if uses_topk else num_candidates
        self._add_cache_reads(cost, f"{source_layer}.entries", min(num_cached_entries, int(num_attended.max())))

        # A query that has at most `index_topk` candidates attends to all of them, and needs no scores.
        if runs_indexer and num_candidates.max() > config.index_topk:
            self._add_cache_reads(cost, f"{source_layer}.keys", min(num_cached_entries, int(num_candidates.max())))
            num_scores = int(num_candidates[num_candidates > config.index_topk].sum())
            cost.add_flops(2 * num_scores * config.index_n_heads * config.index_head_dim, config.is_quantized)
        return int(num_attended.sum())

    def _add_cache_reads(self, cost: StepCost, region_name: str, num_records: int) -> None:
        region = self.resolved_config.layout.regions[region_name]
        cost.bytes += num_records * (region.data_bytes + region.scale_bytes)
