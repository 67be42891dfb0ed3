"""Makes torch report GPUs that do not exist, for code that only asks about them and runs nothing on them."""

from dataclasses import dataclass

import torch

from rorqual.runner import memory, resolved_config

GIB = 1 << 30


@dataclass
class FakeGPU:
    """Stands in for the result of `torch.cuda.get_device_properties`, and also holds the GPU's free memory."""

    name: str
    major: int
    minor: int
    is_integrated: bool
    total_memory: int
    free_memory: int
    multi_processor_count: int = 132


def make_gpu(name="H100", capability=(9, 0), total_bytes=80 * GIB, free_bytes=None, integrated=False):
    """Describes a GPU for `fake_gpus`. All of its memory is free by default."""
    major, minor = capability
    return FakeGPU(
        name=name,
        major=major,
        minor=minor,
        is_integrated=integrated,
        total_memory=total_bytes,
        free_memory=free_bytes or total_bytes,
    )


def fake_gpus(monkeypatch, *gpus, host_bytes=1024 * GIB):
    """Makes the machine appear to have these GPUs, `host_bytes` of available memory and a working C compiler."""

    def find_gpu(device):
        return gpus[device.index if isinstance(device, torch.device) else device]

    cuda_functions = {
        "is_available": lambda: bool(gpus),
        "device_count": lambda: len(gpus),
        "empty_cache": lambda: None,
        "get_device_properties": find_gpu,
        "mem_get_info": lambda device: (find_gpu(device).free_memory, find_gpu(device).total_memory),
    }
    # torch's `get_device_name` and `get_device_capability` answer from `get_device_properties`.
    for name, function in cuda_functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(memory, "available_host_bytes", lambda: host_bytes)
    monkeypatch.setattr(resolved_config, "check_toolchain", lambda: None)
