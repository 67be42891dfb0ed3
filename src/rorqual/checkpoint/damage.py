"""Finds stored values that no working model has: NaN, infinity, and the zeros that an unfinished download leaves.

Everything runs on the host, on bytes that were just read. It therefore never waits for the GPU, and it covers
offloaded experts too. FP4 has no code for NaN, so the bulk of a DeepSeek model is only probed for zeros.
"""

import math
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from rorqual.checkpoint.manifest import E8M0, FLOAT_DTYPES, FP8, Manifest, TensorSpec, get_weight_name
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.errors import CheckpointError
from rorqual.sizes import cdiv

_E4M3_POSITIVE_NAN = 0x7F
_E4M3_NEGATIVE_NAN = 0xFF
_E8M0_NAN = 0xFF

# A search for a nonzero value reads this many elements at a time, so that it can stop early.
_SCAN_LEN = 1 << 16

# To find runs of zeros, about `_NUM_PROBES` evenly spaced 8-byte words of a matrix are read. Their stride, in words, is
# kept between 4 KiB and 64 KiB.
_NUM_PROBES = 32
_MIN_PROBE_STRIDE = 512
_MAX_PROBE_STRIDE = 8192

_MAX_TABLE_SAMPLES = 256
_TABLE_SAMPLE_ROWS = 256

# A row counts as truncated only with this many values on each side of the cut. A dense row does not end in so many
# zeros by chance.
_MIN_DENSE_LEN = 16
_MIN_DENSITY = 0.7  # At least this fraction of a trained row's values is not zero.
_MAX_ZERO_MATRICES = 3  # An intact file may end in the three matrices of a pruned expert.

_UNFINISHED_DOWNLOAD = "as an unfinished download leaves it"


def check_tensor(reader: CheckpointReader, name: str, spec: TensorSpec, shard: Tensor, dtype: torch.dtype) -> None:
    """Raises CheckpointError if a tensor is damaged, or if a value overflows `dtype`, in which the model computes.

    `shard` is what this rank has read of the tensor, on the CPU and in its stored dtype.
    """
    raw_bytes = shard.view(torch.uint8).numpy().reshape(-1)
    max_abs = _check_finite(reader, name, spec, shard, raw_bytes)
    # A value slightly above the dtype's maximum still rounds to that maximum.
    if max_abs > torch.finfo(dtype).max and torch.tensor(max_abs).to(dtype).isinf():
        filename = reader.headers[name].file
        dtype_name = str(dtype).removeprefix("torch.")
        raise CheckpointError(
            f"{name} in {filename} holds {max_abs:.4g}, which overflows {dtype_name}: choose a wider dtype"
        )

    # A rank's shard may be all padding, so suspicious zeros in it are judged on the whole tensor.
    if spec.must_be_nonzero and _is_zero(shard):
        unsharded = reader.read(name, TensorSpec(spec.dtype, spec.shape))
        if _is_zero(unsharded):
            _raise_damaged(reader, name, "is all zeros")
    is_matrix = len(spec.shape) == 2 and not spec.index_bound
    if is_matrix and _has_zero_run(raw_bytes):
        if spec.dtype == E8M0:
            _check_zero_scale(reader, name)
        matrix = reader.map_bytes(name, sequential=True).view(f"u{shard.itemsize}")
        row = _find_truncated_row(matrix)
        if row is not None:
            _raise_damaged(reader, name, f"turns to zeros in the middle of row {row}, {_UNFINISHED_DOWNLOAD}")


def check_files(reader: CheckpointReader, manifest: Manifest) -> None:
    """Raises CheckpointError if a memory-mapped table is damaged, or if a file ends in zeros.

    It reads only samples of each table, and the end of each file back to its last nonzero tensor.
    """
    for name, spec in manifest.items():
        if spec.is_loaded and spec.is_mapped:
            _check_mapped_table(reader, name, spec)
    for names in reader.group_by_file().values():
        if any(manifest[name].is_loaded for name in names):
            _check_file_tail(reader, names, manifest)


def _check_finite(
    reader: CheckpointReader, name: str, spec: TensorSpec, values: Tensor, raw_bytes: np.ndarray
) -> float:
    """Refuses NaN and infinity. Returns the largest magnitude in an unquantized float tensor, and 0 for any other.

    `raw_bytes` is a uint8 view of `values`.
    """
    if raw_bytes.size == 0:
        return 0.0

    stored_dtype = reader.headers[name].dtype
    if stored_dtype in FLOAT_DTYPES:
        min_value, max_value = map(float, torch.aminmax(values))  # Both are NaN if any value is.
        if not (math.isfinite(min_value) and math.isfinite(max_value)):
            bad_value = "NaN" if math.isnan(max_value) else "infinity"
            _raise_damaged(reader, name, f"is not finite: it holds {bad_value}")
        return max(-min_value, max_value)

    # The two NaN codes of e4m3 are the largest unsigned byte and the largest signed one.
    if stored_dtype == FP8 and (
        raw_bytes.max() == _E4M3_NEGATIVE_NAN or raw_bytes.view(np.int8).max() == _E4M3_POSITIVE_NAN
    ):
        _raise_damaged(reader, name, "is not finite: it holds NaN")
    if spec.dtype == E8M0 and raw_bytes.max() == _E8M0_NAN:
        _raise_damaged(reader, name, "is not finite: it has a scale above 2^127, which stands for NaN")
    return 0.0


def _check_zero_scale(reader: CheckpointReader, scale_name: str) -> None:
    """Refuses scales that are all zero bytes. A zero weight is exempt, since a quantizer may give it such scales."""
    scale = reader.map_bytes(scale_name, sequential=True)
    weight = reader.map_bytes(get_weight_name(scale_name), sequential=True)
    if _has_only_zero_bytes(scale) and not _has_only_zero_bytes(weight):
        _raise_damaged(reader, scale_name, "is all zeros, though its weight is not")


def _check_mapped_table(reader: CheckpointReader, name: str, spec: TensorSpec) -> None:
    """Checks evenly spaced runs of rows in a table that is too large to read in full.

    Hashing spreads the n-grams over all rows, so no run of rows is padding or untrained.
    """
    num_rows = spec.shape[0]
    rows_per_sample = min(num_rows, _TABLE_SAMPLE_ROWS)
    num_samples = min(cdiv(num_rows, rows_per_sample), _MAX_TABLE_SAMPLES)
    first_rows = np.linspace(0, num_rows - rows_per_sample, num_samples).round()

    for first_row in map(int, first_rows):
        sample = reader.read_rows(name, first_row, rows_per_sample)
        raw_bytes = sample.view(torch.uint8).numpy()
        _check_finite(reader, name, spec, sample, raw_bytes)
        if not raw_bytes.any():
            _raise_damaged(reader, name, f"is all zeros in rows {first_row} to {first_row + rows_per_sample - 1}")
        row_in_sample = _find_truncated_row(raw_bytes.view(f"u{sample.itemsize}"))
        if row_in_sample is not None:
            row = first_row + row_in_sample
            _raise_damaged(reader, name, f"turns to zeros in the middle of row {row}, {_UNFINISHED_DOWNLOAD}")


def _check_file_tail(reader: CheckpointReader, names: list[str], manifest: Manifest) -> None:
    """Refuses a file that ends in too many tensors of zeros. Zero biases and a few zero matrices are legitimate.

    `names` lists the file's tensors in their stored order.
    """
    zero_names = []  # From the end of the file backward.
    for name in reversed(names):
        is_empty = reader.headers[name].num_bytes == 0
        if not is_empty and not _has_only_zero_bytes(reader.map_bytes(name, sequential=True)):
            break
        zero_names.append(name)

    filename = reader.headers[names[0]].file
    zero_matrices = [name for name in zero_names if len(manifest[name].shape) == 2]
    if len(zero_names) == len(names) and zero_matrices:
        extent = f"{names[0]} and every other tensor in it"
        raise CheckpointError(f"{filename} is all zeros, {_UNFINISHED_DOWNLOAD} ({extent}): download it again")

    # A weight and its scales count as one matrix, and the file may store them apart.
    num_scales = sum(1 for name in zero_matrices if manifest[name].dtype == E8M0)
    num_weights = len(zero_matrices) - num_scales
    if max(num_scales, num_weights) > _MAX_ZERO_MATRICES and any(manifest[name].is_loaded for name in zero_names):
        raise CheckpointError(
            f"{filename} is all zeros from {zero_names[-1]} on, {_UNFINISHED_DOWNLOAD}: download it again"
        )


def _has_zero_run(raw_bytes: np.ndarray) -> bool:
    """A cheap filter that is true at least if the bytes end in zeros, or hold a run of zeros longer than the stride."""
    words = raw_bytes[: len(raw_bytes) // 8 * 8].view(np.uint64)
    if len(words) == 0:
        return not raw_bytes.any()
    stride = min(max(len(words) // _NUM_PROBES, _MIN_PROBE_STRIDE), _MAX_PROBE_STRIDE)
    probes = words[::-stride]  # Counting from the end always includes the last word.
    return int(np.count_nonzero(probes)) < len(probes)


def _find_truncated_row(matrix: np.ndarray) -> int | None:
    """Finds a row whose dense values stop in the middle, below a row where they continue and above a row of zeros.

    Padding and pruning zero whole rows, or the same columns of neighboring rows, so they never look like this.
    `matrix` holds the values' bits as unsigned integers.
    """
    is_nonzero = matrix.max(axis=1) != 0
    rows_above_zeros = np.flatnonzero(is_nonzero[1:-1] & ~is_nonzero[2:]) + 1
    for row in rows_above_zeros:
        end = np.flatnonzero(matrix[row])[-1] + 1
        if _is_dense(matrix[row, :end]) and _is_dense(matrix[row - 1, end:]):
            return int(row)
    return None


def _is_dense(values: np.ndarray) -> bool:
    return len(values) >= _MIN_DENSE_LEN and int(np.count_nonzero(values)) >= _MIN_DENSITY * len(values)


def _is_zero(values: Tensor) -> bool:
    """Returns whether every value is 0.0 or -0.0."""
    return not any(piece.float().any() for piece in values.view(-1).split(_SCAN_LEN))


def _has_only_zero_bytes(raw_bytes: np.ndarray) -> bool:
    flat = raw_bytes.reshape(-1)
    return not any(flat[start : start + _SCAN_LEN].any() for start in range(0, len(flat), _SCAN_LEN))


def _raise_damaged(reader: CheckpointReader, name: str, fault: str) -> NoReturn:
    raise CheckpointError(f"{name} in {reader.headers[name].file} {fault}. The file is damaged: download it again")
