"""The indexer's scratch, and the choice between its two paths."""

from typing import NamedTuple

import numpy as np

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.ops.indexer import gathered_keys, score_width
from rorqual.sizes import in_units

_ROWS_PER_KEY = 8  # with fewer, copying a key costs more than unpacking it once saves
_ROWS_PER_KEY_IN_RUNS = 16  # where the keys take over two runs, each of which launches its own kernels


class Indexing(NamedTuple):
    ratio: int  # the fewest tokens to a key
    width: int
    path: str
    least_work: int
    budget: int  # bytes of scores

    @classmethod
    def of(cls, config: EngineConfig, ratio: int, width: int) -> "Indexing":
        return cls(ratio, width, config.indexer_prefill, config.indexer_gather_work, config.indexer_scratch_bytes)

    def gathers(self, rows: np.ndarray, ends: np.ndarray) -> bool:
        """`rows` is each prompt's mean number on a rank."""
        keys = ends // self.ratio
        few_runs = keys.sum() <= 2 * gathered_keys(int(ends.max()), self.ratio)
        pays = rows @ keys >= max(self.least_work, (_ROWS_PER_KEY if few_runs else _ROWS_PER_KEY_IN_RUNS) * keys.sum())
        return self.path == "gathered" or (self.path == "auto" and bool(pays))

    def workspace_floats(self, max_tokens: int, max_length: int) -> int:
        row = score_width(max_length, self.ratio)
        if 4 * row > self.budget:
            needs = f"one token's scores at max_model_len={max_length} take {in_units(4 * row)}"
            raise ConfigError(f"indexer_scratch_bytes={self.budget} is too small: {needs}")
        return min(max_tokens * row, self.budget // 4)

    def key_bytes(self, max_length: int, value_bytes: int) -> int:
        """One run's keys are freed only when the next one's exist."""
        return 0 if self.path == "paged" else 2 * gathered_keys(max_length, self.ratio) * (self.width * value_bytes + 4)
