"""The indexer's scratch, and the choice between its two paths."""

from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.ops.indexer import max_gathered_keys, score_row_len
from rorqual.sizes import format_bytes

_MIN_QUERIES_PER_KEY = 8  # with fewer, copying a key costs more than unpacking it once saves
_MIN_QUERIES_PER_KEY_MANY_GROUPS = 16  # where the keys take over two runs, each of which launches its own kernels


class IndexerPlan(NamedTuple):
    compress_ratio: int  # the fewest tokens to a key
    head_dim: int
    prefill_path: str
    min_gather_work: int
    scratch_bytes: int  # bytes of scores

    @classmethod
    def from_config(cls, config: EngineConfig, ratio: int, width: int) -> "IndexerPlan":
        return cls(ratio, width, config.indexer_prefill, config.indexer_gather_work, config.indexer_scratch_bytes)

    def should_gather_keys(self, rows: np.ndarray, ends: np.ndarray) -> bool:
        """`rows` is each prompt's mean number on a rank."""
        keys = ends // self.compress_ratio
        few_runs = keys.sum() <= 2 * max_gathered_keys(int(ends.max()), self.compress_ratio)
        pays = rows @ keys >= max(
            self.min_gather_work, (_MIN_QUERIES_PER_KEY if few_runs else _MIN_QUERIES_PER_KEY_MANY_GROUPS) * keys.sum()
        )
        return self.prefill_path == "gathered" or (self.prefill_path == "auto" and bool(pays))

    def count_workspace_floats(self, max_tokens: int, max_length: int) -> int:
        row = score_row_len(max_length, self.compress_ratio)
        if 4 * row > self.scratch_bytes:
            needs = f"one token's scores at max_model_len={max_length} take {format_bytes(4 * row)}"
            raise ConfigError(f"indexer_scratch_bytes={self.scratch_bytes} is too small: {needs}")
        return min(max_tokens * row, self.scratch_bytes // 4)

    def gathered_key_bytes(self, max_length: int, value_bytes: int) -> int:
        """One run's keys are freed only when the next one's exist."""
        return (
            0
            if self.prefill_path == "paged"
            else 2 * max_gathered_keys(max_length, self.compress_ratio) * (self.head_dim * value_bytes + 4)
        )
