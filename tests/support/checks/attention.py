"""Checks attention, and the operations that write its records."""

import torch
from torch.nn.functional import pad

from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.kv_records import decode_records, write_ring
from tests.support.checks.common import assert_written_records_close, record_tolerance, with_cloned_pages
from tests.support.tolerances import FLOAT_TOLERANCES, assert_rows_close


def assert_quantized_from(fp8, values):
    width = values.shape[1]
    expected = Fp8Activations.quantize(pad(values, (0, -width % fp8.group_size)), fp8.group_size)
    assert torch.equal(fp8.float(), expected.float()[:, :width])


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
        assert_quantized_from(q.fp8, q.values)
    return q, records


def check_sparse_attention(launcher, reference, q, new_records, topk_indices, cos_sin, layer, batch):
    """Compares each head with the reference, and checks that an FP8 output is the float output, quantized."""
    float_args = (q, new_records, topk_indices, cos_sin, layer._replace(output_fp8_group_size=0), batch)
    out = launcher(*float_args)
    assert_rows_close(out.view(q.shape), reference(*float_args).view(q.shape))
    if not layer.output_fp8_group_size:
        return out

    fp8_out = launcher(q, new_records, topk_indices, cos_sin, layer, batch)
    assert_quantized_from(fp8_out, out)
    return fp8_out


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
    "sparse_attention": check_sparse_attention,
    "write_ring": check_write_ring,
}
STATELESS_OPERATIONS = set()
