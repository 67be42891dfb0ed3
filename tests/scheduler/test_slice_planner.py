"""Tests the choice of slices on models whose layers take known times."""

from collections import deque

import pytest

from rorqual.scheduler.output import ScheduledChunk, SliceTiming
from rorqual.scheduler.slice_planner import PrefillSize, SlicePlanner

MAX_STALL_S = 0.15
# Each model lists the seconds that its layers take for a chunk of 8,192 tokens, and then for a whole decode.
MODELS = {
    "offloaded": ([0.008] * 3 + [0.011] * 40, 0.008),
    "offloaded, slow decodes": ([0.008] * 3 + [0.011] * 40, 0.03),
    "mostly offloaded": ([0.009] * 3 + [0.041] * 40, 0.02),
    "long context": ([0.008] * 2 + [0.055, 0.009] * 20, 0.009),
    "decoder skip": ([0.009] * 20 + [0.002] * 20, 0.006),
}


def measure_size(num_tokens=8192, context_len=0, needed_from=0):
    chunk = ScheduledChunk(0, end=context_len + num_tokens, token_ids=[0] * num_tokens, needed_from=needed_from)
    return PrefillSize.from_chunks([chunk], decoder_reach=2000)


def run_prefill(planner, size, layer_times_s, decode_s=0.008):
    """Returns the time of each slice. As with asynchronous scheduling, a timing arrives after the next plan is made."""
    planner.start_prefill(size)
    timings = deque()
    slice_times_s = []
    start = 0
    while start < len(layer_times_s):
        end = planner.find_slice_end(start)
        assert start < end <= len(layer_times_s)
        if timings:
            planner.record(timings.popleft())
        timings.append(SliceTiming(layer_times_s[start:end], pause_s=decode_s if start else None))
        slice_times_s.append(sum(layer_times_s[start:end]))
        start = end
    planner.record(timings.popleft())
    return slice_times_s


def create_planner(layer_times_s, has_offloaded_experts=False):
    """Returns a planner that has measured one chunk of 8,192 tokens without context."""
    planner = SlicePlanner(len(layer_times_s), MAX_STALL_S, has_offloaded_experts)
    run_prefill(planner, measure_size(), layer_times_s)
    return planner


@pytest.mark.parametrize("model", MODELS)
def test_slices_are_short_and_few_from_the_first_chunk_on(model):
    layer_times_s, decode_s = MODELS[model]
    planner = SlicePlanner(len(layer_times_s), MAX_STALL_S)
    for chunk_idx in range(4):
        slice_times_s = run_prefill(planner, measure_size(context_len=8192 * chunk_idx), layer_times_s, decode_s)
        assert max(slice_times_s) <= MAX_STALL_S
        if chunk_idx:
            assert sum(layer_times_s) / (sum(layer_times_s) + len(slice_times_s) * decode_s) >= 0.75


def test_a_short_context_does_not_vouch_for_a_long_one():
    layer_times_s, _ = MODELS["long context"]
    planner = create_planner([0.008] * len(layer_times_s))
    assert max(run_prefill(planner, measure_size(context_len=10**6), layer_times_s)) <= MAX_STALL_S


def test_a_skipped_decoder_does_not_vouch_for_one_that_runs():
    planner = SlicePlanner(40, MAX_STALL_S)
    run_prefill(planner, measure_size(needed_from=10**5), [0.009] * 20 + [0.0] * 20)
    assert max(run_prefill(planner, measure_size(), [0.009] * 40)) <= MAX_STALL_S


def test_one_slow_chunk_is_forgotten_after_the_next():
    layer_times_s, _ = MODELS["offloaded"]
    planner = create_planner(layer_times_s)
    usual_slices = run_prefill(planner, measure_size(), layer_times_s)
    run_prefill(planner, measure_size(), [10 * time_s for time_s in layer_times_s])
    assert len(run_prefill(planner, measure_size(), layer_times_s)) == len(layer_times_s)
    assert run_prefill(planner, measure_size(), layer_times_s) == usual_slices


@pytest.mark.parametrize(
    ("size", "has_offloaded_experts", "is_sliced"),
    [
        (measure_size(8192), False, True),
        (measure_size(500), False, False),
        (measure_size(500, context_len=10**6), False, True),
        (measure_size(500), True, True),
        (measure_size(64, context_len=10**6), False, False),
        (measure_size(16), True, True),
    ],
)
@pytest.mark.parametrize("is_measured", [False, True])
def test_only_a_slow_prefill_is_sliced(size, has_offloaded_experts, is_sliced, is_measured):
    planner = SlicePlanner(43, MAX_STALL_S, has_offloaded_experts)
    if is_measured:
        run_prefill(planner, measure_size(), [0.009] * 43)
    assert planner.should_slice(size) == is_sliced


def test_with_offloaded_experts_a_short_prompt_that_proves_quick_vouches_only_for_its_own_size():
    planner = create_planner([0.011] * 43, has_offloaded_experts=True)
    run_prefill(planner, measure_size(16), [0.001] * 43)
    assert not planner.should_slice(measure_size(20))
    assert planner.should_slice(measure_size(64))


def test_a_chunk_that_proves_quick_is_no_longer_sliced():
    assert not create_planner([0.008] * 12).should_slice(measure_size())
