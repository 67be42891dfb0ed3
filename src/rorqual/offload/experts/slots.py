"""How the slots of an expert cache are shared between layers. Arithmetic alone."""

from collections.abc import Sequence
from typing import NamedTuple

from rorqual.errors import ConfigError
from rorqual.sizes import in_units

ALIGNMENT = 128  # of each tensor in an expert's record
_HASHED_SHARES = 3  # a hash spreads tokens evenly, so it has no rare experts to leave on the host


class RoutedLayer(NamedTuple):
    name: str
    experts: int  # on this rank
    hashed: bool
    record_bytes: int  # of one expert
    stored_bytes: int  # of all, as `resident_bytes` counts them


class ExpertShares(NamedTuple):
    """The layers' records have one size."""

    layers: Sequence[RoutedLayer]
    kept: Sequence[int]  # by layer, on the device
    buffers: int  # each stages all of one layer's other experts. With two, a layer fetches while the one before runs

    @property
    def record_bytes(self) -> int:
        return self.layers[0].record_bytes

    @property
    def total(self) -> int:
        return sum(layer.experts for layer in self.layers)

    @property
    def buffer_slots(self) -> int:
        return max(layer.experts - kept for layer, kept in zip(self.layers, self.kept, strict=True))

    @property
    def slots(self) -> int:
        return sum(self.kept) + self.buffers * self.buffer_slots

    @property
    def device_bytes(self) -> int:
        return self.slots * self.record_bytes

    @property
    def host_bytes(self) -> int:
        return (self.total - sum(self.kept)) * self.record_bytes


def smallest_cache_bytes(layers: Sequence[RoutedLayer]) -> int:
    return max(layer.experts * layer.record_bytes for layer in layers)


def share_slots(layers: Sequence[RoutedLayer], cache_bytes: int, most_buffers: int = 2) -> ExpertShares | None:
    """None if every expert fits."""
    slots, widest = cache_bytes // layers[0].record_bytes, max(layer.experts for layer in layers)
    if slots >= sum(layer.experts for layer in layers):
        return None
    if slots < widest:
        least = smallest_cache_bytes(layers)
        needs = f"one layer's experts, which take {least} bytes ({in_units(least)})"
        raise ConfigError(f"expert_cache_bytes={cache_bytes} is too small: it must hold {needs}")

    def at_level(level: int) -> ExpertShares:
        weighted = (level * layer.experts * (_HASHED_SHARES if layer.hashed else 1) // widest for layer in layers)
        kept = [min(layer.experts, share) for layer, share in zip(layers, weighted, strict=True)]
        return ExpertShares(layers, kept, most_buffers if slots >= 3 * widest else 1)

    shares = next(shares for shares in map(at_level, range(widest, -1, -1)) if shares.slots <= slots)
    wanting = [index for index, layer in enumerate(layers) if shares.kept[index] < layer.experts]
    lucky = wanting[: slots - shares.slots]
    return shares._replace(kept=[kept + (index in lucky) for index, kept in enumerate(shares.kept)])
