"""The residual of a model with manifold-constrained hyper-connections (mHC). The math is in `ops.mhc`."""

from collections.abc import Sequence

from torch import Tensor

from rorqual.batch.batch import Batch, TokenSelection
from rorqual.checkpoint.weights import WeightLoader
from rorqual.ops.common.formats import LinearInput
from rorqual.ops.mhc import (
    ExpertOutputs,
    HyperConnection,
    build_hyper_connection,
    hc_collapse,
    hc_mean,
    hc_post,
    hc_pre,
)
from rorqual.ops.norm import RMSNorm


def load_hyper_connection(weights: WeightLoader, prefix: str, eps: float, sinkhorn_iters: int) -> HyperConnection:
    """Loads the tensors `PREFIX_base`, `PREFIX_scale` and `PREFIX_fn`."""
    base = weights.load_tensor(f"{prefix}_base")
    scale = weights.load_tensor(f"{prefix}_scale")
    weight = weights.load_tensor(f"{prefix}_fn")
    return build_hyper_connection(weight, base, scale, weights.dtype, eps, sinkhorn_iters)


def hc_head(copies: Tensor, hc: HyperConnection, norm: RMSNorm) -> Tensor:
    """Collapses [num_tokens, hc_mult, hidden_size] with the pre gates of `hc`, and normalizes the result."""
    _, x, _ = hc_pre(copies, output=None, gates=None, hc=hc, norm=norm, reads_with_own_gates=True, fp8_group_size=0)
    return x.values


class Residual:
    """The residual of one forward pass. Each sublayer calls `read` for its input, and `write` with its output.

    A write is deferred to the next read, so that one pass over the residual does both.
    """

    def __init__(self, copies: Tensor, initial_gates: Tensor | None = None) -> None:
        """Starts from [num_tokens, hc_mult, hidden_size] copies.

        In V4, a sublayer reads with its own gates. In V4.1 it reads with those of the sublayer before it, and the first
        one reads with `initial_gates`, [1, num_hc_gates] float32.
        """
        self._copies = copies
        self._reads_with_own_gates = initial_gates is None
        self._gates = None if initial_gates is None else initial_gates.expand(len(copies), -1)
        self._deferred_output: Tensor | ExpertOutputs | None = None

    def read(self, hc: HyperConnection, norm: RMSNorm, fp8_group_size: int = 0) -> LinearInput:
        """Returns a sublayer's normalized [num_tokens, hidden_size] input. `hc_pre` describes `fp8_group_size`."""
        self._copies, x, self._gates = hc_pre(
            self._copies, self._deferred_output, self._gates, hc, norm, self._reads_with_own_gates, fp8_group_size
        )
        self._deferred_output = None
        return x

    def write(self, output: Tensor | ExpertOutputs) -> None:
        """Adds the [num_tokens, hidden_size] output of the sublayer that read last."""
        self._deferred_output = output

    def get_gates(self) -> Tensor:
        """Returns the [num_tokens, num_hc_gates] float32 gates of the sublayer that read last."""
        assert self._gates is not None
        return self._gates

    def get_copies(self) -> Tensor:
        """Returns [num_tokens, hc_mult, hidden_size]. Between a write and the next read, this takes an extra pass."""
        if self._deferred_output is not None:
            self._copies = hc_post(self._copies, self._deferred_output, self.get_gates())
            self._deferred_output = None
        return self._copies

    def set_copies(self, copies: Tensor) -> None:
        """Replaces what `get_copies` has just returned."""
        assert self._deferred_output is None
        self._copies = copies

    def select_tokens(self, selection: TokenSelection) -> None:
        """Keeps only the rows of the given tokens."""
        self._gates = selection.apply(self.get_gates())
        self._copies = selection.apply(self.get_copies())

    def collapse(self, norm: RMSNorm) -> Tensor:
        """Collapses the copies with the last sublayer's pre gates, as V4.1's head does, and normalizes the result."""
        return hc_collapse(self.get_copies(), self.get_gates(), norm)


class AuxHiddenStates:
    """Collects the mean of the residual's copies at the layers that a drafter reads."""

    def __init__(self, layer_indices: Sequence[int], batch: Batch, copies: Tensor) -> None:
        self._layer_indices = layer_indices
        self._hidden_size = copies.shape[2]
        self.values = None  # [num_unsharded_tokens, len(layer_indices) * hidden_size]
        if layer_indices:
            self.values = copies.new_empty(len(batch.unsharded.token_ids), len(layer_indices) * self._hidden_size)

    def record(self, layer_idx: int, residual: Residual, batch: Batch) -> None:
        """Stores the mean wherever `layer_idx` is listed, which may be nowhere or more than once."""
        if self.values is None:
            return
        for aux_idx, aux_layer_idx in enumerate(self._layer_indices):
            if aux_layer_idx != layer_idx:
                continue
            out = self.values.narrow(1, aux_idx * self._hidden_size, self._hidden_size)
            copies = residual.get_copies()
            if batch.cp_info is None and batch.kept_tokens is None:
                hc_mean(copies, out)
            else:
                mean = hc_mean(copies, out.new_empty(len(copies), self._hidden_size))
                out.copy_(batch.restore_all_tokens(mean))
