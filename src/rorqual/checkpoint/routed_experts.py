"""Finds the layers of routed experts in a manifest, and measures them for the expert cache."""

import re
from collections import Counter, defaultdict

from rorqual.checkpoint.manifest import FP4, FP8, Manifest, count_resident_bytes, get_scale_name
from rorqual.offload.experts.slots import TENSOR_ALIGNMENT_BYTES, RoutedLayer
from rorqual.ops.common.formats import FP4_GROUP_SIZE
from rorqual.ops.linear import FP4_TILE_SIZE
from rorqual.sizes import round_up

_EXPERT_NAME = re.compile(r"(?P<layer>.+)\.experts\.(?P<expert_idx>\d+)\.")


def find_cacheable_layers(manifest: Manifest, float_bytes: int) -> list[RoutedLayer]:
    """Returns the MoE layers whose experts can go in the expert cache, in the manifest's order.

    The cache's slots all have one size, so it takes only the layers whose experts have the most common size.
    `float_bytes` is the size of the dtype that holds unquantized weights.
    """
    experts_by_layer: dict[str, dict[str, Manifest]] = defaultdict(lambda: defaultdict(dict))
    for name, spec in manifest.items():
        match = _EXPERT_NAME.match(name)
        if match and spec.is_loaded:
            experts_by_layer[match["layer"]][match["expert_idx"]][name] = spec
    if not experts_by_layer:
        return []

    layers = []
    for layer_name, experts in experts_by_layer.items():
        # The experts of a layer are all alike, so the first one stands for them.
        expert_specs = next(iter(experts.values()))
        weight_names = [name for name in expert_specs if name.endswith(".weight")]
        layer = RoutedLayer(
            name=layer_name,
            num_experts=len(experts),
            is_hash_routed=f"{layer_name}.gate.tid2eid" in manifest,
            expert_bytes=sum(_count_slot_bytes(name, expert_specs, float_bytes) for name in weight_names),
            stored_bytes=len(experts) * count_resident_bytes(expert_specs, float_bytes),
        )
        layers.append(layer)

    [(slot_bytes, _)] = Counter(layer.expert_bytes for layer in layers).most_common(1)
    return [layer for layer in layers if layer.expert_bytes == slot_bytes]


def _count_slot_bytes(weight_name: str, specs: Manifest, float_bytes: int) -> int:
    """Returns the bytes that the tensors of one `LinearWeight` take in a slot, with each tensor aligned."""
    spec = specs[weight_name]
    num_rows, num_columns = spec.local_shape
    if spec.dtype == FP4:
        # A stored column holds two channels. Besides its values and scales, each row has a byte for its top exponent.
        num_channels = round_up(2 * num_columns, FP4_TILE_SIZE)
        tensor_bytes = [num_rows * num_channels // 2, num_rows * num_channels // FP4_GROUP_SIZE, num_rows]
    elif spec.dtype == FP8:
        # Each one-byte scale is widened to float32.
        tensor_bytes = [num_rows * num_columns, 4 * specs[get_scale_name(weight_name)].local_bytes]
    else:
        tensor_bytes = [num_rows * num_columns * float_bytes]
    return sum(round_up(num_bytes, TENSOR_ALIGNMENT_BYTES) for num_bytes in tensor_bytes)
