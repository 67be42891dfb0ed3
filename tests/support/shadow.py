"""Runs every operation twice, as its kernel and as its torch twin, on whatever the engine feeds it.

Errors are taken row by row, so that one bad token cannot hide among good ones.
"""

from collections import Counter
from dataclasses import replace

import torch

from rorqual.ops import dispatch
from rorqual.ops.batch import Batch
from rorqual.ops.formats import decode_fp4, unpack_nibbles
from rorqual.ops.latents import decode_latents
from rorqual.ops.pages import read_records, write_records

# Worst row, and mean over rows. Kernel and twin sum in different orders, so a rounding may fall the other way: one
# bfloat16 step is 0.4% of a value, one FP8 step 6% and one FP4 step 33%.
LIMITS = {torch.float32: (1e-4, 1e-5), torch.float16: (2e-3, 1e-3), torch.bfloat16: (1e-2, 4e-3)}
FP8_LIMITS, FP4_LIMITS = (4e-2, 4e-3), (0.15, 2e-2)
FP8_TENSOR_CORE_LIMITS = (2e-3, 1e-3)  # Hopper adds FP8 products with about 14 bits


def assert_rows_close(actual, expected, limits=None):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    if expected.numel():
        worst, mean = limits or LIMITS[expected.dtype]
        actual, expected = (x.float().reshape(-1, x.shape[-1]) for x in (actual, expected))
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-20)
        assert errors.max() <= worst and errors.mean() <= mean, f"worst row {errors.max()}, mean {errors.mean()}"


class Shadow:
    """Each method takes the kernel, the twin and the operation's arguments, and returns the kernel's result."""

    def __init__(self, monkeypatch):
        self.calls = Counter()
        monkeypatch.setattr(dispatch, "implementation", self._implementation)

    def _implementation(self, twin, first):
        def run(*args, **kwargs):
            self.calls[twin.__name__] += 1
            try:
                return getattr(self, twin.__name__, self._pure)(dispatch.launcher(twin), twin, *args, **kwargs)
            except AssertionError as error:
                raise AssertionError(f"{twin.__name__} on {list(first.shape)}: {error}") from error

        return run

    def _pure(self, kernel, twin, *args, limits=None, **kwargs):
        actual, expected = kernel(*args, **kwargs), twin(*args, **kwargs)
        for pair in zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]:
            assert_rows_close(*pair, limits)
        return actual

    def _on_copies(self, kernel, twin, *args):
        """Returns the batch as the twin leaves it."""
        *rest, batch = args
        assert isinstance(batch, Batch)
        copy = replace(batch, pages=batch.pages.clone())
        twin(*rest, copy)
        kernel(*args)
        return copy

    def _assert_same_records(self, batch, copy, region, tokens, ratio, decode, limits):
        """The records of these tokens are close, and no other byte differs."""
        place = region, batch.rows[tokens], batch.positions[tokens] // ratio
        if len(place[1]):
            records = read_records(batch, *place)
            assert_rows_close(decode(records), decode(read_records(copy, *place)), limits)
            write_records(copy, *place, records)
        assert torch.equal(batch.pages, copy.pages)

    def round_to_fp8(self, kernel, twin, x):
        return self._pure(kernel, twin, x, limits=(0, 0))

    def fp8_linear(self, kernel, twin, x, weight, precise):
        limits = (LIMITS[x.dtype][0], 1e-4) if precise else max(LIMITS[x.dtype], FP8_TENSOR_CORE_LIMITS)
        return self._pure(kernel, twin, x, weight, precise, limits=limits)

    def swiglu(self, kernel, twin, *args, to_fp8=False):
        return self._pure(kernel, twin, *args, to_fp8=to_fp8, limits=FP8_LIMITS if to_fp8 else None)

    def window_records(self, kernel, twin, x, norm, turn, window):
        records = [function(x, norm, turn, window) for function in (kernel, twin)]
        latents = (decode_latents(part, 2 * turn.shape[1], window, x.dtype) for part in records)
        assert_rows_close(*latents, FP8_LIMITS if window.scale_bytes else LIMITS[x.dtype])
        return records[0]

    def save_recent(self, kernel, twin, *args):
        assert torch.equal(self._on_copies(kernel, twin, *args).pages, args[-1].pages)

    def copy_pages(self, kernel, twin, pages, pairs):
        expected = pages.clone()
        twin(expected, pairs)
        kernel(pages, pairs)
        assert torch.equal(pages, expected)

    def compress(self, kernel, twin, projected, carry, compressor, turn, batch):
        region, ratio = compressor.entries, len(compressor.bias)
        fp4 = compressor.makes_keys and region.scale_bytes

        def decode(records):
            if fp4:
                return decode_fp4(unpack_nibbles(records[:, : region.data_bytes]), records[:, region.data_bytes :])
            return decode_latents(records, 2 * turn.shape[1], region, compressor.dtype)

        copy = self._on_copies(kernel, twin, projected, carry, compressor, turn, batch)
        ends = (batch.positions >= 0) & (batch.positions % ratio == ratio - 1)
        limits = FP4_LIMITS if fp4 else FP8_LIMITS if region.scale_bytes else LIMITS[compressor.dtype]
        self._assert_same_records(batch, copy, region, ends, ratio, decode, limits)

    def rotate_and_cache(self, kernel, twin, projected, heads, turn, region, batch):
        expected, copy = projected.clone(), replace(batch, pages=batch.pages.clone())
        twin(expected, heads, turn, region, copy)
        kernel(projected, heads, turn, region, batch)
        assert_rows_close(projected, expected)
        self._assert_same_records(batch, copy, region, batch.positions >= 0, 1, lambda r: r.view(expected.dtype), None)

    def prepare_queries(self, kernel, twin, queries, weights, turn, packed):
        results = [function(queries, weights, turn, packed) for function in (kernel, twin)]
        weighted = ((values.float() * scales[..., None]).flatten(1) for values, scales in results)
        assert_rows_close(*weighted, FP4_LIMITS if packed else LIMITS[queries.dtype])
        return results[0]

    def score_entries(self, kernel, twin, scores, queries, weights, indexer, batch, tiles):
        expected = torch.zeros_like(scores)
        twin(expected, queries, weights, indexer, batch, tiles)
        kernel(scores, queries, weights, indexer, batch, tiles)
        start = batch.host_tile_starts[tiles.start]
        visible = (batch.positions[start : start + len(scores), None] + 1) // indexer.ratio
        read = (torch.arange(scores.shape[1], device=scores.device) < visible) & (visible > indexer.picks)
        limits = FP8_TENSOR_CORE_LIMITS if indexer.keys.scale_bytes else None
        assert_rows_close(scores.where(read, 0), expected.where(read, 0), limits)

    def top_entries(self, kernel, twin, scores, positions, ratio, picks):
        expected = torch.empty_like(picks)
        twin(scores, positions, ratio, expected)
        kernel(scores, positions, ratio, picks)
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
        used = int(expected.starts[-1])
        assert torch.equal(actual.starts, expected.starts) and torch.equal(actual.order[:used], expected.order[:used])
        return actual

    def sample(self, kernel, twin, logits, rows, lengths, state):
        copy = state._replace(history=state.history.clone())
        expected, tokens = twin(logits, rows, lengths, copy), kernel(logits, rows, lengths, state)
        assert torch.equal(tokens, expected) and torch.equal(state.history, copy.history)
        return tokens
