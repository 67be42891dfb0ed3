"""Runs every operation twice, as its kernel and as its torch twin, on whatever the engine feeds it.

Errors are taken row by row, so that one bad token cannot hide among good ones.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch

from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.common import dispatch
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.kv_records import decode_records, read_records, write_records

# Worst row, and mean over rows. Kernel and twin sum in different orders, so a rounding may fall the other way: one
# bfloat16 step is 0.4% of a value, one FP8 step 6% and one FP4 step 33%.
LIMITS = {torch.float32: (1e-4, 1e-5), torch.float16: (2e-3, 1e-3), torch.bfloat16: (1e-2, 4e-3)}
FP8_LIMITS, FP4_LIMITS = (4e-2, 4e-3), (0.15, 2e-2)
WIDER_GROUP_LIMITS = 2**-16, 2**-18  # only values under 2^-14 of the largest round differently
FP8_TENSOR_CORE_LIMITS = (2e-3, 1e-3)  # Hopper adds FP8 products with about 14 bits


def record_limits(region, dtype):
    return {RecordFormat.PLAIN: LIMITS[dtype], RecordFormat.NVFP4: FP4_LIMITS, RecordFormat.MXFP4: FP4_LIMITS}.get(
        region.format, FP8_LIMITS
    )


def assert_rows_close(actual, expected, limits=None):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = (x.float() if isinstance(x, Fp8Activations) else x for x in (actual, expected))
    if expected.numel():
        worst, mean = limits or LIMITS[expected.dtype]
        actual, expected = (x.float().reshape(-1, x.shape[-1]) for x in (actual, expected))
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-20)
        assert errors.max() <= worst and errors.mean() <= mean, f"worst row {errors.max()}, mean {errors.mean()}"


class KernelChecker:
    """Each method takes the kernel, the twin and the operation's arguments, and returns the kernel's result."""

    def __init__(self, monkeypatch):
        self.calls = Counter()
        monkeypatch.setattr(dispatch, "select_implementation", self._implementation)

    def _implementation(self, twin, first):
        def run(*args, **kwargs):
            self.calls[twin.__name__] += 1
            try:
                return getattr(self, twin.__name__, self._pure)(dispatch.find_launcher(twin), twin, *args, **kwargs)
            except AssertionError as error:
                raise AssertionError(f"{twin.__name__} on {list(first.shape)}: {error}") from error

        return run

    def _pure(self, kernel, twin, *args, limits=None, **kwargs):
        actual, expected = kernel(*args, **kwargs), twin(*args, **kwargs)
        for pair in zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]:
            assert_rows_close(*pair, limits)
        return actual

    def _assert_same_records(self, batch, copy, region, tokens, ratio, decode, limits):
        """The records of these tokens are close, and no other byte differs."""
        place = region, batch.seq_indices[tokens], batch.positions[tokens] // ratio
        if len(place[1]):
            records = read_records(batch, *place)
            assert_rows_close(decode(records), decode(read_records(copy, *place)), limits)
            write_records(copy, *place, records)
        assert torch.equal(batch.pages, copy.pages)

    def round_to_fp8(self, kernel, twin, x, group):
        return self._pure(kernel, twin, x, group, limits=(0, 0))

    def quantize_activations(self, kernel, twin, x, group):
        return self._pure(kernel, twin, x, group, limits=(0, 0) if group == 128 else WIDER_GROUP_LIMITS)

    def linear_fp32_out(self, kernel, twin, x, weight):
        return self._pure(twin if x.is_cpu else kernel, twin, x, weight)  # it needs cuBLAS or Gluon

    def fp8_linear(self, kernel, twin, x, weight, precise):
        if not precise:
            return self._pure(kernel, twin, x, weight, precise, limits=max(LIMITS[x.dtype], FP8_TENSOR_CORE_LIMITS))
        # The twin's own float32 sums flip enough roundings to use up this limit, so its product is taken in float64.
        exact = (
            x if isinstance(x, Fp8Activations) else Fp8Activations.quantize(x, weight.block_size)
        ).float().double() @ weight.dequantize().double().T
        return self._pure(kernel, lambda *_: exact.to(x.dtype), x, weight, precise, limits=(LIMITS[x.dtype][0], 1e-4))

    def swiglu(self, kernel, twin, *args, fp8_group_size=0):
        return self._pure(
            kernel, twin, *args, fp8_group_size=fp8_group_size, limits=FP8_LIMITS if fp8_group_size else None
        )

    def encode_window_records(self, kernel, twin, x, norm, turn, window):
        records = [function(x, norm, turn, window) for function in (kernel, twin)]
        latents = (decode_records(part, 2 * turn.shape[1], window, x.dtype) for part in records)
        assert_rows_close(*latents, record_limits(window, x.dtype))
        return records[0]

    def write_ring(self, kernel, twin, records, ring, batch):
        copy = replace(batch, pages=batch.pages.clone())
        twin(records, ring, copy)
        kernel(records, ring, batch)
        assert torch.equal(copy.pages, batch.pages)

    def copy_pages(self, kernel, twin, pages, pairs):
        expected = pages.clone()
        twin(expected, pairs)
        kernel(pages, pairs)
        assert torch.equal(pages, expected)

    def compress(self, kernel, twin, projected, compressor, turn, batch):
        region, ratio, dtype = compressor.entry_region, compressor.compress_ratio, compressor.dtype
        copy = replace(batch, pages=batch.pages.clone())
        expected, latents = twin(projected, compressor, turn, copy), kernel(projected, compressor, turn, batch)
        assert_rows_close(latents, expected)
        ends = (batch.positions >= 0) & (batch.positions % ratio == ratio - 1)
        decode = partial(decode_records, rope_dim=2 * turn.shape[1], region=region, dtype=dtype)
        self._assert_same_records(batch, copy, region, ends, ratio, decode, record_limits(region, dtype))
        return latents

    def rope_and_cache(self, kernel, twin, projected, heads, turn, region, batch):
        expected, copy = projected.clone(), replace(batch, pages=batch.pages.clone())
        twin(expected, heads, turn, region, copy)
        kernel(projected, heads, turn, region, batch)
        assert_rows_close(projected, expected)
        self._assert_same_records(batch, copy, region, batch.positions >= 0, 1, lambda r: r.view(expected.dtype), None)

    def prepare_indexer_queries(self, kernel, twin, queries, weights, turn, indexer):
        results = [function(queries, weights, turn, indexer) for function in (kernel, twin)]
        weighted = ((values.float() * scales[..., None]).flatten(1) for values, scales in results)
        assert_rows_close(*weighted, record_limits(indexer.key_region, queries.dtype))
        return results[0]

    def score_paged(self, kernel, twin, scores, queries, weights, counts, pool, indexer, batch, offset):
        expected = torch.zeros_like(scores)
        twin(expected, queries, weights, counts, pool, indexer, batch, offset)
        kernel(scores, queries, weights, counts, pool, indexer, batch, offset)
        counts = counts[offset:][: len(scores), None]
        read = (torch.arange(scores.shape[1], device=scores.device) < counts) & (counts > indexer.top_k)
        limits = FP8_TENSOR_CORE_LIMITS if indexer.key_region.scale_bytes else None
        assert_rows_close(scores.where(read, 0), expected.where(read, 0), limits)

    def gather_keys(self, kernel, twin, queries, run, indexer, batch):
        actual, expected = kernel(queries, run, indexer, batch), twin(queries, run, indexer, batch)
        assert all(
            torch.equal(a[: run.num_keys].float(), b[: run.num_keys].float())
            for a, b in zip(actual, expected, strict=True)
        )
        return actual

    def score_gathered(self, kernel, twin, scores, queries, weights, starts, counts, keys, picks):
        expected = torch.zeros_like(scores)
        twin(expected, queries, weights, starts, counts, keys, picks)
        kernel(scores, queries, weights, starts, counts, keys, picks)
        read = (torch.arange(scores.shape[1], device=scores.device) < counts[:, None]) & (counts[:, None] > picks)
        limits = FP8_TENSOR_CORE_LIMITS if queries.itemsize == 1 else None
        assert_rows_close(scores.where(read, 0), expected.where(read, 0), limits)

    def score_blocks(self, kernel, twin, scores, counts, size):
        (best, blocks), (expected, expected_blocks) = kernel(scores, counts, size), twin(scores, counts, size)
        read = (torch.arange(best.shape[1], device=best.device) < blocks[:, None]) & ~expected.isnan()  # not scored
        assert torch.equal(blocks, expected_blocks) and torch.equal(best[read], expected[read])
        return best, blocks

    def topk(self, kernel, twin, scores, counts, picks):
        expected = torch.empty_like(picks)
        twin(scores, counts, expected)
        kernel(scores, counts, picks)
        assert torch.equal(picks, expected)

    def route(self, kernel, twin, logits, router, batch):
        (experts, weights), (expected, expected_weights) = kernel(logits, router, batch), twin(logits, router, batch)
        same = (experts == expected).all(1)
        assert_rows_close(weights[same], expected_weights[same])
        if not same.all():  # only scores that tie to within rounding may swap
            scores = (torch.nn.functional.softplus(logits).sqrt() + router.bias)[~same]
            assert_rows_close(*(scores.gather(1, ids[~same].long()) for ids in (experts, expected)), (1e-6, 1e-6))
        return experts, weights

    def group_by_expert(self, kernel, twin, experts, count):
        actual, expected = kernel(experts, count), twin(experts, count)
        used = int(expected.expert_offsets[-1])
        assert torch.equal(actual.expert_offsets, expected.expert_offsets) and torch.equal(
            actual.sorted_ids[:used], expected.sorted_ids[:used]
        )
        return actual

    def moe_matmul(self, kernel, twin, x, weights, groups, out=None):
        expected = twin(x, weights, groups, None if out is None else out.clone())
        actual, real = kernel(x, weights, groups, out), groups.sorted_ids[: int(groups.expert_offsets[-1])]
        if groups.slot_map is not None and out is None:
            real = real[
                groups.slot_map[: len(groups.expert_offsets) - 1].repeat_interleave(groups.expert_offsets.diff()) >= 0
            ]
        assert_rows_close(actual[real], expected[real])
        return expected.index_put((real,), actual[real])  # the other rows are arbitrary

    def plan_expert_moves(self, kernel, twin, starts, residency, all_staged):
        expected = type(residency)(*(table.clone() for table in residency[:-1]), residency.first_staging_slot)
        twin(starts, expected, all_staged)
        kernel(starts, residency, all_staged)
        assert all(map(torch.equal, residency[:-1], expected[:-1]))

    def move_experts(self, kernel, twin, slots, host, residency):
        expected = slots.clone(), host.clone()
        twin(*expected, residency)
        kernel(slots, host, residency)
        assert torch.equal(slots, expected[0]) and torch.equal(host, expected[1])

    def _assert_same_state(self, kernel, twin, first, *arguments):
        """For the sampler's operations, which may change their first argument and the state, their last."""
        *middle, state = arguments
        copy, changed = type(state)(*(None if table is None else table.clone() for table in state)), first.clone()
        expected, actual = twin(changed, *middle, copy), kernel(first, *middle, state)
        real = state.lengths[middle[0]] >= 0  # padding's logits are arbitrary, and its rows are one and the same
        assert torch.equal(actual[real], expected[real])
        for table, reference in zip(state, copy, strict=True):
            if table is not None:  # a division may round a guess the other way
                torch.testing.assert_close(
                    table[:-1], reference[:-1], equal_nan=True, atol=0, rtol=1e-3 * (table.dtype == torch.half)
                )
        torch.testing.assert_close(first, changed, equal_nan=True, atol=0, rtol=0)
        return actual

    sample = sample_drafts = accept_tokens = _assert_same_state

    def ngram_propose(self, kernel, twin, *arguments):
        return self._pure(kernel, twin, *arguments, limits=(0, 0))
