"""Finds stored values that no working model has: NaN, infinity, and the zeros that an unfinished download leaves.

Everything runs on the host, on bytes that were just read, so it adds no wait for a device and covers the experts that
never go there. FP4 has no code for NaN, so the bulk of a DeepSeek model is only probed for zeros.
"""

import math
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from rorqual.checkpoint.manifest import E8M0, FLOAT_DTYPES, FP8, Manifest, TensorSpec
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.errors import CheckpointError

_SCAN_LEN = 1 << 16
# To find runs of zeros, one 8-byte word is looked at in every 4 KiB of a small matrix, and every 64 KiB of a large one.
_PROBE_STRIDES = 512, 8192
_NUM_PROBES = 32
_MAX_TABLE_SAMPLES = 256
_TABLE_SAMPLE_ROWS = 256
_MIN_DENSE_LEN = 16  # values on each side of a cut; chance does not give so many zeros in a dense row
_MIN_DENSITY = 0.7  # at least this share of a trained row's values is not zero
_MAX_ZERO_MATRICES = 3  # a file may rightly end in a pruned expert
_UNFINISHED_DOWNLOAD = "as an unfinished download leaves it"


def check_tensor(shards: CheckpointReader, name: str, spec: TensorSpec, part: Tensor, dtype: torch.dtype) -> None:
    """`part` is what this rank has read of the tensor, and `dtype` is the type in which the model computes."""
    data = part.view(torch.uint8).numpy().reshape(-1)
    largest = _check_finite(shards, name, spec, part, data)
    if largest and largest > torch.finfo(dtype).max and torch.tensor(largest).to(dtype).isinf():
        kind, file = str(dtype).removeprefix("torch."), shards.headers[name].file
        raise CheckpointError(f"{name} in {file} holds {largest:.4g}, which overflows {kind}: choose a wider dtype")

    # A rank's part may be all padding, so what looks wrong in it is judged by the whole tensor.
    if spec.must_be_nonzero and _is_zero(part) and _is_zero(shards.read(name, TensorSpec(spec.dtype, spec.shape))):
        _raise_damaged(shards, name, "is all zeros")
    if len(spec.shape) == 2 and not spec.index_bound and _has_zero_run(data):
        if spec.dtype == E8M0:
            _check_zero_scale(shards, name)
        row = _find_truncated_row(shards.map_bytes(name, sequential=True).view(f"u{part.itemsize}"))
        if row is not None:
            _raise_damaged(shards, name, f"turns to zeros in the middle of row {row}, {_UNFINISHED_DOWNLOAD}")


def check_files(shards: CheckpointReader, manifest: Manifest) -> None:
    """Reads only samples of the mapped tables and the end of each file, unless they are zeros."""
    for name, spec in manifest.items():
        if spec.is_loaded and spec.is_mapped:
            _check_mapped_table(shards, name, spec)
    for names in shards.group_by_file().values():
        if any(manifest[name].is_loaded for name in names):
            _check_file_tail(shards, names, manifest)


def _check_finite(shards: CheckpointReader, name: str, spec: TensorSpec, values: Tensor, codes: np.ndarray) -> float:
    """`codes` are the values' bytes. Returns the largest magnitude of a plain float tensor, and 0 for any other."""
    stored = shards.headers[name].dtype
    if not codes.size:
        return 0.0
    if stored in FLOAT_DTYPES:
        lowest, highest = map(float, torch.aminmax(values))  # both are NaN if any value is
        if not (math.isfinite(lowest) and math.isfinite(highest)):
            _raise_damaged(shards, name, f"is not finite: it holds {'NaN' if math.isnan(highest) else 'infinity'}")
        return max(-lowest, highest)
    if stored == FP8 and (codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F):
        _raise_damaged(shards, name, "is not finite: it holds NaN")
    if spec.dtype == E8M0 and codes.max() == 0xFF:
        _raise_damaged(shards, name, "is not finite: it has a scale above 2^127, which stands for NaN")
    return 0.0


def _check_zero_scale(shards: CheckpointReader, name: str) -> None:
    """A quantiser may give zero scales to a matrix of zeros, but not to any other."""
    scale, weight = (shards.map_bytes(each, sequential=True) for each in (name, name.removesuffix("scale") + "weight"))
    if _has_only_zero_bytes(scale) and not _has_only_zero_bytes(weight):
        _raise_damaged(shards, name, "is all zeros, though its weight is not")


def _check_mapped_table(shards: CheckpointReader, name: str, spec: TensorSpec) -> None:
    """Hashing spreads the n-grams over all rows, so no run of rows is padding or untrained."""
    rows = spec.shape[0]
    count = min(rows, _TABLE_SAMPLE_ROWS)
    starts = np.linspace(0, rows - count, min(math.ceil(rows / count), _MAX_TABLE_SAMPLES)).round()
    for first in map(int, starts):
        sample = shards.read_rows(name, first, count)
        codes = sample.view(torch.uint8).numpy()
        _check_finite(shards, name, spec, sample, codes)
        if not codes.any():
            _raise_damaged(shards, name, f"is all zeros in rows {first} to {first + count - 1}")
        if (row := _find_truncated_row(codes.view(f"u{sample.itemsize}"))) is not None:
            _raise_damaged(shards, name, f"turns to zeros in the middle of row {first + row}, {_UNFINISHED_DOWNLOAD}")


def _check_file_tail(shards: CheckpointReader, names: list[str], manifest: Manifest) -> None:
    """`names` are one file's tensors, in their order. Zero biases, and a few zero matrices, are legitimate."""
    zeros = []
    for name in reversed(names):
        if shards.headers[name].num_bytes and not _has_only_zero_bytes(shards.map_bytes(name, sequential=True)):
            break
        zeros.append(name)
    matrices = [name for name in zeros if len(manifest[name].shape) == 2]
    scales = sum(manifest[name].dtype == E8M0 for name in matrices)
    file = shards.headers[names[0]].file
    if len(zeros) == len(names) and matrices:
        extent = f"{names[0]} and every other tensor in it"
        raise CheckpointError(f"{file} is all zeros, {_UNFINISHED_DOWNLOAD} ({extent}): download it again")
    if max(scales, len(matrices) - scales) > _MAX_ZERO_MATRICES and any(manifest[name].is_loaded for name in zeros):
        raise CheckpointError(f"{file} is all zeros from {zeros[-1]} on, {_UNFINISHED_DOWNLOAD}: download it again")


def _has_zero_run(data: np.ndarray) -> bool:
    """A cheap filter. It is true if the bytes end in zeros, or hold a run of them that is longer than the stride."""
    words = data[: len(data) // 8 * 8].view(np.uint64)
    if not len(words):
        return not data.any()
    shortest, longest = _PROBE_STRIDES
    probes = words[:: -min(max(len(words) // _NUM_PROBES, shortest), longest)]
    return int(np.count_nonzero(probes)) < len(probes)


def _find_truncated_row(matrix: np.ndarray) -> int | None:
    """A row whose dense values stop in the middle, below a row in which they go on, and above a row of zeros.

    Padding and pruning zero whole rows, or the same columns of neighbouring rows, so they never look like this.
    """
    used = matrix.max(axis=1) != 0
    for row in np.flatnonzero(used[1:-1] & ~used[2:]) + 1:
        end = np.flatnonzero(matrix[row])[-1] + 1
        before, above = matrix[row, :end], matrix[row - 1, end:]
        if all(
            len(run) >= _MIN_DENSE_LEN and np.count_nonzero(run) >= _MIN_DENSITY * len(run) for run in (before, above)
        ):
            return int(row)
    return None


def _is_zero(values: Tensor) -> bool:
    """It counts -0.0 too, and stops at the first slab that is not zero."""
    return not any(slab.float().any() for slab in values.view(-1).split(_SCAN_LEN))


def _has_only_zero_bytes(data: np.ndarray) -> bool:
    flat = data.reshape(-1)
    return not any(flat[start : start + _SCAN_LEN].any() for start in range(0, len(flat), _SCAN_LEN))


def _raise_damaged(shards: CheckpointReader, name: str, fault: str) -> NoReturn:
    raise CheckpointError(f"{name} in {shards.headers[name].file} {fault}. The file is damaged: download it again")
