"""What an engine would do with memory, by its own arithmetic and checks, without reading a weight."""

import sys
from dataclasses import replace
from pathlib import Path

import msgspec

from rorqual.checkpoint.manifest import Manifest, count_resident_bytes
from rorqual.checkpoint.routed_experts import find_cacheable_layers
from rorqual.checkpoint.source import SAFETENSORS_INDEX, resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.planned_machine import count_ranks_per_device, plan_machine, resolve_planned_device
from rorqual.errors import CheckpointError, ConfigError, explain_oom
from rorqual.models.loader import ModelLoader, check_speculation
from rorqual.runner.memory import count_mapped_bytes, estimate_graph_bytes, plan_memory
from rorqual.runner.offload_plan import check_host_memory, plan_offload
from rorqual.runner.resolved_config import ResolvedConfig, resolve_config

DOCUMENT_TOKENS = 100_000  # the length of the documents that `reusable_prefix_tokens` counts


class CapacityReport(msgspec.Struct, kw_only=True):
    model: str
    architecture: str
    device: str
    memory_measured: bool  # False if the flags describe the machine
    gpu_name: str | None  # of a GPU that is present
    compute_capability: str | None  # such as "9.0"; None on a CPU
    compute_capability_assumed: bool  # If so, it is the lowest that runs the model.
    unified_memory: bool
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
    reusable_prefix_tokens: int
    decode_graph_sizes: tuple[int, ...]  # in sequences; what a GPU captures, also in a plan for a CPU
    mixed_graph_sizes: tuple[int, ...]  # in tokens


def plan_capacity(
    config: EngineConfig, gpu_bytes: int | None, host_bytes: int | None = None, *, downloaded: bool = True
) -> CapacityReport:
    """With `gpu_bytes` it plans for a GPU of that size, on a host with `host_bytes` or with enough; otherwise for the
    device that the engine would take here. Until the model is `downloaded`, its folder may lack shards."""
    dummy = replace(config, load_format="dummy", skip_tokenizer_init=True, speculative_config=None)
    folder = resolve_model(dummy)
    loader = ModelLoader(dummy, folder)
    architecture = loader.architecture
    device = resolve_planned_device(config, gpu_bytes)
    if count_ranks_per_device(config, device) > 1 and device.type == "cuda":
        config = replace(config, enforce_eager=True)  # Ranks that share a GPU use no CUDA graphs.
    speculation_fault = _find_speculation_error(config, loader)
    settings = resolve_config(config, architecture, loader.checkpoint_dtype, device)
    layout = settings.layout
    faults = [speculation_fault]

    manifest: Manifest | None = None
    # The engine would fetch the shards that a Hub model lacks, so only a local folder's headers are checked.
    is_complete = downloaded and Path(config.model).expanduser().is_dir()
    has_shards = is_complete and any(folder.glob("*.safetensors"))
    if not speculation_fault and (has_shards or (folder / SAFETENSORS_INDEX).exists()):
        try:
            manifest = ModelLoader(config, folder, is_downloaded=has_shards).manifest
        except (CheckpointError, ConfigError) as error:
            faults.append(str(error))
    if manifest is None:
        manifest = loader.shard_manifest(
            loader.unsharded_architecture.build_manifest({}, settings.drafter_shape is not None), settings.parallel_rank
        )
    weights = count_resident_bytes(manifest, settings.dtype.itemsize)

    mapped = 0 if config.load_format == "dummy" else count_mapped_bytes(manifest)
    with explain_oom("the device's context", "stop other programs, or describe the machine with --gpu-memory"):
        planned = plan_machine(config, architecture, gpu_bytes, host_bytes, mapped)
    faults.append(planned.device_error)
    machine = planned.memory
    asked = config.kv_cache_memory_bytes
    layers = find_cacheable_layers(manifest, settings.dtype.itemsize)
    division = plan_offload(config, architecture, settings, machine, weights, layers)
    settings, budget, held, shares, gaps = division
    try:
        check_host_memory(division, machine)
    except ConfigError as error:
        faults.append(str(error))
    try:
        plan = plan_memory(config, architecture, settings, budget, held + gaps)
    except ConfigError as error:
        faults.append(str(error))
        plan = plan_memory(config, architecture, settings, sys.maxsize, held)
        plan = plan if asked else plan._replace(num_pages=0)

    longest, cache = layout.num_pages_for(plan.max_model_len), asked or plan.num_pages * layout.page_bytes
    useful = (plan.max_model_len * layout.bytes_per_token + layout.ring_bytes) * plan.num_pages / longest
    return CapacityReport(
        model=config.model,
        architecture=type(architecture).__name__,
        device=device.type,
        memory_measured=planned.is_measured,
        gpu_name=planned.gpu_name,
        compute_capability="{}.{}".format(*planned.capability) if planned.capability else None,
        compute_capability_assumed=planned.capability is not None and not planned.is_measured,
        unified_memory=machine.is_unified,
        ranks=config.world_size,
        dtype=str(settings.dtype).removeprefix("torch."),
        config_hash=settings.config_hash,
        weights_bytes=weights,
        expert_cache_bytes=shares.device_bytes if shares else 0,
        host_expert_bytes=shares.host_bytes if shares else 0,
        other_weights_bytes=weights - sum(layer.stored_bytes for layer in layers) if shares else 0,
        cached_experts=sum(shares.num_resident) if shares else 0,
        total_experts=shares.num_experts if shares else 0,
        fetches_experts_ahead=bool(shares and shares.num_staging_buffers > 1),
        mapped_bytes=count_mapped_bytes(manifest),
        scratch_bytes=plan.scratch_bytes + gaps,
        graph_bytes=estimate_graph_bytes(architecture, settings),
        kv_cache_bytes=cache,
        missing="; ".join(filter(None, faults)) or None,
        block_size=layout.block_size,
        swa_block_size=settings.swa_block_size or None,
        prefix_match_unit=settings.prefix_match_unit or None,
        page_bytes=layout.page_bytes,
        pages=plan.num_pages,
        bytes_per_token=layout.bytes_per_token,
        bytes_per_sequence=layout.num_ring_pages * layout.page_bytes,
        waste_fraction=1 - useful / cache if cache else 0.0,
        max_model_len=plan.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        max_concurrency=plan.num_pages / longest,
        kv_capacity_tokens=plan.num_pages * plan.max_model_len // longest,
        reusable_prefix_tokens=count_reusable_prefix_tokens(settings, plan.num_pages, plan.max_model_len),
        decode_graph_sizes=settings.capture_sizes.decode,
        mixed_graph_sizes=settings.capture_sizes.mixed,
    )


def count_reusable_prefix_tokens(settings: ResolvedConfig, pages: int, max_length: int) -> int:
    """The tokens that stay as prefix hits when the cache is full of distinct long documents.

    Each document keeps its token pages and one snapshot of its rings, and the sequence that runs has rings of its own.
    """
    if not settings.prefix_match_unit:
        return 0
    layout = settings.layout
    length = min(DOCUMENT_TOKENS, max_length)
    document_pages = layout.num_pages_for(length)
    if settings.bounded_replay_len:  # Bounded replay keeps no snapshots.
        document_pages -= layout.num_ring_pages
    documents = max(pages - layout.num_ring_pages, 0) // document_pages
    return documents * length


def _find_speculation_error(config: EngineConfig, loader: ModelLoader) -> str | None:
    """One config.json often stands in for both of V4's releases, so the wrong drafter still gets a report."""
    speculation, drafter = config.speculation, loader.architecture.drafter_shape
    try:
        check_speculation(speculation, loader.architecture)
    except ConfigError as error:
        if drafter is None:
            raise
        if speculation and speculation.method != drafter.method:
            return f"{error}; its {drafter.method} drafter is counted"
        return str(error)
    return None
