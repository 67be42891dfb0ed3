"""Checks attention, and the operations that write its records."""

import torch

from rorqual.ops.kv_records import decode_records
from tests.support.checks.common import assert_written_records_close, record_tolerance, with_cloned_pages
from tests.support.tolerances import FLOAT_TOLERANCES, assert_rows_close


def check_encode_window_records(launcher, reference, x, norm, cos_sin, region):
    records = launcher(x, norm, cos_sin, region)
    expected_records = reference(x, norm, cos_sin, region)
    rope_dim = 2 * cos_sin.shape[1]
    assert_rows_close(
        decode_records(records, rope_dim, region, x.dtype),
        decode_records(expected_records, rope_dim, region, x.dtype),
        record_tolerance(region, x.dtype),
    )
    return records


def check_write_ring(launcher, reference, records, region, batch):
    expected_batch = with_cloned_pages(batch)
    reference(records, region, expected_batch)
    launcher(records, region, batch)
    assert torch.equal(batch.pages, expected_batch.pages)


def check_copy_pages(launcher, reference, pages, page_pairs):
    expected_pages = pages.clone()
    reference(expected_pages, page_pairs)
    launcher(pages, page_pairs)
    assert torch.equal(pages, expected_pages)


def check_rope_and_cache(launcher, reference, qkv, num_heads, cos_sin, region, batch):
    expected_qkv = qkv.clone()
    expected_batch = with_cloned_pages(batch)
    reference(expected_qkv, num_heads, cos_sin, region, expected_batch)
    launcher(qkv, num_heads, cos_sin, region, batch)
    assert_rows_close(qkv, expected_qkv)

    is_real_token = batch.positions >= 0
    assert_written_records_close(
        batch,
        expected_batch,
        region,
        seq_indices=batch.seq_indices[is_real_token],
        record_indices=batch.positions[is_real_token],
        decode=lambda records: records.view(qkv.dtype),
        tolerance=FLOAT_TOLERANCES[qkv.dtype],
    )


CHECKS = {
    "copy_pages": check_copy_pages,
    "encode_window_records": check_encode_window_records,
    "rope_and_cache": check_rope_and_cache,
    "write_ring": check_write_ring,
}
STATELESS_OPERATIONS = set()
