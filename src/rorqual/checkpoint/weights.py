"""Hands a checkpoint's tensors to a model, on its device and in the forms that the operations take."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rorqual.checkpoint.manifest import FP4, FP8, TYPES, Manifest
from rorqual.checkpoint.random import random_tensor
from rorqual.checkpoint.shards import Shards
from rorqual.errors import CheckpointError
from rorqual.offload.experts.cache import CachedLayer, ExpertCache
from rorqual.ops.linear import (
    FP4_DEEPEST,
    HalfMatrix,
    Matrix,
    fp4_matrix,
    half_matrix,
    in_large_blocks,
    marked_if_wide,
    stacked,
)
from rorqual.ops.norm import Norm
from rorqual.parallel.mesh import Mesh

logger = logging.getLogger(__name__)

_RANDOM_TABLE_ROWS = 4093
_HIGHEST_FP4_EXPONENT = 160  # only a damaged file has more


class Weights:
    """`shards` is None if `read` makes up the values. Either way it returns only this rank's part."""

    def __init__(
        self,
        manifest: Manifest,
        read: Callable[[str], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        shards: Shards | None = None,
        mesh: Mesh | None = None,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        self.manifest = manifest
        self.read = read
        self.device = device
        self.dtype = dtype
        self.shards = shards
        self.mesh = mesh or Mesh()
        self.expert_cache = expert_cache
        self.halved: set[str] = set()  # weights held in float16

    def table(self, name: str) -> tuple[np.ndarray, torch.dtype]:
        """A matrix that stays in its file, as uint8 [rows, bytes], and its type. A random one has only a few rows."""
        spec = self.manifest[name]
        if self.shards is not None:
            return self.shards.map(name), TYPES[self.shards.headers[name].dtype]
        few = spec._replace(shape=(min(spec.shape[0], _RANDOM_TABLE_ROWS), spec.shape[1]))
        return random_tensor(name, few, 0, torch.device("cpu")).view(torch.uint8).numpy(), TYPES[spec.dtype]

    def tensor(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.read(name).to(self.device, dtype)

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight"), eps)

    def indices(self, name: str) -> Tensor:
        table, bound = self.read(name), self.manifest[name].bound
        if not table.is_meta and not 0 <= int(table.min()) <= int(table.max()) < bound:
            raise CheckpointError(f"{name} holds values outside 0 to {bound - 1}")
        return table.to(self.device, torch.int32)

    def matrix(self, *names: str, groups: int = 1) -> Matrix:
        """The rows of several matrices that take the same input, so that one product serves them all.

        It can be cut between them, and each into equal `groups`.
        """
        matrix, rows = self._stored_matrix(names), (self.manifest[f"{name}.weight"].held_shape[0] for name in names)
        merges = self.device.type != "cpu" and all(count % (128 * groups) == 0 for count in rows)
        return in_large_blocks(matrix) if merges else matrix

    def _stored_matrix(self, names: Sequence[str]) -> Matrix:
        stored = self._format(names)
        values = [self.read(f"{name}.weight").to(self.device) for name in names]
        if stored not in (FP8, FP4):
            return Matrix(_joined([part.to(self.dtype) for part in values]))
        packed = _joined([part.view(torch.uint8) for part in values])
        scales = [self.read(f"{name}.scale").to(self.device) for name in names]
        if stored == FP8:
            return Matrix(packed.view(torch.float8_e4m3fn), _joined([part.float() for part in scales]))
        return fp4_matrix(packed, _joined([part.view(torch.uint8) for part in scales]))

    def fastest_matrix(self, *names: str) -> Matrix | HalfMatrix:
        """For weights that only `linear` will see."""
        if self.dtype == torch.float32 and self.device.type == "cpu" and self._format(names) not in (FP8, FP4):
            half = half_matrix(_joined([self.read(f"{name}.weight") for name in names]))
            if half is not None:
                self.halved.update(f"{name}.weight" for name in names)
                return half
        return self.matrix(*names)

    def experts(self, layer: str, held: range, *kinds: Sequence[str]) -> tuple[list[Matrix], CachedLayer | None]:
        """For each kind, a stack with one `matrix` for each expert; or, with the cache's layer, for each slot."""
        names = [[[f"{layer}.experts.{expert}.{name}" for name in kind] for expert in held] for kind in kinds]
        for members in names:
            self._format([name for member in members for name in member])
        cached = self.expert_cache.layers.get(layer) if self.expert_cache else None
        if cached is None:
            stacks = [stacked(map(self._stored_matrix, members), len(held)) for members in names]
        else:
            experts = ([self._stored_matrix(member) for member in expert] for expert in zip(*names, strict=True))
            stacks = [marked_if_wide(stack, cached.filled) for stack in cached.fill(experts)]
        for stack, members in zip(stacks, names, strict=True):
            peaks = stack.peaks[cached.filled] if cached and stack.peaks is not None else stack.peaks
            if peaks is not None and not peaks.is_meta and int(peaks.max()) > _HIGHEST_FP4_EXPONENT:
                highest = f"2^{_HIGHEST_FP4_EXPONENT - 127}"
                raise CheckpointError(f"{members[0][0]} or one of its peers has a scale above {highest}")
            if stack.wide and self.device.type == "cuda":
                spread = f"a row of {members[0][0]} or of one of its peers has scales over 2^{FP4_DEEPEST} apart"
                logger.warning("Slower experts: %s, so they use 16-bit tensor cores", spread)
        return stacks, cached

    def _format(self, names: Sequence[str]) -> str:
        first, *others = (self.manifest[f"{name}.weight"].dtype for name in names)
        for name, other in zip(names[1:], others, strict=True):
            if other != first:
                raise CheckpointError(f"{names[0]} is {first} but {name} is {other}; they must have one format")
        return first


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
