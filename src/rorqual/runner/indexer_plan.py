"""Sizes the indexer's scratch memory, and chooses between its two prefill paths.

The paged path reads keys through the page table. The gathered path first copies the prefills' keys to one buffer.
"""

from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.ops.indexer import max_gathered_keys, score_row_len
from rorqual.sizes import format_bytes

# Gathering copies each key so that it is unpacked only once. On Hopper, that loses with 8 queries for each key, and
# breaks even with about 32.
_MIN_QUERIES_PER_KEY = 24
# The threshold is higher if the keys need more than two gather groups, since each group launches its own kernels.
_MIN_QUERIES_PER_KEY_MANY_GROUPS = 64
_FLOAT32_BYTES = 4


class IndexerPlan(NamedTuple):
    """The indexer's shape, together with the user's options for it."""

    compress_ratio: int  # The smallest number of tokens that one key stands for in any layer.
    head_dim: int
    prefill_path: str  # It is "auto", "paged" or "gathered".
    min_gather_work: int  # "auto" gathers only if a rank has at least this many query-key pairs.
    scratch_bytes: int  # The limit on the workspace that holds the scores.

    @classmethod
    def from_config(cls, config: EngineConfig, compress_ratio: int, head_dim: int) -> "IndexerPlan":
        return cls(
            compress_ratio=compress_ratio,
            head_dim=head_dim,
            prefill_path=config.indexer_prefill,
            min_gather_work=config.indexer_gather_work,
            scratch_bytes=config.indexer_scratch_bytes,
        )

    def should_gather_keys(self, queries_per_rank: np.ndarray, seq_lens: np.ndarray) -> bool:
        """Decides whether a step's prefills take the gathered path.

        Both arguments are [num_prefills]. `queries_per_rank` is the mean over the context-parallel ranks.
        """
        if self.prefill_path != "auto":
            return self.prefill_path == "gathered"

        keys_per_seq = seq_lens // self.compress_ratio
        num_keys = keys_per_seq.sum()
        has_few_groups = num_keys <= 2 * max_gathered_keys(int(seq_lens.max()), self.compress_ratio)
        min_queries_per_key = _MIN_QUERIES_PER_KEY if has_few_groups else _MIN_QUERIES_PER_KEY_MANY_GROUPS
        num_pairs = queries_per_rank @ keys_per_seq
        return bool(num_pairs >= max(self.min_gather_work, min_queries_per_key * num_keys))

    def count_workspace_floats(self, max_num_batched_tokens: int, max_model_len: int) -> int:
        """Returns the size of the workspace for scores, which must hold the scores of at least one token."""
        scores_per_token = score_row_len(max_model_len, self.compress_ratio)
        bytes_per_token = _FLOAT32_BYTES * scores_per_token
        if bytes_per_token > self.scratch_bytes:
            raise ConfigError(
                f"indexer_scratch_bytes={self.scratch_bytes} is too small: "
                f"one token's scores at max_model_len={max_model_len} take {format_bytes(bytes_per_token)}"
            )
        return min(max_num_batched_tokens * scores_per_token, self.scratch_bytes // _FLOAT32_BYTES)

    def gathered_key_bytes(self, max_model_len: int, bytes_per_value: int) -> int:
        """Returns the peak memory of the gathered keys, each of which has a float32 scale."""
        if self.prefill_path == "paged":
            return 0
        bytes_per_key = self.head_dim * bytes_per_value + _FLOAT32_BYTES
        # Two gather groups coexist, because a group's keys are freed only after the next group has been gathered.
        return 2 * max_gathered_keys(max_model_len, self.compress_ratio) * bytes_per_key
