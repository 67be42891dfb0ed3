"""Makes torch report GPUs that are not there, for code that only asks about them."""

from types import SimpleNamespace

import torch

from rorqual.runner import memory
from rorqual.runner import resolved_config as settings

GIB = 1 << 30


def fake_gpus(monkeypatch, *gpus, host_bytes=1024 * GIB):
    """Each GPU is a result of `gpu`, and `host` is the host's available memory."""

    def at(device):
        return gpus[device.index if isinstance(device, torch.device) else device]

    answers = {
        "is_available": lambda: bool(gpus),
        "device_count": lambda: len(gpus),
        "empty_cache": lambda: None,
        "get_device_name": lambda device: at(device).name,
        "get_device_capability": lambda device: at(device).capability,
        "get_device_properties": at,
        "mem_get_info": lambda device: (at(device).free, at(device).total),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(memory, "available_host_bytes", lambda: host_bytes)
    monkeypatch.setattr(settings, "check_toolchain", lambda: None)


def make_gpu(name="H100", capability=(9, 0), total_bytes=80 * GIB, free_bytes=None, integrated=False):
    return SimpleNamespace(
        name=name,
        capability=capability,
        total=total_bytes,
        free=free_bytes or total_bytes,
        is_integrated=int(integrated),
    )
