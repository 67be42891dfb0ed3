"""What the engine asks of a model family."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

import msgspec
import numpy as np
from torch import Tensor

from rorqual.cache.layout import Layout, State
from rorqual.checkpoint.manifest import Header, Manifest
from rorqual.checkpoint.weights import Weights
from rorqual.errors import CheckpointError
from rorqual.ops.batch import Batch

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
Layers = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

T = TypeVar("T")


class Lookup(Protocol):
    """Tables that stay on the host. Which of their rows a token needs depends on the last few token ids alone."""

    history: int  # earlier tokens that matter
    token_bytes: int

    def __call__(self, grams: np.ndarray, out: np.ndarray) -> None:
        """[T, 1 + history] ids, newest first, -1 before the start -> uint8 [T, token_bytes], for `Batch.fetched`."""


class Model(Protocol):
    @property
    def lookup(self) -> Lookup | None: ...

    def forward(self, batch: Batch) -> Tensor:
        """Updates the cache and returns each token's final state, where it is needed. It never waits for a GPU."""

    def logits(self, states: Tensor) -> Tensor:
        """float32 [n, vocabulary], for some rows of what `forward` returned."""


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

    def draft_windows(self, method: str) -> int | None:
        """How many blocks the checkpoint's drafter of this kind has, if there is one."""

    def manifest(self, headers: Mapping[str, Header]) -> Manifest:
        """Where there are headers, each weight is taken in the format in which it is stored."""

    def state(self, float_bytes: int, window_multiple: int, draft_windows: int = 0) -> State: ...

    def scratch_per_token(self, float_bytes: int) -> int:
        """An upper bound on the bytes of activations that are alive at once."""

    def workspace_floats(self, max_tokens: int, max_length: int) -> int: ...

    def check_kernels(self) -> None:
        """Raises ConfigError if only the CPU path can run these shapes."""

    def build(self, weights: Weights, layout: Layout, bounded_replay: bool = False) -> Model: ...


def parse(raw: Mapping[str, Any], kind: type[T]) -> T:
    """A null counts as absent. Lax typing lets 4096.0 be a size."""
    try:
        return msgspec.convert({key: value for key, value in raw.items() if value is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, CheckpointError):
            raise error.__cause__ from None
        raise CheckpointError(f"config.json is invalid: {error}") from None


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckpointError(f"config.json is not supported: {complaint}")
