"""Compiles, with no GPU, every kernel that engines would: `python -m tests.support.offline CAPABILITY ENGINES`.

ENGINES is a JSON list of engine options. Each model is built on torch's meta device and rehearsed.
One JSON line is printed for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from rorqual.checkpoint.routed import cacheable_layers
from rorqual.checkpoint.weights import Weights
from rorqual.config import EngineConfig
from rorqual.kv_cache.cache import Arena
from rorqual.models.loader import Loader
from rorqual.offload.experts.cache import ExpertCache
from rorqual.offload.experts.slots import share_slots
from rorqual.ops.common.launch import compile_only
from rorqual.parallel.mesh import Mesh
from rorqual.runner.memory import workspace_floats
from rorqual.runner.model_runner import Runner
from rorqual.runner.resolved_config import settle
from tests.support.checkpoints import meta_tensor

META = torch.device("meta")


class AbsentGPU:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)).groups()
    constants = [value for value in kernel.src.constants.values() if isinstance(value, int)]
    usage = {"registers": int(registers), "stack": int(stack), "shared": kernel.metadata.shared}
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        **usage,
        "constants": constants,
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
    }


def meta_runner(**options):
    config = EngineConfig(load_format="dummy", device="cpu", **options)
    loader = Loader(config, Path(config.model))
    architecture, specs = loader.architecture, loader.manifest
    settings = replace(settle(config, architecture, loader.stored_dtype, torch.device("cpu")), device=META)
    layers, size = cacheable_layers(specs, settings.dtype.itemsize), config.expert_cache_bytes
    experts = size and ExpertCache(share_slots(layers, size), META)
    weights = Weights(specs, lambda name: meta_tensor(specs[name]), META, settings.dtype, expert_cache=experts)
    model = architecture.build(weights, settings.layout)
    drafter = loader.build_drafter(model, weights, settings.layout)
    workspace = workspace_floats(settings, settings.max_length)
    arena = Arena(settings.layout, 64, settings.max_sequences + 1, settings.max_length, workspace, META)
    return Runner(model, drafter, arena, architecture.vocab_size, settings, Mesh())


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGPU(int(sys.argv[1])))
    with compile_only() as kernels:
        for options in json.loads(sys.argv[2]):
            meta_runner(**options).rehearse()
    for kernel in kernels:
        print(json.dumps(resources(kernel)))
