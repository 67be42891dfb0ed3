"""Finds the routed experts in a manifest, for an expert cache."""

import math
import re
from collections import Counter, defaultdict

from rorqual.checkpoint.manifest import FP4, FP8, Manifest, count_resident_bytes
from rorqual.offload.experts.slots import TENSOR_ALIGNMENT_BYTES, RoutedLayer
from rorqual.sizes import round_up

_EXPERT_NAME = re.compile(r"(?P<layer>.+)\.experts\.(?P<number>\d+)\.")


def find_cacheable_layers(manifest: Manifest, float_bytes: int) -> list[RoutedLayer]:
    """In order. Slots have one size, so a layer whose experts have an unusual format stays out of the cache."""
    found: dict[str, dict[str, Manifest]] = defaultdict(lambda: defaultdict(dict))
    for name, spec in manifest.items():
        if spec.is_loaded and (match := _EXPERT_NAME.match(name)):
            found[match["layer"]][match["number"]][name] = spec
    layers = []
    for name, experts in found.items():
        first = next(iter(experts.values()))
        record = sum(_count_slot_bytes(tensor, first, float_bytes) for tensor in first if tensor.endswith(".weight"))
        hashed, stored = f"{name}.gate.tid2eid" in manifest, len(experts) * count_resident_bytes(first, float_bytes)
        layers.append(RoutedLayer(name, len(experts), hashed, record, stored))
    usual = Counter(layer.expert_bytes for layer in layers).most_common(1)
    return [layer for layer in layers if layer.expert_bytes == usual[0][0]]


def _count_slot_bytes(name: str, specs: Manifest, float_bytes: int) -> int:
    """Of a weight and its scales as `Matrix` lays them out, with room to align each part."""
    rows, columns = specs[name].local_shape
    parts = [rows * columns * float_bytes]
    if specs[name].dtype == FP4:
        parts = [rows * 64 * math.ceil(columns / 64), rows * 4 * math.ceil(columns / 64), rows]
    elif specs[name].dtype == FP8:
        parts = [rows * columns, 4 * specs[name.removesuffix("weight") + "scale"].local_bytes]
    return sum(round_up(part, TENSOR_ALIGNMENT_BYTES) for part in parts)
