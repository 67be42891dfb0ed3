"""The machine that a plan is for: this one, checked and measured as the engine would, or one that flags describe."""

import sys
from typing import NamedTuple

import torch

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.interface import Architecture
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.memory import AvailableMemory
from rorqual.runner.resolved_config import find_device, min_compute_capability


class PlannedMachine(NamedTuple):
    memory: AvailableMemory
    is_measured: bool  # Otherwise it is another machine, of which only the flags tell.
    gpu_name: str | None = None
    capability: tuple[int, int] | None = None  # of the GPU; for another machine, the lowest that runs the model
    device_error: str | None = None  # why the engine would refuse the device


def resolve_planned_device(config: EngineConfig, gpu_bytes: int | None) -> torch.device:
    if gpu_bytes and config.device == "cpu":
        raise ConfigError("--gpu-memory and --device cpu contradict each other")
    if config.device != "auto":
        return torch.device(config.device)
    return torch.device("cuda" if gpu_bytes or torch.cuda.is_available() else "cpu")


def count_ranks_per_device(config: EngineConfig, device: torch.device) -> int:
    """The ranks that use each device. They take a GPU each, unless its name has an index."""
    return 1 if device.type == "cuda" and device.index is None else config.world_size


def plan_machine(
    config: EngineConfig, architecture: Architecture, gpu_bytes: int | None, host_bytes: int | None, mapped: int
) -> PlannedMachine:
    """`mapped` is the bytes of files that each rank maps."""
    device = resolve_planned_device(config, gpu_bytes)
    sharers = count_ranks_per_device(config, device)
    host = host_bytes // config.world_size if host_bytes else sys.maxsize
    if device.type == "cpu":
        # A cache's size and no device ask for the capacity of that cache, wherever the model runs.
        if host_bytes or (config.kv_cache_memory_bytes and config.device == "auto"):
            return PlannedMachine(AvailableMemory(host, host, sys.maxsize), is_measured=False)
        return PlannedMachine(AvailableMemory.measure(device, sharers, config.world_size, mapped), is_measured=True)

    if not gpu_bytes and torch.cuda.is_available():
        here = _measure_local_gpus(config, architecture, device, mapped)
        if not host_bytes:
            return here
        if here.memory.is_unified:
            return here._replace(
                memory=AvailableMemory.for_integrated_gpu(host, here.memory.total_bytes, config.world_size)
            )
        return here._replace(memory=here.memory._replace(free_host_bytes=host))

    if not gpu_bytes and not config.kv_cache_memory_bytes:
        raise ConfigError("there is no GPU here: give its size with --gpu-memory, or --kv-cache-memory-bytes")
    size = gpu_bytes // sharers if gpu_bytes else sys.maxsize
    memory = AvailableMemory(free_bytes=size, total_bytes=size, free_host_bytes=host, ranks_per_host=config.world_size)
    planned = PlannedMachine(memory, is_measured=False, capability=min_compute_capability(architecture))
    try:
        architecture.check_kernel_support()
    except ConfigError as error:
        return planned._replace(device_error=str(error))
    return planned


def _measure_local_gpus(
    config: EngineConfig, architecture: Architecture, device: torch.device, mapped: int
) -> PlannedMachine:
    """Makes each rank's checks on the GPU that it would take, and measures those GPUs that exist."""
    ranks = config.world_size
    sharers = count_ranks_per_device(config, device)
    wanted = range(ranks) if device.index is None else [device.index]
    present = [index for index in wanted if index < torch.cuda.device_count()]
    fault = None
    try:
        for rank in range(len(wanted)):
            find_device(
                config.device,
                architecture,
                Rendezvous(rank=rank, world_size=ranks, local_rank=rank, local_world_size=ranks),
            )
    except ConfigError as error:
        if not present:
            raise
        fault = str(error)

    memory = AvailableMemory.min_over_ranks(
        AvailableMemory.measure(torch.device("cuda", index), sharers, ranks, mapped) for index in present
    )
    oldest = min(present, key=torch.cuda.get_device_capability)
    return PlannedMachine(
        memory=memory,
        is_measured=True,
        gpu_name=torch.cuda.get_device_name(oldest),
        capability=torch.cuda.get_device_capability(oldest),
        device_error=fault,
    )
