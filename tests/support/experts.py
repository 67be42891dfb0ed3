"""Sizes an expert cache for a test's checkpoint."""

from rorqual.checkpoint.routed_experts import find_cacheable_layers
from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader


def expert_cache_options(folder, num_layers, float_bytes=4, **options):
    """Returns the engine options with an expert cache that holds as many experts as `num_layers` layers have.

    The number may be fractional, and 1 is the smallest that the engine accepts.
    """
    loader = ModelLoader(EngineConfig(model=str(folder), **options), folder)
    largest_layer = max(find_cacheable_layers(loader.manifest, float_bytes), key=lambda layer: layer.num_experts)
    num_slots = int(num_layers * largest_layer.num_experts)
    return options | {"expert_cache_bytes": num_slots * largest_layer.expert_bytes}
