"""Tests how the scheduler interleaves a prefill's slices with decodes. `test_scheduler.py` adds random traffic."""

import pytest

from tests.support.simulation import MODELS, Simulation, next_token

NUM_LAYERS = 7
PROMPT = [1, 2, 0] * 5


def start_sliced_prefill(stream_tokens=100, **options):
    """Returns a simulation whose sequence 0 decodes, and whose sequence 1 has run its first layer."""
    simulation = Simulation(num_sliced_layers=NUM_LAYERS, snapshot_interval=1000, **options)
    simulation.add([0], max_tokens=stream_tokens)
    simulation.step()
    simulation.add(PROMPT, max_tokens=3)
    while not (simulation.last_step.layer_slice and simulation.last_step.layer_slice.end):
        simulation.step()
    return simulation


def list_steps_of_prefill(simulation):
    """Runs the sliced prefill to its end, and returns each step's slice, or None for a step of decodes."""
    layer_slices = []
    while simulation.scheduler.sliced_prefill:
        simulation.step()
        layer_slices.append(simulation.last_step.layer_slice)
    return layer_slices


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_slices_and_decodes_alternate(async_scheduling):
    layer_slices = list_steps_of_prefill(start_sliced_prefill(async_scheduling=async_scheduling))
    assert not any(layer_slices[::2])
    assert all(layer_slices[1::2])
    assert len(layer_slices) >= NUM_LAYERS


def test_the_remaining_layers_run_at_once_when_the_last_stream_ends():
    simulation = start_sliced_prefill()
    simulation.scheduler.abort(0)
    [layer_slice] = list_steps_of_prefill(simulation)
    assert (layer_slice.start, layer_slice.end) == (1, NUM_LAYERS)


@pytest.mark.parametrize("next_prompt_len", [2, 9])
def test_no_other_prefill_delays_the_decodes_that_follow_a_last_slice(next_prompt_len):
    """The short prompt is quick enough to share a step with decodes, but not with those that have just waited."""
    simulation = start_sliced_prefill()
    seq_id = simulation.add([2] * next_prompt_len, max_tokens=1)
    list_steps_of_prefill(simulation)
    simulation.step()
    assert all(chunk.token_ids is None for chunk in simulation.last_step.chunks)
    simulation.drain()
    assert simulation.output_token_ids[seq_id]


def test_a_sliced_prefill_has_the_whole_token_budget():
    simulation = start_sliced_prefill(token_budget=len(PROMPT))
    list_steps_of_prefill(simulation)
    [chunk] = simulation.last_step.chunks
    assert chunk.token_ids == PROMPT


def test_the_first_large_prefill_without_a_stream_is_measured_in_one_slice(monkeypatch):
    monkeypatch.setattr("rorqual.scheduler.slice_planner._MAX_UNMEASURED_TOKENS", 8)
    simulation = Simulation(num_sliced_layers=NUM_LAYERS, async_scheduling=True, snapshot_interval=1000)
    simulation.add([1] * 3 * 16, max_tokens=1)
    layer_ranges = []
    for _ in range(4):
        simulation.step()
        layer_slice = simulation.last_step.layer_slice
        layer_ranges.append(layer_slice and (layer_slice.start, layer_slice.end))
    assert layer_ranges == [(0, 0), (0, NUM_LAYERS), None, None]


def test_decodes_go_on_while_the_runner_prepares_the_prefill():
    simulation = start_sliced_prefill()
    simulation.is_slow_to_prepare = lambda: True
    for _ in range(5):
        simulation.step()
        assert simulation.last_step.layer_slice is None


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_that_arrives_during_a_pause_hits_the_finished_prefill(model):
    simulation = start_sliced_prefill(model=model)
    seq_id = simulation.add([*PROMPT, 1], max_tokens=1)
    simulation.drain()
    assert simulation.num_cached_tokens[seq_id] == len(PROMPT) - 1
    assert simulation.output_token_ids[seq_id] == [next_token([*PROMPT, 1])]


@pytest.mark.parametrize("aborts_prompt", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_decode_in_a_full_cache_waits_for_the_prefills_pages(model, aborts_prompt):
    layout = Simulation(model=model).layout
    num_pages = layout.num_pages_for(1) + layout.num_pages_for(len(PROMPT))
    simulation = start_sliced_prefill(stream_tokens=10, model=model, num_pages=num_pages)
    if aborts_prompt:
        simulation.scheduler.abort(1)
    layer_slices = list_steps_of_prefill(simulation)

    assert layer_slices[-2] is not None  # The stream has filled its page, so no decode precedes the last slice.
    assert simulation.scheduler.make_stats().preemptions == 0
    simulation.drain()
    assert len(simulation.output_token_ids[0]) == 10
