"""Divides the slots of an expert cache between the layers. It allocates no memory, so the memory plan can use it."""

from collections.abc import Sequence
from typing import NamedTuple

from rorqual.errors import ConfigError
from rorqual.sizes import format_bytes

# Each of an expert's tensors starts at a multiple of this many bytes in its slot.
TENSOR_ALIGNMENT_BYTES = 128
# A hash-routed layer gets this many times as many slots, because a hash spreads tokens evenly and no expert is rare.
_HASH_ROUTED_WEIGHT = 3
# A second staging buffer is worth its memory only if the cache can hold all experts of this many layers.
_MIN_LAYERS_FOR_TWO_BUFFERS = 3


class RoutedLayer(NamedTuple):
    """The routed experts that one rank has of one MoE layer."""

    name: str
    num_experts: int
    is_hash_routed: bool  # The token id alone chooses the experts.
    expert_bytes: int  # The size of one expert in a slot, with the padding that aligns its tensors.
    stored_bytes: int  # The size of all these experts, as `count_resident_bytes` counts them.


class SlotAllocation(NamedTuple):
    """The numbers of resident slots and of staging buffers. The experts of all layers have the same size."""

    layers: Sequence[RoutedLayer]
    # For each layer, the number of its experts that are in device memory.
    num_resident: Sequence[int]
    # A staging buffer can hold all of one layer's offloaded experts. With two buffers, a layer fetches its experts
    # while the previous layer runs.
    num_staging_buffers: int

    @property
    def expert_bytes(self) -> int:
        return self.layers[0].expert_bytes

    @property
    def num_experts(self) -> int:
        return sum(layer.num_experts for layer in self.layers)

    @property
    def slots_per_staging_buffer(self) -> int:
        return max(
            layer.num_experts - num_resident for layer, num_resident in zip(self.layers, self.num_resident, strict=True)
        )

    @property
    def num_slots(self) -> int:
        return sum(self.num_resident) + self.num_staging_buffers * self.slots_per_staging_buffer

    @property
    def device_bytes(self) -> int:
        return self.num_slots * self.expert_bytes

    @property
    def host_bytes(self) -> int:
        return (self.num_experts - sum(self.num_resident)) * self.expert_bytes


def min_cache_bytes(layers: Sequence[RoutedLayer]) -> int:
    """Returns the size of the smallest expert cache, which is one staging buffer for the largest layer."""
    return max(layer.num_experts * layer.expert_bytes for layer in layers)


def allocate_expert_slots(
    layers: Sequence[RoutedLayer], cache_bytes: int, max_staging_buffers: int = 2
) -> SlotAllocation | None:
    """Divides `cache_bytes` between the layers and the staging buffers. Returns None if every expert fits."""
    num_slots = cache_bytes // layers[0].expert_bytes
    max_layer_experts = max(layer.num_experts for layer in layers)
    if num_slots >= sum(layer.num_experts for layer in layers):
        return None
    if num_slots < max_layer_experts:
        min_bytes = min_cache_bytes(layers)
        raise ConfigError(
            f"expert_cache_bytes={cache_bytes} is too small: it must hold one layer's experts, "
            f"which take {min_bytes} bytes ({format_bytes(min_bytes)})"
        )
    has_room_for_two_buffers = num_slots >= _MIN_LAYERS_FOR_TWO_BUFFERS * max_layer_experts
    num_staging_buffers = max_staging_buffers if has_room_for_two_buffers else 1

    # Every layer keeps the fraction `numerator / max_layer_experts` of its experts, which is lowered until all fit.
    for numerator in range(max_layer_experts, -1, -1):
        num_resident = [_count_resident(layer, numerator, max_layer_experts) for layer in layers]
        allocation = SlotAllocation(layers, num_resident, num_staging_buffers)
        if allocation.num_slots <= num_slots:
            break

    # The slots that are left go to the first layers that still have experts on the host, one to each.
    num_unused_slots = num_slots - allocation.num_slots
    partial_layer_indices = [i for i, layer in enumerate(layers) if num_resident[i] < layer.num_experts]
    for i in partial_layer_indices[:num_unused_slots]:
        num_resident[i] += 1
    return SlotAllocation(layers, num_resident, num_staging_buffers)


def _count_resident(layer: RoutedLayer, numerator: int, denominator: int) -> int:
    weight = _HASH_ROUTED_WEIGHT if layer.is_hash_routed else 1
    return min(layer.num_experts, numerator * layer.num_experts * weight // denominator)
