"""The machine that a plan is for: this one, checked and measured as the engine would, or one that flags describe."""

import sys
from typing import NamedTuple

import torch

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.interface import Architecture
from rorqual.parallel.rendezvous import Venue
from rorqual.runner.memory import Machine
from rorqual.runner.resolved_config import find_device, oldest_capability


class PlannedMachine(NamedTuple):
    memory: Machine
    measured: bool  # Otherwise it is another machine, of which only the flags tell.
    gpu_name: str | None = None
    capability: tuple[int, int] | None = None  # of the GPU; for another machine, the lowest that runs the model
    fault: str | None = None  # why the engine would refuse the device


def planned_device(config: EngineConfig, gpu_bytes: int | None) -> torch.device:
    if gpu_bytes and config.device == "cpu":
        raise ConfigError("--gpu-memory and --device cpu contradict each other")
    if config.device != "auto":
        return torch.device(config.device)
    return torch.device("cuda" if gpu_bytes or torch.cuda.is_available() else "cpu")


def device_sharers(config: EngineConfig, device: torch.device) -> int:
    """The ranks that use each device. They take a GPU each, unless its name has an index."""
    return 1 if device.type == "cuda" and device.index is None else config.ranks


def plan_machine(
    config: EngineConfig, architecture: Architecture, gpu_bytes: int | None, host_bytes: int | None, mapped: int
) -> PlannedMachine:
    """`mapped` is the bytes of files that each rank maps."""
    device = planned_device(config, gpu_bytes)
    sharers = device_sharers(config, device)
    host = host_bytes // config.ranks if host_bytes else sys.maxsize
    if device.type == "cpu":
        # A cache's size and no device ask for the capacity of that cache, wherever the model runs.
        if host_bytes or (config.kv_cache_memory_bytes and config.device == "auto"):
            return PlannedMachine(Machine(host, host, sys.maxsize), measured=False)
        return PlannedMachine(Machine.here(device, sharers, config.ranks, mapped), measured=True)

    if not gpu_bytes and torch.cuda.is_available():
        here = _gpus_here(config, architecture, device, mapped)
        if not host_bytes:
            return here
        if here.memory.unified:
            return here._replace(memory=Machine.integrated(host, here.memory.total, config.ranks))
        return here._replace(memory=here.memory._replace(host=host))

    if not gpu_bytes and not config.kv_cache_memory_bytes:
        raise ConfigError("there is no GPU here: give its size with --gpu-memory, or --kv-cache-memory-bytes")
    size = gpu_bytes // sharers if gpu_bytes else sys.maxsize
    memory = Machine(free=size, total=size, host=host, neighbours=config.ranks)
    planned = PlannedMachine(memory, measured=False, capability=oldest_capability(architecture))
    try:
        architecture.check_kernels()
    except ConfigError as error:
        return planned._replace(fault=str(error))
    return planned


def _gpus_here(config: EngineConfig, architecture: Architecture, device: torch.device, mapped: int) -> PlannedMachine:
    """Makes each rank's checks on the GPU that it would take, and measures those GPUs that exist."""
    ranks = config.ranks
    sharers = device_sharers(config, device)
    wanted = range(ranks) if device.index is None else [device.index]
    present = [index for index in wanted if index < torch.cuda.device_count()]
    fault = None
    try:
        for rank in range(len(wanted)):
            find_device(config.device, architecture, Venue(rank=rank, size=ranks, local_rank=rank, local_size=ranks))
    except ConfigError as error:
        if not present:
            raise
        fault = str(error)

    memory = Machine.least(Machine.here(torch.device("cuda", index), sharers, ranks, mapped) for index in present)
    oldest = min(present, key=torch.cuda.get_device_capability)
    return PlannedMachine(
        memory=memory,
        measured=True,
        gpu_name=torch.cuda.get_device_name(oldest),
        capability=torch.cuda.get_device_capability(oldest),
        fault=fault,
    )
