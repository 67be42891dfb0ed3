"""The comparisons that the checks of several operations share.

A check takes the launcher, the reference implementation and the operation's arguments. It leaves the launcher's effects
on those arguments, and returns the launcher's result. Each other module here has two tables:

    CHECKS                 The check of each operation that needs more than `check_outputs`.
    STATELESS_OPERATIONS   The operations that read neither positions nor the KV cache, so that calls with the same
                           shapes take the same path.
"""

from dataclasses import replace

import torch

from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.kv_records import read_records, write_records
from tests.support.tolerances import (
    EXACT,
    FLOAT_TOLERANCES,
    FP4_TOLERANCE,
    FP8_TOLERANCE,
    assert_rows_close,
)


def record_tolerance(region, dtype):
    """Returns the tolerance for values that have been rounded to the format of a cache region's records."""
    if region.format == RecordFormat.PLAIN:
        return FLOAT_TOLERANCES[dtype]
    if region.format in (RecordFormat.NVFP4, RecordFormat.MXFP4):
        return FP4_TOLERANCE
    return FP8_TOLERANCE


def with_cloned_pages(batch):
    """Returns a batch with its own copy of the KV cache, for the reference implementation to write."""
    return replace(batch, pages=batch.pages.clone())


def clone_tensors(named_tuple):
    """Copies a named tuple and the tensors in it."""
    return named_tuple._make(field.clone() if isinstance(field, torch.Tensor) else field for field in named_tuple)


def assert_written_records_close(batch, expected_batch, region, seq_indices, record_indices, decode, tolerance):
    """Asserts that these records decode to close values in both batches' caches, and that no other byte differs."""
    if len(seq_indices):
        records = read_records(batch, region, seq_indices, record_indices)
        expected_records = read_records(expected_batch, region, seq_indices, record_indices)
        assert_rows_close(decode(records), decode(expected_records), tolerance)
        write_records(expected_batch, region, seq_indices, record_indices, records)
    assert torch.equal(batch.pages, expected_batch.pages)


def matmul_in_float64(x, weight):
    """Computes `x @ weight.T` a slab of rows at a time, since an LM head would take gigabytes in float64."""
    x = x.double()
    return torch.cat([x @ slab.double().T for slab in weight.split(8192)], 1)


def check_outputs(launcher, reference, *args, tolerance=None):
    """Checks an operation that changes none of its arguments. It serves every operation that is not in `CHECKS`."""
    actual = launcher(*args)
    expected = reference(*args)
    if isinstance(actual, tuple):
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
            assert_rows_close(actual_tensor, expected_tensor, tolerance)
    else:
        assert_rows_close(actual, expected, tolerance)
    return actual


def check_exact_outputs(launcher, reference, *args):
    return check_outputs(launcher, reference, *args, tolerance=EXACT)
