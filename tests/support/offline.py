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

from rorqual.checkpoint.routed_experts import find_cacheable_layers
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import EngineConfig
from rorqual.device.target import Target, use_target
from rorqual.kv_cache.cache import KVCache
from rorqual.models.loader import ModelLoader
from rorqual.offload.experts.cache import ExpertCache
from rorqual.offload.experts.slots import allocate_expert_slots
from rorqual.ops.common.launch import compile_only
from rorqual.parallel.mesh import Mesh
from rorqual.runner.memory import count_workspace_floats
from rorqual.runner.model_runner import ModelRunner
from rorqual.runner.resolved_config import resolve_config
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
    loader = ModelLoader(config, Path(config.model))
    architecture, specs = loader.architecture, loader.manifest
    settings = replace(resolve_config(config, architecture, loader.checkpoint_dtype, torch.device("cpu")), device=META)
    layers, size = find_cacheable_layers(specs, settings.dtype.itemsize), config.expert_cache_bytes
    experts = size and ExpertCache(allocate_expert_slots(layers, size), META)
    weights = WeightLoader(specs, lambda name: meta_tensor(specs[name]), META, settings.dtype, expert_cache=experts)
    model = architecture.build_model(weights, settings.layout)
    drafter = loader.build_drafter(model, weights, settings.layout)
    workspace = count_workspace_floats(settings, settings.max_model_len)
    arena = KVCache(settings.layout, 64, settings.max_num_seqs + 1, settings.max_model_len, workspace, META)
    return ModelRunner(model, drafter, arena, architecture.vocab_size, settings, Mesh())


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGPU(int(sys.argv[1])))
    with use_target(Target(divmod(int(sys.argv[1]), 10))), compile_only() as kernels:
        for options in json.loads(sys.argv[2]):
            meta_runner(**options).warm_up()
    for kernel in kernels:
        print(json.dumps(resources(kernel)))
