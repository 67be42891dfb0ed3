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
from rorqual.device.host_memory import available_host_bytes, available_ulimit_bytes
from rorqual.errors import ConfigError, format_ulimit_advice
from rorqual.kv_cache.cache import page_table_width
from rorqual.models.interface import Architecture
from rorqual.runner.logprobs import LOGPROBS_SLICE_ROWS
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.sizes import format_bytes

HOST_RESERVE_BYTES = 4 << 30  # of each rank, for the compiler and the server
_CPU_CACHE_BYTES = 4 << 30  # by default; a CPU shares its memory with everything else
_REFERENCE_SCRATCH_BYTES = 256 << 20  # what the torch twins expand or gather, a slab at a time
_MATMUL_SCRATCH_BYTES = 128 << 20  # partial sums of a small batch's product, or the expanded weights of a large one's
_DRIVER_BYTES = 768 << 20  # outside torch's allocator: kernel code and cuBLAS
_GRAPH_LAYER_BYTES = 320 << 10  # also outside it: one layer of one graph
_MAX_CACHED_CONTEXTS_PER_SEQ = (
    16  # a default cache holds no more than this many times what the running sequences can fill
)


class MemoryPlan(NamedTuple):
    max_model_len: int
    num_pages: int
    scratch_bytes: int


class AvailableMemory(NamedTuple):
    """In bytes, for one rank."""

    free_bytes: int  # on the device
    total_bytes: int
    free_host_bytes: int  # free
    ranks_per_host: int = 1  # ranks that share the host, this one included
    is_unified: bool = False  # The GPU is integrated, so `free` is the host's memory too.

    @classmethod
    def measure(cls, device: torch.device, sharers: int, neighbours: int, mapped: int = 0) -> "AvailableMemory":
        """`sharers` ranks use this device, and `neighbours` this host. Each will map `mapped` bytes of files."""
        if device.type == "cpu":  # its free memory is the host's
            free = min(available_host_bytes() // sharers, available_ulimit_bytes(mapped))
            return cls(free, free, sys.maxsize)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        host = available_host_bytes() // neighbours
        if torch.cuda.get_device_properties(device).is_integrated:
            # CUDA counts the page cache as used there, although the kernel gives it up on demand.
            return cls.for_integrated_gpu(host, total // sharers, neighbours)
        host = min(host, available_ulimit_bytes(mapped))
        return cls(
            free_bytes=free // sharers, total_bytes=total // sharers, free_host_bytes=host, ranks_per_host=neighbours
        )

    @classmethod
    def for_integrated_gpu(cls, available: int, total: int, neighbours: int) -> "AvailableMemory":
        """One pool, which also holds the host's reserve. A small board reserves a sixteenth of its memory."""
        free = max(available - min(HOST_RESERVE_BYTES, total // 16), 0)
        return cls(
            free_bytes=free, total_bytes=total, free_host_bytes=sys.maxsize, ranks_per_host=neighbours, is_unified=True
        )

    @classmethod
    def min_over_ranks(cls, machines: Iterable[Sequence[Any]]) -> "AvailableMemory":
        """The least of each field over the ranks, so that all of them make the same plan."""
        return cls(*map(min, zip(*machines, strict=True)))


def release_freed_memory(device: torch.device) -> None:
    """Both torch's GPU allocator and glibc keep what is freed, for reuse."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def count_mapped_bytes(manifest: Manifest) -> int:
    """Of the tables that stay in their files."""
    return sum(spec.local_bytes for spec in manifest.values() if spec.is_mapped)


def estimate_step_bytes(architecture: Architecture, settings: ResolvedConfig, tokens: int, sequences: int) -> int:
    """An upper bound on what a step allocates. Drafting begins when sampling has freed its copy of the logits."""
    drafter, float_bytes = settings.drafter_shape, settings.dtype.itemsize
    draws = min(tokens, sequences * (1 + settings.num_speculative_tokens))
    second = max(draws, sequences * (settings.num_speculative_tokens + 2) if drafter else 0)
    activations = tokens * architecture.scratch_bytes_per_token(float_bytes)
    if drafter:
        activations += 3 * tokens * drafter.aux_hidden_size * float_bytes
        activations = max(
            activations, 2 * sequences * drafter.tokens_per_pass * architecture.scratch_bytes_per_token(float_bytes)
        )
    if settings.parallel_rank.tp.num_ranks > 1:  # logits are gathered, and then put in order
        second *= 3
    return activations + 4 * architecture.vocab_size * (draws + second) + _MATMUL_SCRATCH_BYTES


def estimate_graph_bytes(architecture: Architecture, settings: ResolvedConfig) -> int:
    """The graphs' shared pool, their outputs, and what the driver keeps of each."""
    decode, mixed = settings.capture_sizes
    if settings.device.type != "cuda" or not decode:
        return 0
    draws = decode[-1] * (1 + settings.num_speculative_tokens)
    pool = estimate_step_bytes(architecture, settings, max(draws, mixed[-1]), decode[-1]) * 5 // 4
    outputs = (
        4 * architecture.vocab_size * draws
        + mixed[-1] * architecture.scratch_bytes_per_token(settings.dtype.itemsize) // 8
    )
    passes = (
        0
        if settings.drafter_shape is None
        else settings.drafter_shape.num_layers
        * -(-settings.num_speculative_tokens // settings.drafter_shape.tokens_per_pass)
    )
    layers = (len(decode) + len(mixed)) * (architecture.num_hidden_layers + 1) + len(decode) * (2 * passes + 3)
    return pool + outputs + layers * _GRAPH_LAYER_BYTES


def count_workspace_floats(settings: ResolvedConfig, max_length: int) -> int:
    return (
        settings.indexer_plan.count_workspace_floats(settings.max_num_batched_tokens, max_length)
        if settings.indexer_plan
        else 0
    )


def estimate_scratch_bytes(architecture: Architecture, settings: ResolvedConfig, max_length: int) -> int:
    """Everything but weights and pages."""
    vocab_size, tokens = architecture.vocab_size, settings.max_num_batched_tokens
    by_token = (
        8 + 2 * settings.num_speculative_tokens * settings.use_probabilistic_drafts
    )  # of the vocabulary, in the sampler's tables
    tables = (settings.max_num_seqs + 1) * (by_token * vocab_size + 4 * page_table_width(settings.layout, max_length))
    tables += settings.max_num_seqs * (1 + settings.num_speculative_tokens) * (vocab_size // 8 + 4)  # grammars' masks
    fixed = tables + 5 * count_workspace_floats(settings, max_length)  # scores, and their blocks'
    if settings.indexer_plan:
        fixed += settings.indexer_plan.gathered_key_bytes(
            max_length, 1 if architecture.is_quantized else settings.dtype.itemsize
        )
    logprobs = 20 * vocab_size * min(tokens, LOGPROBS_SLICE_ROWS) + 16 * (settings.max_logprobs + 2) * tokens
    step = estimate_step_bytes(architecture, settings, tokens, settings.max_num_seqs) + logprobs
    if settings.device.type == "cpu":
        return fixed + step + _REFERENCE_SCRATCH_BYTES
    # The allocator's blocks do not pack perfectly.
    return fixed + step * 5 // 4 + estimate_graph_bytes(architecture, settings) + _DRIVER_BYTES


def weights_remedy(settings: ResolvedConfig) -> str:
    """What makes the weights smaller when no expert cache holds them."""
    if settings.dtype == torch.float32:
        return "set dtype='bfloat16' to halve the unquantised weights"
    if settings.device.type == "cuda":
        return "raise tensor_parallel_size to divide the weights between more GPUs"
    return "use a smaller model, since no setting shrinks the weights"


def plan_memory(
    config: EngineConfig, architecture: Architecture, settings: ResolvedConfig, budget: int, weight_bytes: int
) -> MemoryPlan:
    layout, max_length, device = settings.layout, settings.max_model_len, settings.device
    scratch = estimate_scratch_bytes(architecture, settings, max_length)
    room = budget - weight_bytes - scratch
    asked = config.kv_cache_memory_bytes
    cache = asked or layout.num_pages_for(1) * layout.page_bytes
    if cache > room:
        needs = f"{format_bytes(weight_bytes)} for weights, {format_bytes(scratch)} for scratch and {format_bytes(cache)} for the cache"
        share = config.gpu_memory_utilization
        limited = f" within gpu_memory_utilization={share}" if share and device.type == "cuda" and not asked else ""
        available = f"{format_bytes(budget)} is available{limited}, so {format_bytes(cache - room)} is missing"
        if config.expert_cache_bytes:
            available += "; the weights shrink with expert_cache_bytes"
        elif weight_bytes > budget:
            available += f"; {weights_remedy(settings)}"
        if asked:
            available += "; the cache shrinks with kv_cache_memory_bytes"
        if weight_bytes + (0 if asked else cache) < budget:
            available += "; scratch shrinks with max_num_seqs, max_num_batched_tokens and the number of drafts"
        if device.type == "cpu" and format_ulimit_advice():
            available += f"; change a setting{format_ulimit_advice()}"
        raise ConfigError(f"too little memory on {device}: the engine needs {needs}, but {available}")

    longest = layout.num_pages_for(max_length)
    pages = min((asked or room) // layout.page_bytes, 2**31 - 1)
    if not asked:
        pages = min(pages, _MAX_CACHED_CONTEXTS_PER_SEQ * settings.max_num_seqs * longest)
        if device.type == "cpu":
            pages = min(pages, max(min(_CPU_CACHE_BYTES, room // 2) // layout.page_bytes, longest))
    fits = (pages - layout.num_ring_pages) * layout.block_size
    if fits < max_length and (config.max_model_len or fits < 2):
        has, needs = format_bytes(asked or pages * layout.page_bytes), format_bytes(longest * layout.page_bytes)
        advice = f"; max_model_len={fits} would fit" if fits >= 2 else ""
        raise ConfigError(
            f"too little memory for the cache: it has {has}, and {max_length} tokens need {needs}{advice}"
        )
    return MemoryPlan(min(max_length, fits), pages, scratch)
