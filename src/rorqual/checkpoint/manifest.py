"""The tensors that a model expects, and the check of a checkpoint's headers against them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from rorqual.errors import CheckpointError
from rorqual.ops.common.formats import FP4_GROUP
from rorqual.ops.linear import FP4_TILE
from rorqual.parallel.rank import Part

FLOATS = ("BF16", "F16", "F32")
FP8, FP4, SCALE = "F8_E4M3", "I8", "F8_E8M0"  # safetensors' names; FP4 is stored two to a byte
TYPES = {
    **dict(zip(FLOATS, (torch.bfloat16, torch.float16, torch.float32), strict=True)),
    FP8: torch.float8_e4m3fn,
    FP4: torch.int8,
    SCALE: torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
RANDOM_FP8_SPREAD = 64.0
_RANDOM_FP4_SPREAD = 2.93  # of uniformly drawn codes


class Spec(NamedTuple):
    dtype: str  # as released
    shape: tuple[int, ...]
    mean: float = 0.0  # of random values; a random scale is its mean
    spread: float = 0.0
    bound: int = 0  # an integer tensor holds indices below this
    loaded: bool = True  # otherwise it stays on disk, and may be absent
    mapped: bool = False  # it is read from its file while serving, a few rows at a time
    cut: tuple[int, Part] = 0, Part()  # along this axis, a rank holds this part
    nonzero: bool = False  # no working model has only zeros here

    @property
    def held_shape(self) -> tuple[int, ...]:
        axis, part = self.cut
        return tuple(size // part.of if at == axis else size for at, size in enumerate(self.shape))

    @property
    def bytes(self) -> int:
        return math.prod(self.held_shape) * TYPES[self.dtype].itemsize


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int = 0  # of its first byte in the file
    bytes: int = 0


Manifest = dict[str, Spec]


def norm_spec(width: int) -> Spec:
    return Spec("BF16", (width,), mean=1.0, spread=0.05, nonzero=True)


def matrix_specs(name: str, rows: int, columns: int, dtype: str = "BF16", block: int = 0) -> Manifest:
    """Random values keep the size of the activations that pass through."""
    spread = columns**-0.5
    if dtype not in (FP8, FP4):
        return {f"{name}.weight": Spec("BF16", (rows, columns), spread=spread)}
    if rows % block or columns % block:
        raise CheckpointError(f"{name} is quantised, so its shape [{rows}, {columns}] must be multiples of {block}")
    if dtype == FP8:
        shape, scales, unit = (rows, columns), (rows // block, columns // block), RANDOM_FP8_SPREAD
    else:
        shape, scales, unit = (rows, columns // 2), (rows, columns // FP4_GROUP), _RANDOM_FP4_SPREAD
    scale = 2.0 ** round(math.log2(spread / unit))
    return {f"{name}.weight": Spec(dtype, shape), f"{name}.scale": Spec(SCALE, scales, mean=scale)}


def resident_bytes(manifest: Manifest, float_bytes: int) -> int:
    """Of the loaded tensors with their padding, when plain weights take `float_bytes` a value."""
    loaded = [spec for spec in manifest.values() if spec.loaded and not spec.mapped]
    stored = sum(spec.bytes * float_bytes // 2 if spec.dtype == "BF16" else spec.bytes for spec in loaded)
    return stored + sum(_fp4_padding_bytes(spec) for spec in loaded if spec.dtype == FP4)


def _fp4_padding_bytes(spec: Spec) -> int:
    """What `fp4_matrix` adds to a weight and its scales."""
    rows, row_bytes = spec.held_shape
    channels = -2 * row_bytes % FP4_TILE
    return rows * (channels // 2 + channels // FP4_GROUP)


def check_names(manifest: Manifest, headers: Mapping[str, Header]) -> None:
    """An unknown tensor is an error too: it means maths that this engine would leave out."""
    missing = [name for name, spec in manifest.items() if spec.loaded and name not in headers]
    if missing:
        raise CheckpointError(f"the checkpoint lacks {_first_of(missing)}, which config.json calls for")
    unknown = [name for name in headers if name not in manifest]
    if unknown:
        raise CheckpointError(f"the checkpoint holds {_first_of(unknown)}, for which config.json has no place")


def check_headers(manifest: Manifest, headers: Mapping[str, Header]) -> None:
    check_names(manifest, headers)
    for name, header in headers.items():
        spec = manifest[name]
        if header.dtype not in _accepted(name, spec, manifest):
            raise CheckpointError(f"{name} in {header.file} has type {header.dtype}; expected {spec.dtype}")
        if header.shape != spec.shape:
            shapes = f"shape {list(header.shape)}, but config.json calls for {list(spec.shape)}"
            raise CheckpointError(f"{name} in {header.file} has {shapes}")


def _accepted(name: str, spec: Spec, manifest: Manifest) -> tuple[str, ...]:
    if spec.dtype == SCALE:
        weight = manifest.get(name.removesuffix("scale") + "weight", spec)
        return (SCALE, "U8") if weight.dtype == FP4 or spec.mapped else (SCALE, "F32")
    return FLOATS if spec.dtype in FLOATS else {FP4: (FP4, "U8"), "I64": ("I64", "I32")}.get(spec.dtype, (spec.dtype,))


def _first_of(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
