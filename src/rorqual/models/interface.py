"""The protocols through which the engine uses a model family: `Architecture`, `Model` and `Drafter`."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.manifest import Manifest, TensorHeader, TensorSpec
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import EngineConfig, SpeculativeConfig
from rorqual.kv_cache.layout import CacheSpecs, KVCacheLayout
from rorqual.models.drafters.context import DraftContext
from rorqual.parallel.rank import ParallelRank

T = TypeVar("T")


class HostEmbedding(Protocol):
    """Embedding tables that stay on the host. The rows that a token needs depend only on the last few token ids."""

    history_len: int  # How many tokens before a token affect its rows.
    bytes_per_token: int
    num_layers: int  # The number of layers that have a table.
    is_cold: bool  # Whether the last gather had to read many of its rows from a disk.

    def iter_gather(self, ngrams: np.ndarray, out: np.ndarray) -> Iterator[int]:
        """Gathers each token's rows into `out`, [num_tokens, bytes_per_token] uint8, for `Batch.engram_rows`.

        It yields 0 when the first layer's rows are written, and so on. Two threads may gather at once.
        `ngrams` is [num_tokens, 1 + history_len] integer token ids, newest first, with -1 before a sequence's start.
        """

    def close(self) -> None:
        """Stops the threads that gather rows."""


class ModelOutput(NamedTuple):
    """The result of a forward pass, with a row for every token of the unsharded batch."""

    # [num_tokens, ...], the input of `compute_logits`. The other dimensions depend on the family.
    hidden_states: Tensor
    # [num_tokens, num_aux_layers * hidden_size], the mean of the residual's copies at the layers that a drafter reads.
    aux_hidden_states: Tensor | None = None


# A forward pass that pauses between layers. Each `next` launches one layer, and the last one returns the output.
ForwardPass = Generator[None, None, ModelOutput]


def run_to_end(forward_pass: Generator[None, None, T]) -> T:
    """Runs the remaining layers of a forward pass."""
    while True:
        try:
            next(forward_pass)
        except StopIteration as stop:
            output: T = stop.value
            return output


class Model(Protocol):
    """One rank's shard of a model, with its weights loaded."""

    @property
    def host_embedding(self) -> HostEmbedding | None:
        """The tables whose rows the host must gather before each forward pass, if the model has any."""

    def iter_forward(self, batch: Batch, aux_hidden_layers: Sequence[int] = ()) -> ForwardPass:
        """Runs the layers and updates the KV cache, without ever waiting for the GPU.

        It pauses between layers, and other steps may run during a pause. A token's hidden states are valid only if its
        position is at least its `batch.needed_from`.
        """

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Maps some rows of `ModelOutput.hidden_states` to [num_rows, vocab_size] float32 logits."""


class Drafter(Protocol):
    """Proposes tokens for speculative decoding.

    Like the model, it addresses its cache by position, so nothing has to be undone when a draft is rejected.
    """

    @property
    def aux_hidden_layers(self) -> Sequence[int]:
        """The model's layers whose hidden states `observe` needs."""

    @property
    def needs_next_token(self) -> bool:
        """Whether a position's cache record depends on the token after it.

        `propose` then completes the last record, so it is called after every sampling, even for no drafts.
        """

    def observe(self, output: ModelOutput, batch: Batch) -> None:
        """Updates the drafter's cache with the tokens that the model has just run."""

    def propose(self, hidden_states: Tensor, context: DraftContext) -> Tensor:
        """Returns the drafts as [num_seqs, num_drafts] int32. A shorter row is padded with `NO_TOKEN`.

        `hidden_states` holds the row of the model's output from which each sequence has just sampled.
        """


class DrafterShape(NamedTuple):
    """The sizes of the drafter that comes with a checkpoint, from which its cache and memory are planned."""

    method: str  # Its name in `speculative_config`.
    num_layers: int  # Each layer has its own sliding window.
    max_drafts: int  # The largest `num_speculative_tokens` that it supports.
    tokens_per_pass: int  # How many tokens of each sequence go through its layers at once.
    aux_hidden_size: int  # The total width of the auxiliary hidden states that it reads.


class Architecture(Protocol):
    """A validated config.json, which describes a model's tensors, cache and memory before any weight is read.

    Only `build_model` and `build_drafter` touch a device. Wherever a method takes `float_bytes`, it is the size of the
    dtype in which the model computes.
    """

    default_block_size: ClassVar[int]  # The tokens per page of the KV cache, unless the user sets `block_size`.
    has_window_rings: ClassVar[bool]  # Whether sliding windows are cached in rings, apart from the growing cache.
    vocab_size: int
    num_hidden_layers: int
    max_position_embeddings: int

    @property
    def is_quantized(self) -> bool: ...

    @property
    def block_size_multiple(self) -> int:
        """The number of tokens that `block_size` must be a multiple of."""

    @property
    def decoder_reach(self) -> int:
        """The number of tokens that the model's last layers must run before the first token whose output is needed.

        Only V4.1 lets earlier tokens skip those layers, which are its decoder. For other models this is 0.
        """

    @property
    def bounded_replay_len(self) -> int:
        """The number of cached tokens that bounded replay runs again, or 0 if the model has no such mode."""

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        """The smallest compress ratio of any indexer and the size of its keys, or None if there is no indexer."""

    @property
    def drafter_shape(self) -> DrafterShape | None:
        """The sizes of the checkpoint's own drafter, or None if it has none."""

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        """Lists the checkpoint's tensors. Those of the drafter are loaded only if `with_drafter` is set.

        A weight that is in `headers` keeps the format in which it is stored. Any other has its released format.
        """

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        """Returns a fingerprint of each file that affects the logits, other than config.json and the weights.

        It raises CheckpointError if such a file is missing or does not fit the model.
        """

    def cache_specs(self, float_bytes: int, window_multiple: int, num_draft_layers: int = 0) -> CacheSpecs:
        """Declares what the model caches for each sequence, by the name of its region in the KV cache.

        The length of a sliding window's ring is a multiple of `window_multiple`. Each draft layer adds one such ring.
        """

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        """Returns an upper bound on the activations that one token of a step holds at any time."""

    def build_parallel_rank(self, config: EngineConfig, rank: int) -> ParallelRank:
        """Returns a rank's index in each parallel group, and decides on expert parallelism if the user has not.

        An architecture that `shard_config` returned gives the same answer.
        """

    def shard_config(self, parallel_rank: ParallelRank) -> Self:
        """Returns a copy with one rank's number of heads. Raises ConfigError if the ranks do not divide a size."""

    def shard_tensor(self, name: str, spec: TensorSpec, parallel_rank: ParallelRank) -> TensorSpec:
        """Returns the spec with the shard that a rank loads. It must be called on the unsharded architecture."""

    def check_kernel_support(self) -> None:
        """Raises ConfigError if the GPU kernels do not support these sizes, so that only a CPU can run the model."""

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model:
        """Loads the model's weights."""

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        """Loads the checkpoint's own drafter, for the model that `build_model` returned."""
