"""Checks attention, and the operations that write its records."""

import torch
from torch.nn.functional import pad

from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.kv_records import decode_records, write_ring
from tests.support.checks.common import assert_written_records_close, record_tolerance, with_cloned_pages
from tests.support.tolerances import FLOAT_TOLERANCES, assert_rows_close


def check_encode_latents(launcher, reference, x, cos_sin, layer, batch, writes_ring):
    region = layer.window_region
    expected_batch = with_cloned_pages(batch)
    expected_q, expected_records = reference(x, cos_sin, layer, batch, False)
    q, records = launcher(x, cos_sin, layer, batch, writes_ring)
    rope_dim = 2 * cos_sin.shape[1]
    assert_rows_close(
        decode_records(records, rope_dim, region, x.dtype),
        decode_records(expected_records, rope_dim, region, x.dtype),
        record_tolerance(region, x.dtype),
    )

    if writes_ring:
        write_ring.__wrapped__(records, region, expected_batch)
    assert torch.equal(batch.pages, expected_batch.pages)

    if layer.q_norm:
        assert_rows_close(q.values, expected_q.values)
    if layer.q_norm and layer.q_fp8_group_size:
        padded = pad(q.values, (0, -q.values.shape[1] % q.fp8.group_size))
        expected_fp8 = Fp8Activations.quantize(padded, q.fp8.group_size).float()[:, : q.values.shape[1]]
        assert torch.equal(q.fp8.float(), expected_fp8)
    return q, records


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
    "encode_latents": check_encode_latents,
    "rope_and_cache": check_rope_and_cache,
    "write_ring": check_write_ring,
}
STATELESS_OPERATIONS = set()
