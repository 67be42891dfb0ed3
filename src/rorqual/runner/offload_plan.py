"""Decides whether experts must go to host memory, and how much of the device they keep."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError, ulimit_advice
from rorqual.models.interface import Architecture
from rorqual.offload.experts.slots import ExpertShares, RoutedLayer, share_slots, smallest_cache_bytes
from rorqual.runner.capture_sizes import graph_ladders
from rorqual.runner.memory import HOST_RESERVE, Machine, scratch_bytes
from rorqual.runner.resolved_config import Settings
from rorqual.sizes import in_units

_USUAL_SHARE, _CROWDED_SHARE = 0.92, 0.99  # of a GPU. Where it is too small, what is left idle costs speed
_USEFUL_CONTEXT = 1 << 17  # no expert leaves the GPU to make the default context longer than this
_KV_SHARE = 0.1  # the most that the KV cache takes, beyond that context, of what experts could have
_SEQUENCES = 32  # whose rings the KV cache holds beside one whole context
_CROWDED_SEQUENCES = 64  # more would seldom find pages, and their scratch would displace experts
_USUAL_CONTEXT = 8192  # that each of them finds room for beside an expert cache, however short the longest is


class Division(NamedTuple):
    settings: Settings
    budget: int  # of the device
    weight_bytes: int  # on the device, the expert cache included
    experts: ExpertShares | None = None
    gaps: int = 0  # to set aside until the weights are loaded and measured. Only an expert cache cuts it that fine


def divide_weights(
    config: EngineConfig,
    architecture: Architecture,
    settings: Settings,
    machine: Machine,
    weight_bytes: int,
    layers: list[RoutedLayer],
) -> Division:
    """The result may still be too large, which `plan_memory` and `check_host` tell."""
    layout, asked, on_gpu = settings.layout, config.kv_cache_memory_bytes, settings.device.type == "cuda"
    one_pool = machine.unified or not on_gpu
    if config.expert_cache_bytes and not layers:
        raise ConfigError("expert_cache_bytes is for models with routed experts; leave it out")
    usual, crowded = (
        min(machine.free, int(machine.total * (config.gpu_memory_utilization or share)))
        for share in (_USUAL_SHARE, _CROWDED_SHARE)
    )
    others = weight_bytes - sum(layer.stored_bytes for layer in layers)
    gaps = others // 32 + (256 << 20)  # that loading leaves between weights, and that the KV cache would pay for
    rings = min(settings.max_sequences, _SEQUENCES) * layout.state_pages
    context = config.max_model_len or min(settings.max_length, _USEFUL_CONTEXT)
    ample, enough = (
        asked or pages * layout.page_bytes
        for pages in (layout.pages_for(settings.max_length) + rings, layout.pages_for(context))
    )

    def beside_weights(settings: Settings, kv_bytes: int) -> int:
        return scratch_bytes(architecture, settings, settings.max_length) + kv_bytes + gaps

    def division(settings: Settings, kv_bytes: int, cache_bytes: int | None, buffers: int = 2) -> Division:
        shares = share_slots(layers, cache_bytes, buffers) if cache_bytes else None
        held = others + shares.device_bytes + (shares.host_bytes if one_pool else 0) if shares else weight_bytes
        budget = min(max(usual, held + beside_weights(settings, kv_bytes)), crowded)
        budget = machine.free if asked or not on_gpu else budget
        return Division(settings, budget, held, shares, gaps if shares and on_gpu else 0)

    def holds(choice: Division, kv_bytes: int) -> bool:
        fits = choice.weight_bytes + beside_weights(choice.settings, kv_bytes) <= choice.budget
        return fits and not _host_shortfall(choice, machine)

    first = division(settings, ample, config.expert_cache_bytes)
    if not on_gpu or not layers or holds(first, ample):
        return first
    sequences = settings.max_sequences if config.max_num_seqs else min(settings.max_sequences, _CROWDED_SEQUENCES)
    ladders = graph_ladders(config, sequences, settings.max_tokens, settings.drafts, frugal=True)
    frugal = replace(settings, max_sequences=sequences, ladders=ladders)
    spare, least = crowded - others - beside_weights(frugal, 0), smallest_cache_bytes(layers)
    usual_pages = sequences * layout.pages_for(min(settings.max_length, _USUAL_CONTEXT))
    wanted = asked or max(ample, usual_pages * layout.page_bytes)
    smaller, larger = (
        config.expert_cache_bytes or max(spare - kv_bytes, least)
        for kv_bytes in (min(max(int(spare * _KV_SHARE), enough), wanted), enough)
    )
    caches = (config.expert_cache_bytes, 2), (smaller, 2), (larger, 2), (larger, 1)
    # An integrated GPU shares the host's memory, so moving experts to the host would free none.
    choices = [division(frugal, wanted, *cache) for cache in (caches[:1] if machine.unified else caches)]
    # At the last, the default context shrinks as far as it must.
    shortest = enough if asked or config.max_model_len else layout.pages_for(1) * layout.page_bytes
    roomy = (choice for choice in choices if holds(choice, enough))
    tight = (choice for choice in choices if holds(choice, shortest - gaps + choice.gaps))
    return next(chain(roomy, tight), choices[-1])


def check_host(division: Division, machine: Machine) -> None:
    if division.experts and (missing := _host_shortfall(division, machine)):
        each, ranks = (division.experts.host_bytes, HOST_RESERVE, machine.host, missing), machine.neighbours
        experts, reserve, free, lack = (in_units(ranks * size) for size in each)
        whose = "the GPU does" if ranks == 1 else f"its {ranks} GPUs do"
        limits = f"; free some{ulimit_advice()}" if ulimit_advice() else ""
        raise ConfigError(
            f"too little host memory: the engine needs {experts} for the experts that {whose} not hold (to keep "
            f"more there, raise expert_cache_bytes or lower kv_cache_memory_bytes) and {reserve} in reserve, "
            f"but {free} is available, so {lack} is missing{limits}"
        )


def _host_shortfall(division: Division, machine: Machine) -> int:
    return max(division.experts.host_bytes + HOST_RESERVE - machine.host, 0) if division.experts else 0
