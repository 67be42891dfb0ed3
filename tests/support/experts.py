from rorqual.checkpoint.routed_experts import find_cacheable_layers
from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader


def expert_cache_options(folder, layers, float_bytes=4, **options):
    """Engine options for a cache with room for the experts of so many layers. 1 is the smallest legal one."""
    loader = ModelLoader(EngineConfig(model=str(folder), **options), folder)
    widest = max(find_cacheable_layers(loader.manifest, float_bytes), key=lambda layer: layer.num_experts)
    return options | {"expert_cache_bytes": int(layers * widest.num_experts) * widest.expert_bytes}
