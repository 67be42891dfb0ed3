"""Checks which experts the cache keeps under synthetic routing, and how its slots are divided between layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.offload.experts.cache import ExpertCache
from rorqual.offload.experts.slots import RoutedLayer, SlotAllocation, allocate_expert_slots
from rorqual.ops.expert_moves import USAGE_DECAY_ASSIGNMENTS
from rorqual.ops.linear import LinearWeight
from tests.support.driving import DEVICE
from tests.support.kernel_checker import KernelChecker

NUM_EXPERTS = 32
NUM_RESIDENT = 12
TOP_K = 2
TOKENS_PER_STEP = 4
EXPERT_BYTES = 128


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def describe_layer(name, num_experts, is_hash_routed=False, expert_bytes=EXPERT_BYTES):
    return RoutedLayer(
        name=name, num_experts=num_experts, is_hash_routed=is_hash_routed, expert_bytes=expert_bytes, stored_bytes=0
    )


def build_cached_layer(floats_per_expert=32):
    """Returns a cache's only layer. All weights of an expert equal its id, so a slot shows which expert it holds."""
    routed_layer = describe_layer("only", NUM_EXPERTS, expert_bytes=4 * floats_per_expert)
    allocation = SlotAllocation(layers=[routed_layer], num_resident=[NUM_RESIDENT], num_staging_buffers=1)
    layer = ExpertCache(allocation, torch.device(DEVICE)).layers["only"]
    layer.load_experts(
        [LinearWeight(torch.full((1, floats_per_expert), float(expert_id), device=DEVICE))]
        for expert_id in range(NUM_EXPERTS)
    )
    return layer


def build_popularity(popular_experts, other_weight):
    """Returns [NUM_EXPERTS] routing weights, which are 1 for the popular experts."""
    popularity = torch.full((NUM_EXPERTS,), float(other_weight))
    popularity[list(popular_experts)] = 1
    return popularity


def run_steps(layer, popularity, num_steps, num_tokens=TOKENS_PER_STEP):
    """Routes random tokens through the layer, checks the cache's contents, and returns the hit rate."""
    hits_before, misses_before, fetched_bytes_before = layer.cache.read_traffic()
    slots = layer.cache.slots.view(torch.float32)
    for _ in range(num_steps):
        topk_indices = popularity.expand(num_tokens, -1).multinomial(TOP_K).int().to(DEVICE)
        layer.fetch(topk_indices)
        # Each expert that the step needs is in the slot that the slot map gives.
        slot_indices = layer.residency.slot_maps[0, topk_indices]
        assert slots[slot_indices].eq(topk_indices[..., None]).all()

    # No expert is lost, and none is held twice.
    device_expert_ids = slots[:NUM_RESIDENT].mean(1).tolist()
    host_expert_ids = layer.host_buffer.view(torch.float32).mean(1).tolist()
    assert sorted(device_expert_ids + host_expert_ids) == list(range(NUM_EXPERTS))

    hits, misses, fetched_bytes = layer.cache.read_traffic()
    hits -= hits_before
    misses -= misses_before
    assert fetched_bytes - fetched_bytes_before == misses * slots[0].nbytes
    return hits / (hits + misses)


def find_resident_experts(layer):
    return set((layer.residency.locations >= 0).nonzero().flatten().tolist())


def test_the_cache_follows_a_change_in_routing():
    layer = build_cached_layer()
    num_decay_steps = USAGE_DECAY_ASSIGNMENTS * NUM_EXPERTS // (TOKENS_PER_STEP * TOP_K)
    for popular_experts in (range(20, 32), range(4, 16)):
        popularity = build_popularity(popular_experts, other_weight=0.02)
        assert run_steps(layer, popularity, num_steps=4) < 0.75
        run_steps(layer, popularity, num_decay_steps)
        assert find_resident_experts(layer) == set(popular_experts)
        assert run_steps(layer, popularity, num_steps=50) > 0.9


def test_neither_a_sweep_nor_one_long_prompt_evicts_the_popular_experts():
    """Either would flush an LRU cache."""
    layer = build_cached_layer()
    popular_experts = range(10, 22)
    other_experts = [*range(10), *range(22, 32)]
    run_steps(layer, build_popularity(popular_experts, other_weight=0), num_steps=150)

    for expert_id in other_experts[::2]:
        run_steps(layer, build_popularity([expert_id, expert_id + 1], other_weight=0), num_steps=1, num_tokens=1)
    run_steps(layer, build_popularity(other_experts, other_weight=0), num_steps=1, num_tokens=8192)
    assert find_resident_experts(layer) == set(popular_experts)


def test_a_step_that_needs_every_expert_evicts_none():
    layer = build_cached_layer()
    hit_rate = run_steps(layer, torch.ones(NUM_EXPERTS), num_steps=2, num_tokens=500)
    assert hit_rate == NUM_RESIDENT / NUM_EXPERTS
    assert find_resident_experts(layer) == set(range(NUM_RESIDENT))


def test_the_kernels_match_the_reference_implementations(kernels, monkeypatch):
    layer = build_cached_layer(floats_per_expert=4128)
    checker = KernelChecker(monkeypatch)
    phases = [(range(20, 32), 4), (range(0, 32, 3), 1), (range(32), 300), (range(15), 6)]
    for popular_experts, num_tokens in phases:
        run_steps(layer, build_popularity(popular_experts, other_weight=0.05), num_steps=2, num_tokens=num_tokens)

    assert checker.calls["move_experts"] == 8
    admitted_experts = find_resident_experts(layer) - set(range(NUM_RESIDENT))
    assert len(admitted_experts) > 4


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    layer_shapes=st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=9),
    fraction=st.floats(0, 1),
)
def test_an_allocation_fits_and_leaves_few_slots_unused(layer_shapes, fraction):
    layers = [
        describe_layer(str(layer_idx), num_experts, is_hash_routed)
        for layer_idx, (num_experts, is_hash_routed) in enumerate(layer_shapes)
    ]
    min_slots = max(layer.num_experts for layer in layers)
    total_experts = sum(layer.num_experts for layer in layers)
    num_slots = min_slots + int(fraction * (total_experts - min_slots))

    # The cache is one byte short of another slot.
    allocation = allocate_expert_slots(layers, EXPERT_BYTES * (num_slots + 1) - 1)
    assert (allocation is None) == (num_slots == total_experts)
    if allocation:
        assert num_slots - 3 * len(layers) <= allocation.num_slots <= num_slots
        for layer, num_resident in zip(layers, allocation.num_resident, strict=True):
            assert 0 <= layer.num_experts - num_resident <= allocation.slots_per_staging_buffer


def test_a_hash_routed_layer_gets_three_times_the_slots():
    layers = [describe_layer(str(layer_idx), 100, is_hash_routed=layer_idx == 0) for layer_idx in range(20)]
    expected_resident = [60] + [20] * 19
    num_staging_slots = 2 * 80
    allocation = allocate_expert_slots(layers, EXPERT_BYTES * (sum(expected_resident) + num_staging_slots))
    assert allocation.num_resident == expected_resident
