"""Checks the compressors, the indexer's scores and top-k."""

from functools import partial

import torch

from rorqual.ops.kv_records import decode_records, read_records, write_records
from rorqual.ops.topk.reference import SCORES_PER_MAXIMUM, Scores
from tests.support.checks.common import record_tolerance, with_cloned_pages
from tests.support.tolerances import FP8_TENSOR_CORE_TOLERANCE, assert_rows_close


def zeros_like(scores):
    return Scores(torch.zeros_like(scores.values), torch.zeros_like(scores.maxima))


def compute_maxima(values, num_scores):
    """Returns the maxima of the valid ones of [num_rows, row_len] scores. As in the kernels, they ignore NaN."""
    is_valid = torch.arange(values.shape[1], device=values.device) < num_scores[:, None]
    return values.where(is_valid & ~values.isnan(), -torch.inf).unflatten(1, (-1, SCORES_PER_MAXIMUM)).amax(2)


def assert_maxima_are_right(scores, num_scores):
    """Asserts that the maxima, if there are any, are exactly those of the scores themselves."""
    if scores.has_maxima:
        expected = compute_maxima(scores.values, num_scores)
        is_read = SCORES_PER_MAXIMUM * torch.arange(expected.shape[1], device=expected.device) < num_scores[:, None]
        assert torch.equal(scores.maxima[:, : expected.shape[1]][is_read], expected[is_read])


def assert_scores_close(scores, expected, num_keys, top_k, is_fp8):
    """Compares the indexer's scores that top-k reads: the first `num_keys` of each row that has more than `top_k`."""
    num_read = num_keys.where(num_keys > top_k, 0)
    is_read = torch.arange(scores.shape[1], device=num_keys.device) < num_read[:, None]
    tolerance = FP8_TENSOR_CORE_TOLERANCE if is_fp8 else None
    assert_rows_close(scores.values.where(is_read, 0), expected.values.where(is_read, 0), tolerance)
    assert_maxima_are_right(scores, num_read)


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


def check_score_paged(launcher, reference, scores, q, head_weights, candidates, indexer, batch, first_token):
    expected = zeros_like(scores)
    reference(expected, q, head_weights, candidates, indexer, batch, first_token)
    has_maxima = launcher(scores, q, head_weights, candidates, indexer, batch, first_token)
    num_keys = batch.count_visible_entries(indexer.compress_ratio)
    if candidates is not None:
        num_keys = candidates.count_candidates(num_keys)
    keys_per_row = num_keys[first_token : first_token + scores.shape[0]]
    scores = scores._replace(has_maxima=has_maxima)
    assert_scores_close(scores, expected, keys_per_row, indexer.top_k, is_fp8=indexer.key_region.scale_bytes > 0)
    return has_maxima


def check_gather_keys(launcher, reference, q, gather_group, indexer, batch):
    actual = launcher(q, gather_group, indexer, batch)
    expected = reference(q, gather_group, indexer, batch)
    num_keys = gather_group.num_keys
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert torch.equal(actual_tensor[:num_keys].float(), expected_tensor[:num_keys].float())
    return actual


def check_score_gathered(launcher, reference, scores, q, head_weights, key_starts, num_keys, keys, top_k):
    expected = zeros_like(scores)
    reference(expected, q, head_weights, key_starts, num_keys, keys, top_k)
    has_maxima = launcher(scores, q, head_weights, key_starts, num_keys, keys, top_k)
    scores = scores._replace(has_maxima=has_maxima)
    assert_scores_close(scores, expected, num_keys, top_k, is_fp8=q.itemsize == 1)
    return has_maxima


def check_score_blocks(launcher, reference, scores, num_scores, block_size):
    # A row with too few keys is not scored, so its maxima need not be those of its scores.
    scores.values.nan_to_num_()
    maxima = compute_maxima(scores.values, num_scores)
    scores.maxima[:, : maxima.shape[1]] = maxima
    block_scores, num_blocks = launcher(scores, num_scores, block_size)
    expected_scores, expected_num_blocks = reference(scores, num_scores, block_size)
    assert torch.equal(num_blocks, expected_num_blocks)

    is_read = torch.arange(block_scores.shape[1], device=num_blocks.device) < num_blocks[:, None]
    assert torch.equal(block_scores.values[is_read], expected_scores.values[is_read])
    assert_maxima_are_right(block_scores, num_blocks)
    return block_scores, num_blocks


def check_topk(launcher, reference, scores, num_scores, topk_indices, candidates):
    expected = torch.empty_like(topk_indices)
    reference(scores, num_scores, expected, candidates)
    launcher(scores, num_scores, topk_indices, candidates)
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
