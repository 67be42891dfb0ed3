"""What an expert cache keeps, on made-up traffic, and how its slots are shared."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.offload.experts.cache import ExpertCache
from rorqual.offload.experts.slots import RoutedLayer, SlotAllocation, allocate_expert_slots
from rorqual.ops.expert_moves import USAGE_DECAY_ASSIGNMENTS
from rorqual.ops.linear import LinearWeight
from tests.support.driving import DEVICE
from tests.support.shadow import KernelChecker

EXPERTS, KEPT, CHOICES = 32, 12, 2


def numbered_layer(words=32):
    """Each expert's weights are its own number."""
    shares = SlotAllocation([RoutedLayer("only", EXPERTS, False, 4 * words, 0)], [KEPT], 1)
    layer = ExpertCache(shares, torch.device(DEVICE)).layers["only"]
    layer.load_experts(
        [LinearWeight(torch.full((1, words), float(expert), device=DEVICE))] for expert in range(EXPERTS)
    )
    return layer


def serve(layer, popularity, steps, tokens=4):
    """Returns the hit rate. In every step, each needed expert must be in the slot that is listed for it."""
    before, slots = layer.cache.read_traffic(), layer.cache.slots.view(torch.float32)
    for _ in range(steps):
        experts = popularity.expand(tokens, -1).multinomial(CHOICES).int().to(DEVICE)
        layer.fetch(experts)
        assert slots[layer.residency.slot_maps[0, experts]].eq(experts[..., None]).all()
    homes = [*slots[:KEPT].mean(1).tolist(), *layer.host_buffer.view(torch.float32).mean(1).tolist()]
    assert sorted(homes) == [*range(EXPERTS)]  # none is lost, and none is held twice
    hits, misses, fetched = (now - then for now, then in zip(layer.cache.read_traffic(), before, strict=True))
    assert fetched == misses * slots[0].nbytes
    return hits / (hits + misses)


def kept(layer):
    return set((layer.residency.locations >= 0).nonzero().flatten().tolist())


def favouring(experts, others):
    return torch.full((EXPERTS,), float(others)).index_fill_(0, torch.tensor([*experts]), 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_it_follows_the_traffic_when_that_changes():
    layer, memory = numbered_layer(), USAGE_DECAY_ASSIGNMENTS * EXPERTS // (4 * CHOICES)  # in steps
    for popular in range(20, 32), range(4, 16):
        first = serve(layer, favouring(popular, 0.02), 4)
        serve(layer, favouring(popular, 0.02), memory)
        assert kept(layer) == set(popular) and first < 0.75 < 0.9 < serve(layer, favouring(popular, 0.02), 50)


def test_neither_a_sweep_nor_one_long_prompt_evicts_what_is_used_often():
    """Both would empty a cache that kept the most recent."""
    layer, popular, others = numbered_layer(), range(10, 22), [*range(10), *range(22, 32)]
    serve(layer, favouring(popular, 0), 150)
    for expert in others[::2]:
        serve(layer, favouring([expert, expert + 1], 0), 1, tokens=1)
    serve(layer, favouring(others, 0), 1, tokens=8192)
    assert kept(layer) == set(popular)


def test_a_step_may_need_every_expert():
    layer = numbered_layer()
    assert serve(layer, torch.ones(EXPERTS), 2, tokens=500) == KEPT / EXPERTS and kept(layer) == set(range(KEPT))


def test_the_kernels_match_their_twins(kernels, monkeypatch):
    layer, shadow = numbered_layer(words=4128), KernelChecker(monkeypatch)
    for popular, tokens in (range(20, 32), 4), (range(0, 32, 3), 1), (range(32), 300), (range(15), 6):
        serve(layer, favouring(popular, 0.05), 2, tokens)
    assert shadow.calls["move_experts"] == 8 and len(kept(layer) - set(range(KEPT))) > 4


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=9), st.floats(0, 1))
def test_shares_fit_and_leave_little_unused(shapes, share):
    layers = [RoutedLayer(str(index), *shape, 128, 0) for index, shape in enumerate(shapes)]
    widest, total = max(count for count, _ in shapes), sum(count for count, _ in shapes)
    slots = widest + int(share * (total - widest))
    shares = allocate_expert_slots(layers, 128 * slots + 127)
    assert (shares is None) == (slots == total)
    if shares:
        assert slots - 3 * len(layers) <= shares.num_slots <= slots
        assert all(
            0 <= layer.num_experts - kept <= shares.slots_per_staging_buffer
            for layer, kept in zip(layers, shares.num_resident, strict=True)
        )


def test_a_hashed_layer_keeps_three_shares():
    layers = [RoutedLayer(str(index), 100, index == 0, 128, 0) for index in range(20)]
    assert allocate_expert_slots(layers, 128 * (60 + 19 * 20 + 2 * 80)).num_resident == [60, *[20] * 19]
