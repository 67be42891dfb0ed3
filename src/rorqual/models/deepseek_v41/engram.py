"""Engram, which looks up each token's n-grams in hashed embedding tables and adds the result to the residual.

The host gathers a step's rows from the tables (`engram_tables.py`), and the device does the rest.
"""

from functools import partial

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.engram_tables import EngramTables
from rorqual.ops.engram import engram_gate, unpack_embeddings, wait_for_host
from rorqual.ops.linear import linear


class Engram:
    """The device's part of Engram, for one layer."""

    def __init__(
        self, config: DeepseekV41Config, weights: WeightLoader, engram_tables: EngramTables, layer_idx: int
    ) -> None:
        prefix = f"layers.{layer_idx}.engram"
        self.engram_idx = config.engram_layers.index(layer_idx)
        self.eps = config.rms_norm_eps
        self.dtype = weights.dtype
        self.value_table, *scale_tables = engram_tables.tables_by_layer[self.engram_idx]
        self.scale_table = scale_tables[0] if scale_tables else None
        self.wkv = weights.load_linear(f"{prefix}.wkv")
        # The two weights, each [hc_mult, hidden_size] float32, are only ever used as their elementwise product.
        self.qk_weight = weights.load_tensor(f"{prefix}.q_weight") * weights.load_tensor(f"{prefix}.k_weight")

    def project(self, batch: Batch) -> Tensor:
        """Returns [num_tokens, (hc_mult + 1) * hidden_size]: a key for each copy of the residual, and one value."""
        rows = batch.engram_rows
        assert rows is not None
        if batch.engram_signal is not None:
            wait_for_host(batch.engram_signal.awaited, batch.engram_signal.published, self.engram_idx)

        values = rows[:, self.value_table.byte_range].view(self.value_table.dtype)
        exponents = None if self.scale_table is None else rows[:, self.scale_table.byte_range]
        embeddings = torch.empty(values.shape, dtype=self.dtype, device=batch.positions.device)
        return linear(unpack_embeddings(embeddings, values, exponents), self.wkv)


class EngramPass:
    """Applies the Engram layers during one forward pass. `engrams` maps a layer's index to its Engram, in order.

    A projection depends only on the tokens. In a decode, each therefore starts on a side stream as soon as the Engram
    layer before it is done. A prefill projects at the last moment, since the result is large and tokens may be dropped.
    """

    def __init__(self, engrams: dict[int, Engram], batch: Batch) -> None:
        self._engrams = engrams
        self._unstarted_engrams = iter(engrams.values() if batch.descriptor.is_decode else ())
        self._next_projection = self._start_next_projection(batch)

    def add_to(self, residual: Tensor, layer_idx: int, batch: Batch) -> Tensor:
        """Returns the [num_tokens, hc_mult, hidden_size] residual with that layer's gated embeddings added."""
        num_tokens, _, hidden_size = residual.shape
        engram = self._engrams[layer_idx]
        projection = engram.project(batch) if self._next_projection is None else self._next_projection.join()
        residual = engram_gate(residual, projection.view(num_tokens, -1, hidden_size), engram.qk_weight, engram.eps)
        self._next_projection = self._start_next_projection(batch)
        return residual

    def _start_next_projection(self, batch: Batch) -> SideStreamTask[Tensor] | None:
        engram = next(self._unstarted_engrams, None)
        return None if engram is None else SideStreamTask(partial(engram.project, batch), len(batch.positions))
