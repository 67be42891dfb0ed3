"""Compiles the kernels that some engines would launch on a given GPU, without needing any GPU.

Each model is built on torch's meta device and warmed up. One line of JSON is printed for each variant of each kernel:

    python -m tests.support.offline 90 '[{"model": "path/to/model", "dtype": "bfloat16"}]'
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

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
from tests.support.pdl import stores_before_pdl_wait

META = torch.device("meta")
NUM_PAGES = 64
# Only these kernels choose among many tiles. The variants of the others differ in formats and head sizes.
MATMUL_KERNELS = {"_grouped_matmul_kernel", "_moe_matmul_kernel"}


class OfflineDriver:
    """Stands in for Triton's CUDA driver. It names a GPU to compile for, and cannot launch anything."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, warp_size=32)

    def launcher_cls(self, source, metadata):
        return None


def build_meta_runner(**options):
    """Builds the `ModelRunner` of an engine with these options, with all its tensors on the meta device."""
    config = EngineConfig(load_format="dummy", device="cpu", **options)
    loader = ModelLoader(config, Path(config.model))
    architecture = loader.architecture
    manifest = loader.manifest
    resolved = resolve_config(config, architecture, loader.checkpoint_dtype, torch.device("cpu"))
    resolved = replace(resolved, device=META)

    expert_cache = None
    if config.expert_cache_bytes:
        layers = find_cacheable_layers(manifest, resolved.dtype.itemsize)
        expert_cache = ExpertCache(allocate_expert_slots(layers, config.expert_cache_bytes), META)
    weights = WeightLoader(
        manifest,
        read_tensor=lambda name: meta_tensor(manifest[name]),
        device=META,
        dtype=resolved.dtype,
        expert_cache=expert_cache,
    )
    model = architecture.build_model(weights, resolved.layout)
    drafter = loader.build_drafter(model, weights, resolved.layout)

    workspace_floats = count_workspace_floats(resolved, resolved.max_model_len)
    num_page_table_rows = resolved.max_num_seqs + 1  # Padding has a row of its own.
    kv_cache = KVCache(resolved.layout, NUM_PAGES, num_page_table_rows, resolved.max_model_len, workspace_floats, META)
    return ModelRunner(
        model=model,
        drafter=drafter,
        kv_cache=kv_cache,
        vocab_size=architecture.vocab_size,
        resolved_config=resolved,
        mesh=Mesh(),
    )


def skip_smaller_matmul_tiles():
    """Returns a context in which a matmul compiles only if its tile is the largest so far for its operands' formats.

    The largest tile needs the most shared memory. Warm-up starts with the largest batch, so that tile comes early.
    """
    run = triton.JITFunction.run
    max_tile_sizes = Counter()

    def run_unless_smaller(kernel, *args, **kwargs):
        if kernel.__name__ in MATMUL_KERNELS:
            x, weights = args[:2]
            formats = (kernel.__name__, x.values_ptr.dtype, weights.values_ptr.dtype, weights.block_size.value)
            tile_size = kwargs["BLOCK_M"] * kwargs["BLOCK_N"]
            if tile_size <= max_tile_sizes[formats]:
                return None
            max_tile_sizes[formats] = tile_size
        return run(kernel, *args, **kwargs)

    return patch.object(triton.JITFunction, "run", run_unless_smaller)


def describe_kernel(kernel):
    """Returns what one compiled variant of a kernel uses, and whether it is safe to start early."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    num_registers, stack_bytes = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": kernel.name,
        "constants": [value for value in kernel.src.constants.values() if isinstance(value, int)],
        "num_warps": kernel.metadata.num_warps,
        "num_registers": int(num_registers),
        "stack_bytes": int(stack_bytes),
        "shared_bytes": kernel.metadata.shared,
        "has_pdl_wait": "griddepcontrol.wait" in kernel.asm["ptx"],
        "stores_before_pdl_wait": stores_before_pdl_wait(kernel.asm["ttgir"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", type=int, help="the compute capability without its dot, such as 90")
    parser.add_argument("engines", type=json.loads, help="a JSON list that holds each engine's options")
    parser.add_argument("--largest-tiles", action="store_true", help="skip the matmuls' smaller tiles")
    args = parser.parse_args()

    triton.runtime.driver.set_active(OfflineDriver(args.arch))
    target = Target(divmod(args.arch, 10))
    tile_filter = skip_smaller_matmul_tiles() if args.largest_tiles else nullcontext()
    with use_target(target), tile_filter, compile_only() as kernels:
        for options in args.engines:
            build_meta_runner(**options).warm_up()

    for kernel in kernels:
        if kernel is not None:  # A skipped launch has no kernel.
            print(json.dumps(describe_kernel(kernel)))


if __name__ == "__main__":
    main()
