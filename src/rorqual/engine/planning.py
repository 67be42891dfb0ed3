"""What an engine would do with memory, from config.json alone and by the engine's own arithmetic."""

import sys
from dataclasses import replace

import msgspec
import torch

from rorqual.checkpoint.manifest import resident_bytes
from rorqual.checkpoint.routed import cacheable_layers
from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.loader import Loader, check_speculation
from rorqual.runner.crowding import check_host, divide_weights
from rorqual.runner.memory import Machine, graph_bytes, plan_memory
from rorqual.runner.settings import settle


class Capacity(msgspec.Struct, kw_only=True):
    model: str
    architecture: str
    device: str
    ranks: int  # all figures are those of one
    dtype: str
    config_hash: str
    weights_bytes: int  # on the device and on the host
    expert_cache_bytes: int  # 0 if all experts stay on the device, and then so are the next five
    host_expert_bytes: int
    other_weights_bytes: int  # on the device, beside the expert cache
    cached_experts: int
    total_experts: int
    fetches_experts_ahead: bool
    mapped_bytes: int  # tables that stay in their files
    scratch_bytes: int
    graph_bytes: int  # the part of the scratch that CUDA graphs take
    kv_cache_bytes: int
    missing: str | None  # why the engine would not start
    block_size: int
    swa_block_size: int | None
    prefix_match_unit: int | None
    page_bytes: int
    pages: int
    bytes_per_token: float
    bytes_per_sequence: int  # whatever its length
    waste_fraction: float  # of the cache, which holds no record when it is full of the longest sequences
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_concurrency: float  # sequences of max_model_len that fit
    kv_capacity_tokens: int
    decode_graph_sizes: tuple[int, ...]  # in sequences; what a GPU captures, also in a plan for a CPU
    mixed_graph_sizes: tuple[int, ...]  # in tokens


def plan_capacity(config: EngineConfig, gpu_bytes: int | None, host_bytes: int | None = None) -> Capacity:
    """With `gpu_bytes` it plans for a GPU of that size, on a host with `host_bytes` or with enough; otherwise for the
    device that the engine would take here."""
    config, speculation = replace(config, load_format="dummy", skip_tokenizer_init=True), config.speculation
    loader, asked = (
        Loader(replace(config, speculative_config=None), resolve_model(config)),
        config.kv_cache_memory_bytes,
    )
    architecture, has_gpu = loader.architecture, torch.cuda.is_available()
    if gpu_bytes and config.device == "cpu":
        raise ConfigError("--gpu-memory and --device cpu contradict each other")
    on_gpu = bool(gpu_bytes) or config.device.startswith("cuda") or (config.device == "auto" and has_gpu)
    device = torch.device(config.device if config.device != "auto" else "cuda" if on_gpu else "cpu")
    faults = []
    try:
        check_speculation(speculation, architecture)
    except ConfigError as error:
        if architecture.drafter_shape is None:
            raise
        # One config.json often stands in for both of V4's releases.
        own = architecture.drafter_shape.method
        faults.append(
            f"{error}; its {own} drafter is counted" if speculation and speculation.method != own else str(error)
        )
    settings = settle(config, architecture, loader.stored_dtype, device)
    manifest, layout = loader.own_share(loader.whole.manifest({}, settings.drafter is not None)), settings.layout
    weights = resident_bytes(manifest, settings.dtype.itemsize)

    if gpu_bytes:
        machine = Machine(gpu_bytes, gpu_bytes, sys.maxsize)
    elif has_gpu if on_gpu else config.device == "cpu" or not asked:
        machine = Machine.here(device, 1 if on_gpu and ":" not in config.device else config.ranks, config.ranks)
    elif asked:
        machine = Machine(*[sys.maxsize] * 3)  # the cache of some other machine
    else:
        raise ConfigError("there is no GPU here: give its size with --gpu-memory, or --kv-cache-memory-bytes")
    machine = machine._replace(host=host_bytes // config.ranks, neighbours=config.ranks) if host_bytes else machine
    layers = cacheable_layers(manifest, settings.dtype.itemsize)
    division = divide_weights(config, architecture, settings, machine, weights, layers)
    settings, budget, held, shares, gaps = division
    try:
        check_host(division, machine)
    except ConfigError as error:
        faults.append(str(error))
    try:
        plan = plan_memory(config, architecture, settings, budget, held + gaps)
    except ConfigError as error:
        hint = "" if gpu_bytes else "; --gpu-memory or --kv-cache-memory-bytes plans for another machine"
        faults.append(f"{error}{hint}")
        plan = plan_memory(config, architecture, settings, sys.maxsize, held)
        plan = plan if asked else plan._replace(pages=0)

    longest, cache = layout.pages_for(plan.max_length), asked or plan.pages * layout.page_bytes
    useful = (plan.max_length * layout.token_bytes + layout.ring_bytes) * plan.pages / longest
    return Capacity(
        model=config.model,
        architecture=type(architecture).__name__,
        device=device.type,
        ranks=config.ranks,
        dtype=str(settings.dtype).removeprefix("torch."),
        config_hash=settings.config_hash,
        weights_bytes=weights,
        expert_cache_bytes=shares.device_bytes if shares else 0,
        host_expert_bytes=shares.host_bytes if shares else 0,
        other_weights_bytes=weights - sum(layer.stored_bytes for layer in layers) if shares else 0,
        cached_experts=sum(shares.kept) if shares else 0,
        total_experts=shares.total if shares else 0,
        fetches_experts_ahead=bool(shares and shares.buffers > 1),
        mapped_bytes=sum(spec.bytes for spec in manifest.values() if spec.mapped),
        scratch_bytes=plan.scratch_bytes + gaps,
        graph_bytes=graph_bytes(architecture, settings),
        kv_cache_bytes=cache,
        missing="; ".join(faults) or None,
        block_size=layout.block_size,
        swa_block_size=settings.window_block or None,
        prefix_match_unit=settings.prefix_unit or None,
        page_bytes=layout.page_bytes,
        pages=plan.pages,
        bytes_per_token=layout.token_bytes,
        bytes_per_sequence=layout.state_pages * layout.page_bytes,
        waste_fraction=1 - useful / cache if cache else 0.0,
        max_model_len=plan.max_length,
        max_num_seqs=settings.max_sequences,
        max_num_batched_tokens=settings.max_tokens,
        max_concurrency=plan.pages / longest,
        kv_capacity_tokens=plan.pages * plan.max_length // longest,
        decode_graph_sizes=settings.ladders.decode,
        mixed_graph_sizes=settings.ladders.mixed,
    )
