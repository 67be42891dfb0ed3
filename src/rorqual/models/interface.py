"""What the engine asks of a model family."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import msgspec
import numpy as np
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.manifest import Manifest, TensorHeader, TensorSpec
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import EngineConfig, SpeculativeConfig
from rorqual.errors import CheckpointError, ConfigError
from rorqual.kv_cache.layout import CacheSpecs, KVCacheLayout
from rorqual.parallel.rank import ParallelRank

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
NumLayers = Annotated[int, msgspec.Meta(ge=1, le=1024)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

T = TypeVar("T")
DraftSampler = Callable[[Tensor, int], Tensor]  # logits [n, vocabulary] and the depth of the draft -> int32 [n]


class HostEmbedding(Protocol):
    """Tables that stay on the host. Which of their rows a token needs depends on the last few token ids alone."""

    history_len: int  # earlier tokens that matter
    bytes_per_token: int

    def __call__(self, grams: np.ndarray, out: np.ndarray) -> None:
        """[T, 1 + history] ids, newest first, -1 before the start -> uint8 [T, token_bytes], for `Batch.fetched`."""

    def close(self) -> None:
        """Ends its threads."""


class ModelOutput(NamedTuple):
    """By token."""

    hidden_states: Tensor
    aux_hidden_states: Sequence[Tensor] = ()  # the mean of the residual streams at some layers


class Model(Protocol):
    @property
    def host_embedding(self) -> HostEmbedding | None: ...

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> ModelOutput:
        """Updates the cache and returns the whole batch's final states, where needed. It never waits for a GPU."""

    def compute_logits(self, states: Tensor) -> Tensor:
        """float32 [n, vocabulary], for some rows of the states that `forward` returned."""


class Drafter(Protocol):
    """Its state is addressed by position, like the model's, so a rejected draft needs no undoing."""

    @property
    def aux_hidden_layers(self) -> Sequence[int]:
        """The layers whose streams it wants."""

    def observe(self, hidden: ModelOutput, batch: Batch) -> None:
        """Caches what it needs of the tokens that the model has just run."""

    def propose(self, states: Tensor, batch: Batch, draw: DraftSampler) -> Tensor:
        """int32 [n, drafts], which may end in NO_TOKEN.

        The batch holds the token that each sequence has just sampled, from `states`.
        """


class DrafterShape(NamedTuple):
    """Of the drafter that comes with a checkpoint."""

    method: str
    num_layers: int  # layers, each with a window of its own
    max_drafts: int
    tokens_per_pass: int  # that it runs at once for a sequence
    aux_hidden_size: int


class Architecture(Protocol):
    """A checked config.json. All but `build` is arithmetic."""

    default_block_size: ClassVar[int]
    has_window_rings: ClassVar[bool]
    vocab_size: int
    num_hidden_layers: int
    max_position_embeddings: int

    @property
    def is_quantized(self) -> bool: ...

    @property
    def block_size_multiple(self) -> int:
        """Pages span a multiple of this many tokens."""

    @property
    def decoder_reach(self) -> int:
        """How far before a needed token its last layers must run. 0 if they cannot skip any."""

    @property
    def bounded_replay_len(self) -> int:
        """Tokens that bounded replay runs again. 0 if the model has no such mode."""

    @property
    def drafter_shape(self) -> DrafterShape | None: ...

    def build_manifest(self, headers: Mapping[str, TensorHeader], with_drafter: bool = False) -> Manifest:
        """Where there are headers, each weight is taken in the format in which it is stored."""

    def compute_file_fingerprints(self, folder: Path) -> dict[str, str]:
        """Of the files, besides the config and the shards, that the logits depend on. Raises if one is unfit."""

    def cache_specs(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> CacheSpecs: ...

    def scratch_bytes_per_token(self, float_bytes: int) -> int:
        """An upper bound on the bytes of activations that are alive at once."""

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        """The fewest tokens to a key, and a key's width."""

    def build_parallel_rank(self, config: EngineConfig, rank: int) -> ParallelRank:
        """Decides between whole and sliced experts, if the user has not. `divided` does not change the answer."""

    def shard_config(self, place: ParallelRank) -> Self:
        """With one rank's heads. Raises ConfigError if the ranks do not divide the model."""

    def shard_tensor(self, name: str, spec: TensorSpec, place: ParallelRank) -> TensorSpec:
        """What a rank loads of a tensor of the undivided model."""

    def check_kernel_support(self) -> None:
        """Raises ConfigError if only the CPU path can run these shapes."""

    def build_model(self, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool = False) -> Model: ...

    def build_drafter(
        self, model: Any, weights: WeightLoader, layout: KVCacheLayout, speculation: SpeculativeConfig
    ) -> Drafter:
        """The checkpoint's own, for what `build` returned."""


def parse_config(raw: Mapping[str, Any], kind: type[T]) -> T:
    """A null counts as absent, and 1.0 as 1, since some tools save every number as a float."""
    given = {key: value for key, value in raw.items() if value is not None}
    given |= {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, CheckpointError):
            raise error.__cause__ from None
        raise CheckpointError(f"config.json is invalid: {error}") from None


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckpointError(f"config.json is not supported: {complaint}")


def require_divisible(ranks: str, count: int, **sizes: int) -> None:
    for key, size in sizes.items():
        if size % count:
            raise ConfigError(f"{ranks} is {count}, which does not divide the model's {key} of {size}")
