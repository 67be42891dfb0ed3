"""Hands a checkpoint's tensors to a model, on its device and in the forms that the operations take."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rorqual.checkpoint.manifest import FP4, FP8, TORCH_DTYPES, Manifest
from rorqual.checkpoint.random import random_tensor
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.errors import CheckpointError
from rorqual.offload.experts.cache import CachedLayer, ExpertCache
from rorqual.ops.linear import (
    FP4_MAX_SCALE_SHIFT,
    CpuFp16Weight,
    LinearWeight,
    mark_wide_scales,
    merge_fp8_blocks,
    pack_cpu_fp16_weight,
    repack_fp4_weight,
    stack_weights,
)
from rorqual.ops.norm import RMSNorm
from rorqual.parallel.mesh import Mesh

logger = logging.getLogger(__name__)

_RANDOM_TABLE_ROWS = 4093
_MAX_FP4_EXPONENT = 160  # only a damaged file has more


class WeightLoader:
    """`shards` is None if `read` makes up the values. Either way it returns only this rank's part."""

    def __init__(
        self,
        manifest: Manifest,
        read: Callable[[str], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        shards: CheckpointReader | None = None,
        mesh: Mesh | None = None,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        self.manifest = manifest
        self.read_tensor = read
        self.device = device
        self.dtype = dtype
        self.reader = shards
        self.mesh = mesh or Mesh()
        self.expert_cache = expert_cache
        self.float16_weights: set[str] = set()  # weights held in float16

    def map_table(self, name: str) -> tuple[np.ndarray, torch.dtype]:
        """A matrix that stays in its file, as uint8 [rows, bytes], and its type. A random one has only a few rows."""
        spec = self.manifest[name]
        if self.reader is not None:
            return self.reader.map_bytes(name), TORCH_DTYPES[self.reader.headers[name].dtype]
        few = spec._replace(shape=(min(spec.shape[0], _RANDOM_TABLE_ROWS), spec.shape[1]))
        return random_tensor(name, few, 0, torch.device("cpu")).view(torch.uint8).numpy(), TORCH_DTYPES[spec.dtype]

    def load_tensor(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.read_tensor(name).to(self.device, dtype)

    def load_norm(self, name: str, eps: float) -> RMSNorm:
        return RMSNorm(self.load_tensor(f"{name}.weight"), eps)

    def load_indices(self, name: str) -> Tensor:
        table, bound = self.read_tensor(name), self.manifest[name].index_bound
        if not table.is_meta and not 0 <= int(table.min()) <= int(table.max()) < bound:
            raise CheckpointError(f"{name} holds values outside 0 to {bound - 1}")
        return table.to(self.device, torch.int32)

    def load_linear(self, *names: str, num_groups: int = 1) -> LinearWeight:
        """The rows of several matrices that take the same input, so that one product serves them all.

        It can be cut between them, and each into equal `groups`.
        """
        matrix, rows = self._load_as_stored(names), (self.manifest[f"{name}.weight"].local_shape[0] for name in names)
        merges = self.device.type != "cpu" and all(count % (128 * num_groups) == 0 for count in rows)
        return merge_fp8_blocks(matrix) if merges else matrix

    def _load_as_stored(self, names: Sequence[str]) -> LinearWeight:
        stored = self._get_common_dtype(names)
        values = [self.read_tensor(f"{name}.weight").to(self.device) for name in names]
        if stored not in (FP8, FP4):
            return LinearWeight(_concat([part.to(self.dtype) for part in values]))
        packed = _concat([part.view(torch.uint8) for part in values])
        scales = [self.read_tensor(f"{name}.scale").to(self.device) for name in names]
        if stored == FP8:
            return LinearWeight(packed.view(torch.float8_e4m3fn), _concat([part.float() for part in scales]))
        return repack_fp4_weight(packed, _concat([part.view(torch.uint8) for part in scales]))

    def load_prepacked_linear(self, *names: str) -> LinearWeight | CpuFp16Weight:
        """For weights that only `linear` will see."""
        if (
            self.dtype == torch.float32
            and self.device.type == "cpu"
            and self._get_common_dtype(names) not in (FP8, FP4)
        ):
            half = pack_cpu_fp16_weight(_concat([self.read_tensor(f"{name}.weight") for name in names]))
            if half is not None:
                self.float16_weights.update(f"{name}.weight" for name in names)
                return half
        return self.load_linear(*names)

    def load_experts(
        self, layer: str, held: range, *kinds: Sequence[str]
    ) -> tuple[list[LinearWeight], CachedLayer | None]:
        """For each kind, a stack with one `matrix` for each expert; or, with the cache's layer, for each slot."""
        names = [[[f"{layer}.experts.{expert}.{name}" for name in kind] for expert in held] for kind in kinds]
        for members in names:
            self._get_common_dtype([name for member in members for name in member])
        cached = self.expert_cache.layers.get(layer) if self.expert_cache else None
        if cached is None:
            stacks = [stack_weights(map(self._load_as_stored, members), len(held)) for members in names]
        else:
            experts = ([self._load_as_stored(member) for member in expert] for expert in zip(*names, strict=True))
            stacks = [mark_wide_scales(stack, cached.loaded_slots) for stack in cached.load_experts(experts)]
        for stack, members in zip(stacks, names, strict=True):
            peaks = (
                stack.row_max_exponents[cached.loaded_slots]
                if cached and stack.row_max_exponents is not None
                else stack.row_max_exponents
            )
            if peaks is not None and not peaks.is_meta and int(peaks.max()) > _MAX_FP4_EXPONENT:
                highest = f"2^{_MAX_FP4_EXPONENT - 127}"
                raise CheckpointError(f"{members[0][0]} or one of its peers has a scale above {highest}")
            if stack.has_wide_scales and self.device.type == "cuda":
                spread = (
                    f"a row of {members[0][0]} or of one of its peers has scales over 2^{FP4_MAX_SCALE_SHIFT} apart"
                )
                logger.warning("Slower experts: %s, so they use 16-bit tensor cores", spread)
        return stacks, cached

    def _get_common_dtype(self, names: Sequence[str]) -> str:
        first, *others = (self.manifest[f"{name}.weight"].dtype for name in names)
        for name, other in zip(names[1:], others, strict=True):
            if other != first:
                raise CheckpointError(f"{names[0]} is {first} but {name} is {other}; they must have one format")
        return first


def _concat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
