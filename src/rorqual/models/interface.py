"""What the engine asks of a model family."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import msgspec
import numpy as np
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.manifest import Header, Manifest, Spec
from rorqual.checkpoint.weights import Weights
from rorqual.config import EngineConfig, Speculation
from rorqual.errors import CheckpointError, ConfigError
from rorqual.kv_cache.layout import Layout, State
from rorqual.parallel.rank import Place

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
Layers = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

T = TypeVar("T")
Draw = Callable[[Tensor, int], Tensor]  # logits [n, vocabulary] and the depth of the draft -> int32 [n]


class Lookup(Protocol):
    """Tables that stay on the host. Which of their rows a token needs depends on the last few token ids alone."""

    history: int  # earlier tokens that matter
    token_bytes: int

    def __call__(self, grams: np.ndarray, out: np.ndarray) -> None:
        """[T, 1 + history] ids, newest first, -1 before the start -> uint8 [T, token_bytes], for `Batch.fetched`."""

    def close(self) -> None:
        """Ends its threads."""


class Hidden(NamedTuple):
    """By token."""

    states: Tensor
    taps: Sequence[Tensor] = ()  # the mean of the residual streams at some layers


class Model(Protocol):
    @property
    def lookup(self) -> Lookup | None: ...

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> Hidden:
        """Updates the cache and returns the whole batch's final states, where needed. It never waits for a GPU."""

    def logits(self, states: Tensor) -> Tensor:
        """float32 [n, vocabulary], for some rows of the states that `forward` returned."""


class Drafter(Protocol):
    """Its state is addressed by position, like the model's, so a rejected draft needs no undoing."""

    @property
    def taps(self) -> Sequence[int]:
        """The layers whose streams it wants."""

    def observe(self, hidden: Hidden, batch: Batch) -> None:
        """Caches what it needs of the tokens that the model has just run."""

    def propose(self, states: Tensor, batch: Batch, draw: Draw) -> Tensor:
        """int32 [n, drafts], which may end in NO_TOKEN.

        The batch holds the token that each sequence has just sampled, from `states`.
        """


class DrafterShape(NamedTuple):
    """Of the drafter that comes with a checkpoint."""

    method: str
    blocks: int  # layers, each with a window of its own
    most_drafts: int
    rows: int  # that it runs at once for a sequence
    tap_width: int


class Architecture(Protocol):
    """A checked config.json. All but `build` is arithmetic."""

    default_block_size: ClassVar[int]
    has_window_rings: ClassVar[bool]
    vocab_size: int
    num_hidden_layers: int
    max_position_embeddings: int

    @property
    def quantized(self) -> bool: ...

    @property
    def block_multiple(self) -> int:
        """Pages span a multiple of this many tokens."""

    @property
    def decoder_reach(self) -> int:
        """How far before a needed token its last layers must run. 0 if they cannot skip any."""

    @property
    def replay_window(self) -> int:
        """Tokens that bounded replay runs again. 0 if the model has no such mode."""

    @property
    def drafter_shape(self) -> DrafterShape | None: ...

    def manifest(self, headers: Mapping[str, Header], drafter: bool = False) -> Manifest:
        """Where there are headers, each weight is taken in the format in which it is stored."""

    def file_fingerprints(self, folder: Path) -> dict[str, str]:
        """Of the files, besides the config and the shards, that the logits depend on. Raises if one is unfit."""

    def state(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> State: ...

    def scratch_per_token(self, float_bytes: int) -> int:
        """An upper bound on the bytes of activations that are alive at once."""

    @property
    def indexer_shape(self) -> tuple[int, int] | None:
        """The fewest tokens to a key, and a key's width."""

    def place(self, config: EngineConfig, rank: int) -> Place:
        """Decides between whole and sliced experts, if the user has not. `divided` does not change the answer."""

    def divided(self, place: Place) -> Self:
        """With one rank's heads. Raises ConfigError if the ranks do not divide the model."""

    def share(self, name: str, spec: Spec, place: Place) -> Spec:
        """What a rank loads of a tensor of the undivided model."""

    def check_kernels(self) -> None:
        """Raises ConfigError if only the CPU path can run these shapes."""

    def build(self, weights: Weights, layout: Layout, bounded_replay: bool = False) -> Model: ...

    def build_drafter(self, model: Any, weights: Weights, layout: Layout, speculation: Speculation) -> Drafter:
        """The checkpoint's own, for what `build` returned."""


def parse(raw: Mapping[str, Any], kind: type[T]) -> T:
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


def require_division(ranks: str, count: int, **sizes: int) -> None:
    for key, size in sizes.items():
        if size % count:
            raise ConfigError(f"{ranks} is {count}, which does not divide the model's {key} of {size}")
