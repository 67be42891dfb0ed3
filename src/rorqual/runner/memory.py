"""Divides memory between weights, scratch and cache at start-up, so that a running engine cannot run out."""

import ctypes
import gc
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from rorqual.checkpoint.manifest import Manifest
from rorqual.config import EngineConfig
from rorqual.device.host_memory import free_host_bytes, room_in_ulimits
from rorqual.errors import ConfigError, ulimit_advice
from rorqual.kv_cache.cache import table_width
from rorqual.models.interface import Architecture
from rorqual.runner.logprobs import SLAB_ROWS
from rorqual.runner.resolved_config import Settings
from rorqual.sizes import in_units

HOST_RESERVE = 4 << 30  # of each rank, for the compiler and the server
_CPU_CACHE_BYTES = 4 << 30  # by default; a CPU shares its memory with everything else
_TWIN_BYTES = 256 << 20  # what the torch twins expand or gather, a slab at a time
_SPLIT_BYTES = 128 << 20  # partial sums of a small batch's product, or the expanded weights of a large one's
_DRIVER_BYTES = 768 << 20  # outside torch's allocator: kernel code and cuBLAS
_GRAPH_LAYER_BYTES = 320 << 10  # also outside it: one layer of one graph
_USEFUL_CONTEXTS = 16  # a default cache holds no more than this many times what the running sequences can fill


class MemoryPlan(NamedTuple):
    max_length: int
    pages: int
    scratch_bytes: int


class Machine(NamedTuple):
    """In bytes, for one rank."""

    free: int  # on the device
    total: int
    host: int  # free
    neighbours: int = 1  # ranks that share the host, this one included
    unified: bool = False  # The GPU is integrated, so `free` is the host's memory too.

    @classmethod
    def here(cls, device: torch.device, sharers: int, neighbours: int, mapped: int = 0) -> "Machine":
        """`sharers` ranks use this device, and `neighbours` this host. Each will map `mapped` bytes of files."""
        if device.type == "cpu":  # its free memory is the host's
            free = min(free_host_bytes() // sharers, room_in_ulimits(mapped))
            return cls(free, free, sys.maxsize)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        host = free_host_bytes() // neighbours
        if torch.cuda.get_device_properties(device).is_integrated:
            # CUDA counts the page cache as used there, although the kernel gives it up on demand.
            return cls.integrated(host, total // sharers, neighbours)
        host = min(host, room_in_ulimits(mapped))
        return cls(free=free // sharers, total=total // sharers, host=host, neighbours=neighbours)

    @classmethod
    def integrated(cls, available: int, total: int, neighbours: int) -> "Machine":
        """One pool, which also holds the host's reserve. A small board reserves a sixteenth of its memory."""
        free = max(available - min(HOST_RESERVE, total // 16), 0)
        return cls(free=free, total=total, host=sys.maxsize, neighbours=neighbours, unified=True)

    @classmethod
    def least(cls, machines: Iterable[Sequence[Any]]) -> "Machine":
        """The least of each field over the ranks, so that all of them make the same plan."""
        return cls(*map(min, zip(*machines, strict=True)))


def return_freed_memory(device: torch.device) -> None:
    """Both torch's GPU allocator and glibc keep what is freed, for reuse."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def mapped_bytes(manifest: Manifest) -> int:
    """Of the tables that stay in their files."""
    return sum(spec.bytes for spec in manifest.values() if spec.mapped)


def step_bytes(architecture: Architecture, settings: Settings, tokens: int, sequences: int) -> int:
    """An upper bound on what a step allocates. Drafting begins when sampling has freed its copy of the logits."""
    drafter, float_bytes = settings.drafter, settings.dtype.itemsize
    draws = min(tokens, sequences * (1 + settings.drafts))
    second = max(draws, sequences * (settings.drafts + 2) if drafter else 0)
    activations = tokens * architecture.scratch_per_token(float_bytes)
    if drafter:
        activations += 3 * tokens * drafter.tap_width * float_bytes
        activations = max(activations, 2 * sequences * drafter.rows * architecture.scratch_per_token(float_bytes))
    if settings.place.tensor.of > 1:  # logits are gathered, and then put in order
        second *= 3
    return activations + 4 * architecture.vocab_size * (draws + second) + _SPLIT_BYTES


def graph_bytes(architecture: Architecture, settings: Settings) -> int:
    """The graphs' shared pool, their outputs, and what the driver keeps of each."""
    decode, mixed = settings.ladders
    if settings.device.type != "cuda" or not decode:
        return 0
    draws = decode[-1] * (1 + settings.drafts)
    pool = step_bytes(architecture, settings, max(draws, mixed[-1]), decode[-1]) * 5 // 4
    outputs = (
        4 * architecture.vocab_size * draws + mixed[-1] * architecture.scratch_per_token(settings.dtype.itemsize) // 8
    )
    passes = 0 if settings.drafter is None else settings.drafter.blocks * -(-settings.drafts // settings.drafter.rows)
    layers = (len(decode) + len(mixed)) * (architecture.num_hidden_layers + 1) + len(decode) * (2 * passes + 3)
    return pool + outputs + layers * _GRAPH_LAYER_BYTES


def workspace_floats(settings: Settings, max_length: int) -> int:
    return settings.indexer.workspace_floats(settings.max_tokens, max_length) if settings.indexer else 0


def scratch_bytes(architecture: Architecture, settings: Settings, max_length: int) -> int:
    """Everything but weights and pages."""
    vocab_size, tokens = architecture.vocab_size, settings.max_tokens
    by_token = 8 + 2 * settings.drafts * settings.samples_drafts  # of the vocabulary, in the sampler's tables
    tables = (settings.max_sequences + 1) * (by_token * vocab_size + 4 * table_width(settings.layout, max_length))
    tables += settings.max_sequences * (1 + settings.drafts) * (vocab_size // 8 + 4)  # grammars' masks
    fixed = tables + 5 * workspace_floats(settings, max_length)  # scores, and their blocks'
    if settings.indexer:
        fixed += settings.indexer.key_bytes(max_length, 1 if architecture.quantized else settings.dtype.itemsize)
    logprobs = 20 * vocab_size * min(tokens, SLAB_ROWS) + 16 * (settings.max_logprobs + 2) * tokens
    step = step_bytes(architecture, settings, tokens, settings.max_sequences) + logprobs
    if settings.device.type == "cpu":
        return fixed + step + _TWIN_BYTES
    # The allocator's blocks do not pack perfectly.
    return fixed + step * 5 // 4 + graph_bytes(architecture, settings) + _DRIVER_BYTES


def weights_remedy(settings: Settings) -> str:
    """What makes the weights smaller when no expert cache holds them."""
    if settings.dtype == torch.float32:
        return "set dtype='bfloat16' to halve the unquantised weights"
    if settings.device.type == "cuda":
        return "raise tensor_parallel_size to divide the weights between more GPUs"
    return "use a smaller model, since no setting shrinks the weights"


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
        share = config.gpu_memory_utilization
        limited = f" within gpu_memory_utilization={share}" if share and device.type == "cuda" and not asked else ""
        available = f"{in_units(budget)} is available{limited}, so {in_units(cache - room)} is missing"
        if config.expert_cache_bytes:
            available += "; the weights shrink with expert_cache_bytes"
        elif weight_bytes > budget:
            available += f"; {weights_remedy(settings)}"
        if asked:
            available += "; the cache shrinks with kv_cache_memory_bytes"
        if weight_bytes + (0 if asked else cache) < budget:
            available += "; scratch shrinks with max_num_seqs, max_num_batched_tokens and the number of drafts"
        if device.type == "cpu" and ulimit_advice():
            available += f"; change a setting{ulimit_advice()}"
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
