"""Runs each operation that the engine calls as its kernel and as its reference implementation, and compares them."""

import inspect
from collections import Counter
from dataclasses import replace

import torch

from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.common import dispatch
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.kv_records import decode_records, read_records, write_records
from tests.support.tolerances import (
    EXACT,
    FLOAT_TOLERANCES,
    FP4_TOLERANCE,
    FP8_TENSOR_CORE_TOLERANCE,
    FP8_TOLERANCE,
    LARGER_GROUP_TOLERANCE,
    Tolerance,
    assert_rows_close,
)

# These operations read neither positions nor the KV cache, so calls with the same shapes take the same path.
STATELESS_OPERATIONS = {
    "engram_gate",
    "fp8_linear",
    "grouped_linear",
    "hc_collapse",
    "hc_gates",
    "hc_post",
    "moe_combine",
    "moe_matmul",
    "quantize_activations",
    "rms_norm",
    "round_to_fp8",
    "swiglu",
}


class KernelChecker:
    """Checks the operations that are called from its creation until the test ends, and counts them in `calls`.

    With `skip_repeats`, a stateless operation is checked only once for each combination of shapes, dtypes and
    constants. Its other calls run the reference alone, which is many times faster than Triton's interpreter.
    """

    def __init__(self, monkeypatch, skip_repeats=False):
        self.calls = Counter()
        self._skip_repeats = skip_repeats
        self._checked_variants = set()
        monkeypatch.setattr(dispatch, "select_implementation", self._select_implementation)

    def _select_implementation(self, reference, first_arg):
        name = reference.__name__
        if name == "linear_fp32_out" and first_arg.is_cpu:
            return reference  # Its launcher needs cuBLAS or Gluon, so it is neither checked nor counted.

        def check_call(*args, **kwargs):
            bound = inspect.signature(reference).bind(*args, **kwargs)
            bound.apply_defaults()

            if self._skip_repeats and name in STATELESS_OPERATIONS:
                variant = (name, describe_argument(bound.args))
                if variant in self._checked_variants:
                    return reference(*bound.args)
                self._checked_variants.add(variant)

            self.calls[name] += 1
            check = CHECKS.get(name, check_outputs)
            try:
                return check(dispatch.find_launcher(reference), reference, *bound.args)
            except AssertionError as error:
                raise AssertionError(f"{name} on {list(first_arg.shape)}: {error}") from error

        return check_call


def describe_argument(argument):
    """Returns everything about an argument except its tensors' values, in a hashable form."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, Fp8Activations):
        return describe_argument(argument.values), argument.dtype
    if isinstance(argument, tuple):
        return tuple(map(describe_argument, argument))
    return argument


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


def assert_scores_close(scores, expected, num_keys, top_k, is_fp8):
    """Compares the indexer's scores that top-k reads: the first `num_keys` of each row that has more than `top_k`."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    is_read = (columns < num_keys[:, None]) & (num_keys[:, None] > top_k)
    tolerance = FP8_TENSOR_CORE_TOLERANCE if is_fp8 else None
    assert_rows_close(scores.where(is_read, 0), expected.where(is_read, 0), tolerance)


def matmul_in_float64(x, weight):
    """Computes `x @ weight.T` a slab of rows at a time, since an LM head would take gigabytes in float64."""
    x = x.double()
    return torch.cat([x @ slab.double().T for slab in weight.split(8192)], 1)


# Each check takes the launcher, the reference implementation and the operation's arguments. It leaves the launcher's
# effects on those arguments, and returns the launcher's result.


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


def check_quantize_activations(launcher, reference, x, group_size):
    tolerance = EXACT if group_size == 128 else LARGER_GROUP_TOLERANCE
    return check_outputs(launcher, reference, x, group_size, tolerance=tolerance)


def check_linear_fp32_out(launcher, reference, x, weight):
    actual = launcher(x, weight)
    assert_rows_close(actual, matmul_in_float64(x, weight.values).float())
    return actual


def check_fp8_linear(launcher, reference, x, weight, precise):
    dtype_tolerance = FLOAT_TOLERANCES[x.dtype]
    if not precise:
        tolerance = max(dtype_tolerance, FP8_TENSOR_CORE_TOLERANCE)
        return check_outputs(launcher, reference, x, weight, precise, tolerance=tolerance)

    # The reference's own float32 error would exceed this mean tolerance, so the expected result is in float64.
    x_fp8 = x if isinstance(x, Fp8Activations) else Fp8Activations.quantize(x, weight.block_size)
    expected = matmul_in_float64(x_fp8.float(), weight.dequantize()).to(x.dtype)
    actual = launcher(x, weight, precise)
    assert_rows_close(actual, expected, Tolerance(worst=dtype_tolerance.worst, mean=1e-4))
    return actual


def check_swiglu(launcher, reference, gate_up, limit, topk_weights, fp8_group_size):
    tolerance = FP8_TOLERANCE if fp8_group_size else None
    return check_outputs(launcher, reference, gate_up, limit, topk_weights, fp8_group_size, tolerance=tolerance)


def check_route(launcher, reference, logits, router, batch):
    topk_indices, topk_weights = launcher(logits, router, batch)
    expected_indices, expected_weights = reference(logits, router, batch)
    is_same = (topk_indices == expected_indices).all(1)
    assert_rows_close(topk_weights[is_same], expected_weights[is_same])

    if not is_same.all():  # Experts may differ only if their scores are equal to within rounding.
        scores = (torch.nn.functional.softplus(logits).sqrt() + router.bias)[~is_same]
        chosen_scores = scores.gather(1, topk_indices[~is_same].long())
        expected_scores = scores.gather(1, expected_indices[~is_same].long())
        assert_rows_close(chosen_scores, expected_scores, Tolerance(worst=1e-6, mean=1e-6))
    return topk_indices, topk_weights


def check_group_by_expert(launcher, reference, topk_indices, num_experts):
    actual = launcher(topk_indices, num_experts)
    expected = reference(topk_indices, num_experts)
    num_listed = int(expected.expert_offsets[-1])
    assert torch.equal(actual.expert_offsets, expected.expert_offsets)
    assert torch.equal(actual.sorted_ids[:num_listed], expected.sorted_ids[:num_listed])
    return actual


def check_moe_matmul(launcher, reference, x, weights, assignments, out):
    expected = reference(x, weights, assignments, None if out is None else out.clone())
    actual = launcher(x, weights, assignments, out)

    offsets = assignments.expert_offsets
    defined_rows = assignments.sorted_ids[: int(offsets[-1])]
    if assignments.slot_map is not None and out is None:  # The rows of skipped experts are arbitrary.
        slots = assignments.slot_map[: len(offsets) - 1].repeat_interleave(offsets.diff())
        defined_rows = defined_rows[slots >= 0]
    assert_rows_close(actual[defined_rows], expected[defined_rows])
    # The arbitrary rows could hold NaN, which would fail the next operation's check. The reference's rows replace them.
    return expected.index_put((defined_rows,), actual[defined_rows])


def check_plan_expert_moves(launcher, reference, expert_offsets, residency, all_staged):
    expected = clone_tensors(residency)
    reference(expert_offsets, expected, all_staged)
    launcher(expert_offsets, residency, all_staged)
    torch.testing.assert_close(residency._asdict(), expected._asdict(), atol=0, rtol=0)


def check_move_experts(launcher, reference, device_experts, host_experts, residency):
    expected_device_experts = device_experts.clone()
    expected_host_experts = host_experts.clone()
    reference(expected_device_experts, expected_host_experts, residency)
    launcher(device_experts, host_experts, residency)
    assert torch.equal(device_experts, expected_device_experts)
    assert torch.equal(host_experts, expected_host_experts)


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


def check_compress(launcher, reference, projected, compressor, cos_sin, batch):
    expected_batch = with_cloned_pages(batch)
    expected = reference(projected, compressor, cos_sin, expected_batch)
    actual = launcher(projected, compressor, cos_sin, batch)
    assert_rows_close(actual, expected)

    region = compressor.entry_region
    compress_ratio = compressor.compress_ratio
    rope_dim = 2 * cos_sin.shape[1]
    completes_entry = (batch.positions >= 0) & (batch.positions % compress_ratio == compress_ratio - 1)
    assert_written_records_close(
        batch,
        expected_batch,
        region,
        seq_indices=batch.seq_indices[completes_entry],
        record_indices=batch.positions[completes_entry] // compress_ratio,
        decode=lambda records: decode_records(records, rope_dim, region, compressor.dtype),
        tolerance=record_tolerance(region, compressor.dtype),
    )
    return actual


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


def check_sampler_operation(launcher, reference, first_arg, seq_indices, *args):
    """Checks an operation of the sampler. It may change its first argument, and the `SamplerState` that comes last."""
    *other_args, state = args
    expected_first_arg = first_arg.clone()
    expected_state = clone_tensors(state)
    expected = reference(expected_first_arg, seq_indices, *other_args, expected_state)
    actual = launcher(first_arg, seq_indices, *other_args, state)

    is_real_seq = state.lengths[seq_indices] >= 0  # The logits of padding are arbitrary.
    assert torch.equal(actual[is_real_seq], expected[is_real_seq])
    torch.testing.assert_close(first_arg, expected_first_arg, equal_nan=True, atol=0, rtol=0)

    for tensor, expected_tensor in zip(state, expected_state, strict=True):
        if tensor is not None:
            # A division may round the float16 draft logits the other way. All padding shares the last row.
            rtol = 1e-3 if tensor.dtype == torch.float16 else 0
            torch.testing.assert_close(tensor[:-1], expected_tensor[:-1], equal_nan=True, atol=0, rtol=rtol)
    return actual


CHECKS = {
    "accept_tokens": check_sampler_operation,
    "compress": check_compress,
    "copy_pages": check_copy_pages,
    "encode_window_records": check_encode_window_records,
    "fp8_linear": check_fp8_linear,
    "gather_keys": check_gather_keys,
    "group_by_expert": check_group_by_expert,
    "linear_fp32_out": check_linear_fp32_out,
    "moe_matmul": check_moe_matmul,
    "move_experts": check_move_experts,
    "ngram_propose": check_exact_outputs,
    "plan_expert_moves": check_plan_expert_moves,
    "prepare_indexer_queries": check_prepare_indexer_queries,
    "quantize_activations": check_quantize_activations,
    "rope_and_cache": check_rope_and_cache,
    "round_to_fp8": check_exact_outputs,
    "route": check_route,
    "sample": check_sampler_operation,
    "sample_drafts": check_sampler_operation,
    "score_blocks": check_score_blocks,
    "score_gathered": check_score_gathered,
    "score_paged": check_score_paged,
    "swiglu": check_swiglu,
    "topk": check_topk,
    "write_ring": check_write_ring,
}
