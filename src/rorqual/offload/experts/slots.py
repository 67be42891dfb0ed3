"""How the slots of an expert cache are shared between layers. Arithmetic alone."""

from collections.abc import Sequence
from typing import NamedTuple

from rorqual.errors import ConfigError
from rorqual.sizes import format_bytes

TENSOR_ALIGNMENT_BYTES = 128  # of each tensor in an expert's record
_HASH_ROUTED_WEIGHT = 3  # a hash spreads tokens evenly, so it has no rare experts to leave on the host


class RoutedLayer(NamedTuple):
    name: str
    num_experts: int  # on this rank
    is_hash_routed: bool
    expert_bytes: int  # of one expert
    stored_bytes: int  # of all, as `resident_bytes` counts them


class SlotAllocation(NamedTuple):
    """The layers' records have one size."""

    layers: Sequence[RoutedLayer]
    num_resident: Sequence[int]  # by layer, on the device
    num_staging_buffers: (
        int  # each stages all of one layer's other experts. With two, a layer fetches while the one before runs
    )

    @property
    def expert_bytes(self) -> int:
        return self.layers[0].expert_bytes

    @property
    def num_experts(self) -> int:
        return sum(layer.num_experts for layer in self.layers)

    @property
    def slots_per_staging_buffer(self) -> int:
        return max(layer.num_experts - kept for layer, kept in zip(self.layers, self.num_resident, strict=True))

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
    return max(layer.num_experts * layer.expert_bytes for layer in layers)


def allocate_expert_slots(
    layers: Sequence[RoutedLayer], cache_bytes: int, most_buffers: int = 2
) -> SlotAllocation | None:
    """None if every expert fits."""
    slots, widest = cache_bytes // layers[0].expert_bytes, max(layer.num_experts for layer in layers)
    if slots >= sum(layer.num_experts for layer in layers):
        return None
    if slots < widest:
        least = min_cache_bytes(layers)
        needs = f"one layer's experts, which take {least} bytes ({format_bytes(least)})"
        raise ConfigError(f"expert_cache_bytes={cache_bytes} is too small: it must hold {needs}")

    def at_level(level: int) -> SlotAllocation:
        weighted = (
            level * layer.num_experts * (_HASH_ROUTED_WEIGHT if layer.is_hash_routed else 1) // widest
            for layer in layers
        )
        kept = [min(layer.num_experts, share) for layer, share in zip(layers, weighted, strict=True)]
        return SlotAllocation(layers, kept, most_buffers if slots >= 3 * widest else 1)

    shares = next(shares for shares in map(at_level, range(widest, -1, -1)) if shares.num_slots <= slots)
    wanting = [index for index, layer in enumerate(layers) if shares.num_resident[index] < layer.num_experts]
    lucky = wanting[: slots - shares.num_slots]
    return shares._replace(num_resident=[kept + (index in lucky) for index, kept in enumerate(shares.num_resident)])
