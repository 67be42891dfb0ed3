"""The manifest, which lists the tensors that a model expects, and the check of a checkpoint's headers against it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from rorqual.errors import CheckpointError
from rorqual.ops.common.formats import FP4_GROUP_SIZE
from rorqual.ops.linear import FP4_TILE_SIZE
from rorqual.parallel.rank import Shard

# In this package a dtype is a string, under the name that safetensors gives it.
FLOAT_DTYPES = ("BF16", "F16", "F32")
FP8 = "F8_E4M3"
FP4 = "I8"  # Checkpoints store two FP4 values in each int8.
E8M0 = "F8_E8M0"  # A quantization scale that is a power of two.
TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    FP8: torch.float8_e4m3fn,
    FP4: torch.int8,
    E8M0: torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
E8M0_BIAS = 127  # An E8M0 byte b stands for 2^(b - 127).

# These are the standard deviations of random quantized weights, before their scales are applied.
RANDOM_FP8_STD = 64.0
_RANDOM_FP4_STD = 2.93  # It follows from drawing the 16 codes uniformly.


class TensorSpec(NamedTuple):
    """One tensor that a model expects: its dtype and shape, how a rank loads it, and how to generate a random one."""

    dtype: str  # The dtype in the released checkpoint.
    shape: tuple[int, ...]  # The stored shape, before sharding.
    mean: float = 0.0  # The mean of random values. Every random E8M0 scale equals it.
    std: float = 0.0  # The standard deviation of random values.
    index_bound: int = 0  # If it is not 0, the tensor holds indices below it.
    is_loaded: bool = True  # Otherwise the tensor stays on disk, and may be absent.
    is_mapped: bool = False  # The tensor is memory-mapped, and read a few rows at a time while serving.
    shard_dim: int = 0
    shard: Shard = Shard()  # Which of the equal slices along `shard_dim` this rank holds.
    must_be_nonzero: bool = False  # No working model has only zeros in this tensor.

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard."""
        num_shards = self.shard.num_ranks
        return tuple(size // num_shards if dim == self.shard_dim else size for dim, size in enumerate(self.shape))

    @property
    def local_bytes(self) -> int:
        """The size of this rank's shard, in the released dtype."""
        return math.prod(self.local_shape) * TORCH_DTYPES[self.dtype].itemsize


class TensorHeader(NamedTuple):
    """One tensor's entry in the header of a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    file: str  # The file's name, without its folder.
    offset: int = 0  # The position of the tensor's first byte in the file.
    num_bytes: int = 0


Manifest = dict[str, TensorSpec]


def get_scale_name(weight_name: str) -> str:
    """Maps `X.weight` to `X.scale`, which holds its quantization scales."""
    return weight_name.removesuffix("weight") + "scale"


def get_weight_name(scale_name: str) -> str:
    """Maps `X.scale` to `X.weight`, the quantized weight that it scales."""
    return scale_name.removesuffix("scale") + "weight"


def norm_spec(size: int) -> TensorSpec:
    """Returns the spec of an RMS norm's weight."""
    return TensorSpec("BF16", (size,), mean=1.0, std=0.05, must_be_nonzero=True)


def linear_specs(name: str, out_features: int, in_features: int, dtype: str = "BF16", block_size: int = 0) -> Manifest:
    """Returns the specs of a linear layer's weight and, if `dtype` is FP8 or FP4, of its scales.

    Both sizes of a quantized weight must be multiples of `block_size`, the side of an FP8 quantization block. Random
    weights are scaled so that the layer's outputs have about the magnitude of its inputs.
    """
    std = in_features**-0.5
    if dtype not in (FP8, FP4):
        return {f"{name}.weight": TensorSpec("BF16", (out_features, in_features), std=std)}
    if out_features % block_size or in_features % block_size:
        raise CheckpointError(
            f"{name} is quantized, so its shape [{out_features}, {in_features}] must be multiples of {block_size}"
        )

    if dtype == FP8:
        weight_shape = (out_features, in_features)
        scale_shape = (out_features // block_size, in_features // block_size)
        unscaled_std = RANDOM_FP8_STD
    else:
        weight_shape = (out_features, in_features // 2)
        scale_shape = (out_features, in_features // FP4_GROUP_SIZE)
        unscaled_std = _RANDOM_FP4_STD
    scale = 2.0 ** round(math.log2(std / unscaled_std))
    return {
        f"{name}.weight": TensorSpec(dtype, weight_shape),
        f"{name}.scale": TensorSpec(E8M0, scale_shape, mean=scale),
    }


def count_resident_bytes(manifest: Manifest, float_bytes: int) -> int:
    """Returns the memory that the loaded tensors take, if BF16 weights are held in a dtype of `float_bytes` bytes."""
    total_bytes = 0
    for spec in manifest.values():
        if not spec.is_loaded or spec.is_mapped:
            continue
        if spec.dtype == "BF16":
            total_bytes += math.prod(spec.local_shape) * float_bytes
        else:
            total_bytes += spec.local_bytes
        if spec.dtype == FP4:
            total_bytes += _count_fp4_padding_bytes(spec)
    return total_bytes


def _count_fp4_padding_bytes(spec: TensorSpec) -> int:
    """Returns the padding that `repack_fp4_weight` adds to a weight and its scales."""
    out_features, row_bytes = spec.local_shape
    in_features = 2 * row_bytes
    num_padding_channels = -in_features % FP4_TILE_SIZE
    return out_features * (num_padding_channels // 2 + num_padding_channels // FP4_GROUP_SIZE)


def check_names(manifest: Manifest, headers: Mapping[str, TensorHeader]) -> None:
    """Raises CheckpointError if a tensor is missing or unknown. Ignoring an unknown tensor would give wrong logits."""
    missing = [name for name, spec in manifest.items() if spec.is_loaded and name not in headers]
    if missing:
        raise CheckpointError(f"the checkpoint lacks {_summarize_names(missing)}, which config.json calls for")
    unknown = [name for name in headers if name not in manifest]
    if unknown:
        raise CheckpointError(f"the checkpoint holds {_summarize_names(unknown)}, for which config.json has no place")


def check_headers(manifest: Manifest, headers: Mapping[str, TensorHeader]) -> None:
    """Raises CheckpointError unless the checkpoint's names, dtypes and shapes match the manifest."""
    check_names(manifest, headers)
    for name, header in headers.items():
        spec = manifest[name]
        if header.dtype not in _get_accepted_dtypes(name, spec, manifest):
            raise CheckpointError(f"{name} in {header.file} has type {header.dtype}; expected {spec.dtype}")
        if header.shape != spec.shape:
            raise CheckpointError(
                f"{name} in {header.file} has shape {list(header.shape)}, but config.json calls for {list(spec.shape)}"
            )


def _get_accepted_dtypes(name: str, spec: TensorSpec, manifest: Manifest) -> tuple[str, ...]:
    """Returns the dtypes in which a tensor may be stored, since copies of a model differ from its release."""
    if spec.dtype == E8M0:
        # The scales of FP4 weights and of mapped tables are used as exponent bytes. The others become float32.
        weight_spec = manifest.get(get_weight_name(name), spec)
        is_used_as_bytes = weight_spec.dtype == FP4 or spec.is_mapped
        return (E8M0, "U8") if is_used_as_bytes else (E8M0, "F32")
    if spec.dtype in FLOAT_DTYPES:
        return FLOAT_DTYPES
    if spec.dtype == FP4:
        return (FP4, "U8")
    if spec.dtype == "I64":
        return ("I64", "I32")
    return (spec.dtype,)


def _summarize_names(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1} more tensors"
