"""Divides memory between weights, scratch and cache at start-up, so that a running engine cannot run out."""

import ctypes
import gc
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from rorqual.cache.arena import table_width
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.interface import Architecture
from rorqual.runner.logprobs import SLAB_ROWS
from rorqual.runner.settings import Settings
from rorqual.sizes import in_units

_CPU_CACHE_BYTES = 4 << 30  # by default; a CPU shares its memory with everything else
_TWIN_BYTES = 256 << 20  # what the torch twins expand or gather, a slab at a time
_SPLIT_BYTES = 128 << 20  # partial sums, where a kernel splits a small batch's reduction
_DRIVER_BYTES = 768 << 20  # outside torch's allocator: kernel code, cuBLAS and graph executables
_USEFUL_CONTEXTS = 16  # a default cache holds no more than this many times what the running sequences can fill


class MemoryPlan(NamedTuple):
    max_length: int
    pages: int
    scratch_bytes: int


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    for name in "memory.max", "memory/memory.limit_in_bytes":  # a container's limit, in either version of cgroups
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()) - psutil.Process().memory_info().rss)
    return free


def return_freed_memory(device: torch.device) -> None:
    """Both torch's GPU allocator and glibc keep what is freed, for reuse."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def memory_budget(config: EngineConfig, device: torch.device) -> int:
    free = free_bytes(device)
    if device.type == "cuda" and not config.kv_cache_memory_bytes:
        return min(free, int(torch.cuda.mem_get_info(device)[1] * config.gpu_memory_utilization))
    return free


def step_bytes(architecture: Architecture, settings: Settings, tokens: int) -> int:
    """An upper bound on what a step of `tokens` allocates."""
    logits = 4 * architecture.vocab_size * (2 * min(tokens, settings.max_sequences) + 5 * min(tokens, SLAB_ROWS))
    reported = 16 * (settings.max_logprobs + 2) * tokens
    return tokens * architecture.scratch_per_token(settings.dtype.itemsize) + logits + reported + _SPLIT_BYTES


def scratch_bytes(architecture: Architecture, settings: Settings, max_length: int) -> int:
    """Everything but weights and pages."""
    rows = settings.max_sequences + 1
    tables = rows * (8 * architecture.vocab_size + 4 * table_width(settings.layout, max_length))
    fixed = tables + 5 * architecture.workspace_floats(settings.max_tokens, max_length)  # scores, and their blocks'
    step = step_bytes(architecture, settings, settings.max_tokens)
    if settings.device.type == "cpu":
        return fixed + step + _TWIN_BYTES
    graphs = step_bytes(architecture, settings, settings.max_sequences) if settings.graph_sizes else 0
    return fixed + (step + graphs) * 5 // 4 + _DRIVER_BYTES  # the allocator's blocks do not pack perfectly


def plan_memory(
    config: EngineConfig, architecture: Architecture, settings: Settings, budget: int, weight_bytes: int
) -> MemoryPlan:
    layout, max_length, device = settings.layout, settings.max_length, settings.device
    scratch = scratch_bytes(architecture, settings, max_length)
    room = budget - weight_bytes - scratch
    asked = config.kv_cache_memory_bytes
    cache = asked or layout.pages_for(1) * layout.page_bytes
    if cache > room:
        needs = (
            f"{in_units(weight_bytes)} for weights, {in_units(scratch)} for scratch and {in_units(cache)} for the cache"
        )
        limited = f" within gpu_memory_utilization={config.gpu_memory_utilization}"
        available = f"{in_units(budget)} is available{limited if device.type == 'cuda' and not asked else ''}"
        raise ConfigError(f"too little memory on {device}: the engine needs {needs}, but {available}")

    longest = layout.pages_for(max_length)
    pages = min((asked or room) // layout.page_bytes, 2**31 - 1)
    if not asked:
        pages = min(pages, _USEFUL_CONTEXTS * settings.max_sequences * longest)
        if device.type == "cpu":
            pages = min(pages, max(min(_CPU_CACHE_BYTES, room // 2) // layout.page_bytes, longest))
    fits = (pages - layout.state_pages) * layout.block_size
    if fits < max_length and (config.max_model_len or fits < 2):
        has, needs = in_units(asked or pages * layout.page_bytes), in_units(longest * layout.page_bytes)
        advice = f"; max_model_len={fits} would fit" if fits >= 2 else ""
        raise ConfigError(
            f"too little memory for the cache: it has {has}, and {max_length} tokens need {needs}{advice}"
        )
    return MemoryPlan(min(max_length, fits), pages, scratch)
