"""Computes a step's RoPE cosines and sines, for a model whose layers may have compressed entries."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.rope import compute_inv_freq, compute_yarn_inv_freq, rope_tables


class YarnScaling(NamedTuple):
    """The parameters of YaRN, under their names in config.json."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float


class RopeSizes(NamedTuple):
    """The sizes and options of a model's rotary embeddings."""

    rope_dim: int  # The channels at the end of each head that are rotated.
    theta: float  # The base for layers that attend only to their window.
    compress_theta: float  # The base for layers with compressed entries.
    yarn: YarnScaling | None  # It applies only to layers with compressed entries.
    compress_ratios: Collection[int]  # The ratio of each layer.


class RopeCosSin(NamedTuple):
    """The cosines and sines for the layers of one compress ratio, in one step."""

    # [num_tokens, rope_dim / 2, 2] float32, at each token's position.
    token: Tensor
    # [num_unsharded_tokens, rope_dim / 2, 2] float32, at the first position of the entry that each token would end.
    entry: Tensor


class RotaryEmbedding:
    """RoPE with two sets of frequencies: one for window-only layers, and one for layers with compressed entries.

    A layer rotates everything with its one set: queries, window records, entries and the indexer's vectors.
    """

    def __init__(self, sizes: RopeSizes, device: torch.device) -> None:
        window_inv_freq = compute_inv_freq(sizes.rope_dim, sizes.theta)
        if sizes.yarn is None:
            compress_inv_freq = compute_inv_freq(sizes.rope_dim, sizes.compress_theta)
        else:
            compress_inv_freq = compute_yarn_inv_freq(sizes.rope_dim, sizes.compress_theta, **sizes.yarn._asdict())

        # One call computes all of a step's tables: the window-only layers' table, then one for each ratio's entries.
        # Ratio 1 is always included, because its entries start at the tokens' own positions.
        self.compress_ratios = sorted({1, *sizes.compress_ratios} - {0})
        inv_freqs = [window_inv_freq] + [compress_inv_freq] * len(self.compress_ratios)
        self.inv_freq = torch.stack(inv_freqs).to(device)  # [num_tables, rope_dim / 2] float32
        self.table_ratios = torch.tensor([1, *self.compress_ratios], dtype=torch.int32).to(device)  # [num_tables] int32

    def __call__(self, batch: Batch) -> dict[int, RopeCosSin]:
        """Returns the batch's cosines and sines for each compress ratio. Ratio 0 stands for window-only layers.

        The same kernel counts each token's entries, which are left in the batch for `count_visible_entries`.
        """
        cos_sin, num_entries = rope_tables(batch.unsharded.positions, self.inv_freq, self.table_ratios)
        batch.unsharded.num_visible_by_ratio.update(zip(self.compress_ratios, num_entries[1:], strict=True))
        window_table, *entry_tables = cos_sin
        window_table = batch.cp_select(window_table)
        token_table = batch.cp_select(entry_tables[0])

        cos_sin_by_ratio = {0: RopeCosSin(token=window_table, entry=window_table)}
        for ratio, entry_table in zip(self.compress_ratios, entry_tables, strict=True):
            cos_sin_by_ratio[ratio] = RopeCosSin(token=token_table, entry=entry_table)
        return cos_sin_by_ratio

    def compute_window_cos_sin(self, positions: Tensor) -> Tensor:
        """Maps [num_tokens] int32 positions to a window-only layer's [num_tokens, rope_dim / 2, 2] float32 table."""
        cos_sin, _ = rope_tables(positions, self.inv_freq[:1], self.table_ratios[:1])
        return cos_sin[0]
