"""Checks the compressors, the indexer's scores and top-k."""

from functools import partial

import torch

from rorqual.ops.kv_records import decode_records, read_records, write_records
from tests.support.checks.common import record_tolerance, with_cloned_pages
from tests.support.tolerances import FP8_TENSOR_CORE_TOLERANCE, assert_rows_close


def assert_scores_close(scores, expected, num_keys, top_k, is_fp8):
    """Compares the indexer's scores that top-k reads: the first `num_keys` of each row that has more than `top_k`."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    is_read = (columns < num_keys[:, None]) & (num_keys[:, None] > top_k)
    tolerance = FP8_TENSOR_CORE_TOLERANCE if is_fp8 else None
    assert_rows_close(scores.where(is_read, 0), expected.where(is_read, 0), tolerance)


def check_compress(launcher, reference, projected, compressors, cos_sin, batch, out):
    expected_batch = with_cloned_pages(batch)
    expected_out = None if out is None else torch.empty_like(out)
    reference(projected, compressors, cos_sin, expected_batch, expected_out)
    launcher(projected, compressors, cos_sin, batch, out)
    if out is not None:
        assert_rows_close(out, expected_out)

    compress_ratio = compressors[0].compress_ratio
    completes_entry = (batch.positions >= 0) & (batch.positions % compress_ratio == compress_ratio - 1)
    seq_indices = batch.seq_indices[completes_entry]
    entry_indices = batch.positions[completes_entry] // compress_ratio
    for compressor in compressors if len(seq_indices) else []:
        region = compressor.entry_region
        records = read_records(batch, region, seq_indices, entry_indices)
        expected_records = read_records(expected_batch, region, seq_indices, entry_indices)
        decode = partial(decode_records, rope_dim=2 * cos_sin.shape[1], region=region, dtype=compressor.dtype)
        assert_rows_close(decode(records), decode(expected_records), record_tolerance(region, compressor.dtype))
        write_records(expected_batch, region, seq_indices, entry_indices, records)
    assert torch.equal(batch.pages, expected_batch.pages)


def check_prepare_indexer_queries(launcher, reference, q, head_weights, cos_sin, indexer):
    """Compares the products of queries and head weights, since a query's scale may be moved into its weight."""

    def apply_weights(prepared_queries, prepared_weights):
        return (prepared_queries.float() * prepared_weights[..., None]).flatten(1)

    actual = launcher(q, head_weights, cos_sin, indexer)
    expected = reference(q, head_weights, cos_sin, indexer)
    tolerance = record_tolerance(indexer.key_region, q.dtype)
    assert_rows_close(apply_weights(*actual), apply_weights(*expected), tolerance)
    return actual


def check_score_paged(launcher, reference, scores, q, head_weights, num_keys, candidates, indexer, batch, first_token):
    expected = torch.zeros_like(scores)
    reference(expected, q, head_weights, num_keys, candidates, indexer, batch, first_token)
    launcher(scores, q, head_weights, num_keys, candidates, indexer, batch, first_token)
    keys_per_row = num_keys[first_token : first_token + len(scores)]
    assert_scores_close(scores, expected, keys_per_row, indexer.top_k, is_fp8=indexer.key_region.scale_bytes > 0)


def check_gather_keys(launcher, reference, q, gather_group, indexer, batch):
    actual = launcher(q, gather_group, indexer, batch)
    expected = reference(q, gather_group, indexer, batch)
    num_keys = gather_group.num_keys
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert torch.equal(actual_tensor[:num_keys].float(), expected_tensor[:num_keys].float())
    return actual


def check_score_gathered(launcher, reference, scores, q, head_weights, key_starts, num_keys, keys, top_k):
    expected = torch.zeros_like(scores)
    reference(expected, q, head_weights, key_starts, num_keys, keys, top_k)
    launcher(scores, q, head_weights, key_starts, num_keys, keys, top_k)
    assert_scores_close(scores, expected, num_keys, top_k, is_fp8=q.itemsize == 1)


def check_score_blocks(launcher, reference, scores, num_scores, block_size):
    block_scores, num_blocks = launcher(scores, num_scores, block_size)
    expected_scores, expected_num_blocks = reference(scores, num_scores, block_size)
    assert torch.equal(num_blocks, expected_num_blocks)

    blocks = torch.arange(block_scores.shape[1], device=block_scores.device)
    # Tests fill the workspace with NaN, which stays in a row that has too few keys to be scored.
    is_read = (blocks < num_blocks[:, None]) & ~expected_scores.isnan()
    assert torch.equal(block_scores[is_read], expected_scores[is_read])
    return block_scores, num_blocks


def check_topk(launcher, reference, scores, num_scores, topk_indices):
    expected = torch.empty_like(topk_indices)
    reference(scores, num_scores, expected)
    launcher(scores, num_scores, topk_indices)
    assert torch.equal(topk_indices, expected)


CHECKS = {
    "compress": check_compress,
    "gather_keys": check_gather_keys,
    "prepare_indexer_queries": check_prepare_indexer_queries,
    "score_blocks": check_score_blocks,
    "score_gathered": check_score_gathered,
    "score_paged": check_score_paged,
    "topk": check_topk,
}
STATELESS_OPERATIONS = set()
