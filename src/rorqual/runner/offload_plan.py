"""Decides whether experts must go to host memory, and how much of the device they keep."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError, format_ulimit_advice
from rorqual.models.interface import Architecture
from rorqual.offload.experts.slots import RoutedLayer, SlotAllocation, allocate_expert_slots, min_cache_bytes
from rorqual.runner.capture_sizes import compute_capture_sizes
from rorqual.runner.memory import HOST_RESERVE_BYTES, AvailableMemory, estimate_scratch_bytes
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.sizes import format_bytes

_DEFAULT_UTILIZATION, _LOW_MEMORY_UTILIZATION = (
    0.92,
    0.99,
)  # of a GPU. Where it is too small, what is left idle costs speed
_SUFFICIENT_CONTEXT_LEN = 1 << 17  # no expert leaves the GPU to make the default context longer than this
_MAX_KV_FRACTION = 0.1  # the most that the KV cache takes, beyond that context, of what experts could have
_NUM_SEQS_WITH_RINGS = 32  # whose rings the KV cache holds beside one whole context
_LOW_MEMORY_MAX_NUM_SEQS = 64  # more would seldom find pages, and their scratch would displace experts
_TYPICAL_CONTEXT_LEN = 8192  # that each of them finds room for beside an expert cache, however short the longest is


class OffloadPlan(NamedTuple):
    resolved_config: ResolvedConfig
    budget_bytes: int  # of the device
    weight_bytes: int  # on the device, the expert cache included
    expert_slots: SlotAllocation | None = None
    fragmentation_bytes: int = (
        0  # to set aside until the weights are loaded and measured. Only an expert cache cuts it that fine
    )


def plan_offload(
    config: EngineConfig,
    architecture: Architecture,
    settings: ResolvedConfig,
    machine: AvailableMemory,
    weight_bytes: int,
    layers: list[RoutedLayer],
) -> OffloadPlan:
    """The result may still be too large, which `plan_memory` and `check_host` tell."""
    layout, asked, on_gpu = settings.layout, config.kv_cache_memory_bytes, settings.device.type == "cuda"
    one_pool = machine.is_unified or not on_gpu
    if config.expert_cache_bytes and not layers:
        raise ConfigError("expert_cache_bytes is for models with routed experts; leave it out")
    usual, crowded = (
        min(machine.free_bytes, int(machine.total_bytes * (config.gpu_memory_utilization or share)))
        for share in (_DEFAULT_UTILIZATION, _LOW_MEMORY_UTILIZATION)
    )
    others = weight_bytes - sum(layer.stored_bytes for layer in layers)
    gaps = others // 32 + (256 << 20)  # that loading leaves between weights, and that the KV cache would pay for
    rings = min(settings.max_num_seqs, _NUM_SEQS_WITH_RINGS) * layout.num_ring_pages
    context = config.max_model_len or min(settings.max_model_len, _SUFFICIENT_CONTEXT_LEN)
    ample, enough = (
        asked or pages * layout.page_bytes
        for pages in (layout.num_pages_for(settings.max_model_len) + rings, layout.num_pages_for(context))
    )

    def beside_weights(settings: ResolvedConfig, kv_bytes: int) -> int:
        return estimate_scratch_bytes(architecture, settings, settings.max_model_len) + kv_bytes + gaps

    def division(settings: ResolvedConfig, kv_bytes: int, cache_bytes: int | None, buffers: int = 2) -> OffloadPlan:
        shares = allocate_expert_slots(layers, cache_bytes, buffers) if cache_bytes else None
        held = others + shares.device_bytes + (shares.host_bytes if one_pool else 0) if shares else weight_bytes
        budget = min(max(usual, held + beside_weights(settings, kv_bytes)), crowded)
        budget = machine.free_bytes if asked or not on_gpu else budget
        return OffloadPlan(settings, budget, held, shares, gaps if shares and on_gpu else 0)

    def holds(choice: OffloadPlan, kv_bytes: int) -> bool:
        fits = choice.weight_bytes + beside_weights(choice.resolved_config, kv_bytes) <= choice.budget_bytes
        return fits and not _missing_host_bytes(choice, machine)

    first = division(settings, ample, config.expert_cache_bytes)
    if not on_gpu or not layers or holds(first, ample):
        return first
    sequences = settings.max_num_seqs if config.max_num_seqs else min(settings.max_num_seqs, _LOW_MEMORY_MAX_NUM_SEQS)
    ladders = compute_capture_sizes(
        config, sequences, settings.max_num_batched_tokens, settings.num_speculative_tokens, low_memory=True
    )
    frugal = replace(settings, max_num_seqs=sequences, capture_sizes=ladders)
    spare, least = crowded - others - beside_weights(frugal, 0), min_cache_bytes(layers)
    usual_pages = sequences * layout.num_pages_for(min(settings.max_model_len, _TYPICAL_CONTEXT_LEN))
    wanted = asked or max(ample, usual_pages * layout.page_bytes)
    smaller, larger = (
        config.expert_cache_bytes or max(spare - kv_bytes, least)
        for kv_bytes in (min(max(int(spare * _MAX_KV_FRACTION), enough), wanted), enough)
    )
    caches = (config.expert_cache_bytes, 2), (smaller, 2), (larger, 2), (larger, 1)
    # An integrated GPU shares the host's memory, so moving experts to the host would free none.
    choices = [division(frugal, wanted, *cache) for cache in (caches[:1] if machine.is_unified else caches)]
    # At the last, the default context shrinks as far as it must.
    shortest = enough if asked or config.max_model_len else layout.num_pages_for(1) * layout.page_bytes
    roomy = (choice for choice in choices if holds(choice, enough))
    tight = (choice for choice in choices if holds(choice, shortest - gaps + choice.fragmentation_bytes))
    return next(chain(roomy, tight), choices[-1])


def check_host_memory(division: OffloadPlan, machine: AvailableMemory) -> None:
    if division.expert_slots and (missing := _missing_host_bytes(division, machine)):
        each, ranks = (
            (division.expert_slots.host_bytes, HOST_RESERVE_BYTES, machine.free_host_bytes, missing),
            machine.ranks_per_host,
        )
        experts, reserve, free, lack = (format_bytes(ranks * size) for size in each)
        whose = "the GPU does" if ranks == 1 else f"its {ranks} GPUs do"
        limits = f"; free some{format_ulimit_advice()}" if format_ulimit_advice() else ""
        raise ConfigError(
            f"too little host memory: the engine needs {experts} for the experts that {whose} not hold (to keep "
            f"more there, raise expert_cache_bytes or lower kv_cache_memory_bytes) and {reserve} in reserve, "
            f"but {free} is available, so {lack} is missing{limits}"
        )


def _missing_host_bytes(division: OffloadPlan, machine: AvailableMemory) -> int:
    return (
        max(division.expert_slots.host_bytes + HOST_RESERVE_BYTES - machine.free_host_bytes, 0)
        if division.expert_slots
        else 0
    )
