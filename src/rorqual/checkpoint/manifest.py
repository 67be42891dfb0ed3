"""The tensors that a model expects, and the check of a checkpoint's headers against them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from rorqual.errors import CheckpointError
from rorqual.ops.common.formats import FP4_GROUP_SIZE
from rorqual.ops.linear import FP4_TILE_SIZE
from rorqual.parallel.rank import Shard

FLOAT_DTYPES = ("BF16", "F16", "F32")
FP8, FP4, E8M0 = "F8_E4M3", "I8", "F8_E8M0"  # safetensors' names; FP4 is stored two to a byte
TORCH_DTYPES = {
    **dict(zip(FLOAT_DTYPES, (torch.bfloat16, torch.float16, torch.float32), strict=True)),
    FP8: torch.float8_e4m3fn,
    FP4: torch.int8,
    E8M0: torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
RANDOM_FP8_STD = 64.0
_RANDOM_FP4_STD = 2.93  # of uniformly drawn codes


class TensorSpec(NamedTuple):
    dtype: str  # as released
    shape: tuple[int, ...]
    mean: float = 0.0  # of random values; a random scale is its mean
    std: float = 0.0
    index_bound: int = 0  # an integer tensor holds indices below this
    is_loaded: bool = True  # otherwise it stays on disk, and may be absent
    is_mapped: bool = False  # it is read from its file while serving, a few rows at a time
    shard: tuple[int, Shard] = 0, Shard()  # along this axis, a rank holds this part
    must_be_nonzero: bool = False  # no working model has only zeros here

    @property
    def local_shape(self) -> tuple[int, ...]:
        axis, part = self.shard
        return tuple(size // part.num_ranks if at == axis else size for at, size in enumerate(self.shape))

    @property
    def local_bytes(self) -> int:
        return math.prod(self.local_shape) * TORCH_DTYPES[self.dtype].itemsize


class TensorHeader(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int = 0  # of its first byte in the file
    num_bytes: int = 0


Manifest = dict[str, TensorSpec]


def norm_spec(width: int) -> TensorSpec:
    return TensorSpec("BF16", (width,), mean=1.0, std=0.05, must_be_nonzero=True)


def linear_specs(name: str, rows: int, columns: int, dtype: str = "BF16", block: int = 0) -> Manifest:
    """Random values keep the size of the activations that pass through."""
    spread = columns**-0.5
    if dtype not in (FP8, FP4):
        return {f"{name}.weight": TensorSpec("BF16", (rows, columns), std=spread)}
    if rows % block or columns % block:
        raise CheckpointError(f"{name} is quantised, so its shape [{rows}, {columns}] must be multiples of {block}")
    if dtype == FP8:
        shape, scales, unit = (rows, columns), (rows // block, columns // block), RANDOM_FP8_STD
    else:
        shape, scales, unit = (rows, columns // 2), (rows, columns // FP4_GROUP_SIZE), _RANDOM_FP4_STD
    scale = 2.0 ** round(math.log2(spread / unit))
    return {f"{name}.weight": TensorSpec(dtype, shape), f"{name}.scale": TensorSpec(E8M0, scales, mean=scale)}


def count_resident_bytes(manifest: Manifest, float_bytes: int) -> int:
    """Of the loaded tensors with their padding, when plain weights take `float_bytes` a value."""
    loaded = [spec for spec in manifest.values() if spec.is_loaded and not spec.is_mapped]
    stored = sum(spec.local_bytes * float_bytes // 2 if spec.dtype == "BF16" else spec.local_bytes for spec in loaded)
    return stored + sum(_count_fp4_padding_bytes(spec) for spec in loaded if spec.dtype == FP4)


def _count_fp4_padding_bytes(spec: TensorSpec) -> int:
    """What `fp4_matrix` adds to a weight and its scales."""
    rows, row_bytes = spec.local_shape
    channels = -2 * row_bytes % FP4_TILE_SIZE
    return rows * (channels // 2 + channels // FP4_GROUP_SIZE)


def check_names(manifest: Manifest, headers: Mapping[str, TensorHeader]) -> None:
    """An unknown tensor is an error too: it means maths that this engine would leave out."""
    missing = [name for name, spec in manifest.items() if spec.is_loaded and name not in headers]
    if missing:
        raise CheckpointError(f"the checkpoint lacks {_summarize_names(missing)}, which config.json calls for")
    unknown = [name for name in headers if name not in manifest]
    if unknown:
        raise CheckpointError(f"the checkpoint holds {_summarize_names(unknown)}, for which config.json has no place")


def check_headers(manifest: Manifest, headers: Mapping[str, TensorHeader]) -> None:
    check_names(manifest, headers)
    for name, header in headers.items():
        spec = manifest[name]
        if header.dtype not in _get_accepted_dtypes(name, spec, manifest):
            raise CheckpointError(f"{name} in {header.file} has type {header.dtype}; expected {spec.dtype}")
        if header.shape != spec.shape:
            shapes = f"shape {list(header.shape)}, but config.json calls for {list(spec.shape)}"
            raise CheckpointError(f"{name} in {header.file} has {shapes}")


def _get_accepted_dtypes(name: str, spec: TensorSpec, manifest: Manifest) -> tuple[str, ...]:
    if spec.dtype == E8M0:
        weight = manifest.get(name.removesuffix("scale") + "weight", spec)
        return (E8M0, "U8") if weight.dtype == FP4 or spec.is_mapped else (E8M0, "F32")
    return (
        FLOAT_DTYPES
        if spec.dtype in FLOAT_DTYPES
        else {FP4: (FP4, "U8"), "I64": ("I64", "I32")}.get(spec.dtype, (spec.dtype,))
    )


def _summarize_names(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
