"""From options to a runner that is ready: memory is planned, weights loaded, kernels compiled, graphs captured."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch

from rorqual.checkpoint.manifest import resident_bytes
from rorqual.checkpoint.routed import cacheable_layers
from rorqual.config import EngineConfig
from rorqual.errors import allocating
from rorqual.heartbeat import enter_stage
from rorqual.kv_cache.cache import Arena
from rorqual.models.loader import Loader
from rorqual.offload.experts.cache import ExpertCache
from rorqual.offload.experts.slots import ExpertShares
from rorqual.parallel.mesh import Mesh
from rorqual.runner.memory import (
    Machine,
    mapped_bytes,
    plan_memory,
    return_freed_memory,
    weights_remedy,
    workspace_floats,
)
from rorqual.runner.model_runner import Runner
from rorqual.runner.offload_plan import check_host, divide_weights
from rorqual.runner.resolved_config import Settings, find_device, settle
from rorqual.scheduler.messages import ExpertTraffic
from rorqual.sizes import in_units

logger = logging.getLogger(__name__)

_STEP_REMEDY = "lower max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes, or stop the GPU's other programs"
_SAMPLER_REMEDY = "lower max_num_seqs, num_speculative_tokens or kv_cache_memory_bytes"


def start_runner(
    config: EngineConfig, loader: Loader, mesh: Mesh, adapt: Callable[[Runner], bool] = lambda _: True
) -> Runner:
    """`adapt` may change the loaded model before graphs freeze it. It returns whether to compile and capture."""
    loader.compare_ranks(mesh)
    runner, experts = _load_runner(config, loader, mesh)
    if adapt(runner) and runner.device.type == "cuda":
        logger.info("Compiling kernels; later starts find them in Triton's cache")
        rehearsal = experts.rehearsal() if experts else nullcontext()
        with rehearsal, allocating("the compiled kernels and the largest step's activations", _STEP_REMEDY):
            runner.prepare_gpu()
    mesh.exchange()
    return runner


def _kernel_kind(device: torch.device, quantized: bool) -> str:
    from rorqual.ops.linear.kernels import CUBLAS_SCALES_BLOCKS

    if torch.cuda.get_device_capability(device) != (9, 0):
        return "portable Triton kernels"
    if quantized and not CUBLAS_SCALES_BLOCKS:
        logger.warning("Slower prefill: torch is built for CUDA %s, and cuBLAS's FP8 needs 12.9", torch.version.cuda)
    return "Triton kernels for Hopper"


def _start_expert_cache(shares: ExpertShares, device: torch.device) -> ExpertCache:
    sizes = sum(shares.kept), shares.total, in_units(shares.device_bytes), device, in_units(shares.host_bytes)
    logger.info("Expert cache: %d of %d experts in %s on %s, and the others in %s of host memory", *sizes)
    if shares.buffers == 1:
        logger.warning("Slower prefill: memory is too short for a second staging buffer, so no expert is fetched ahead")
    return ExpertCache(shares, device)


def _loading_remedy(settings: Settings, shares: ExpertShares | None, has_experts: bool) -> str:
    if settings.device.type == "cpu":
        return weights_remedy(settings)
    if shares:
        return "stop the GPU's other programs, or lower expert_cache_bytes"
    if has_experts:
        return "stop the GPU's other programs, or move experts to the host with expert_cache_bytes"
    return f"stop the GPU's other programs, or {weights_remedy(settings)}"


def _load_runner(config: EngineConfig, loader: Loader, mesh: Mesh) -> tuple[Runner, ExpertCache | None]:
    enter_stage("planning memory")
    architecture = loader.architecture
    device, venue = find_device(config.device, architecture, mesh.venue), mesh.venue
    on_gpu = device.type == "cuda"
    if on_gpu and mesh.sharers > 1 and config.ranks > 1:
        logger.warning("The ranks share %s, so they talk through gloo and use no CUDA graphs", device)
        config = replace(config, enforce_eager=True)
    settings = settle(config, architecture, loader.stored_dtype, device, venue.rank)
    layout = settings.layout
    mapped = 0 if config.load_format == "dummy" else mapped_bytes(loader.manifest)
    with allocating("the device's context and torch's threads", "stop other programs, or lower OMP_NUM_THREADS"):
        own_machine = Machine.here(device, mesh.sharers, venue.local_size, mapped)
    machine = Machine.least(mesh.exchange(own_machine))
    if machine.unified:
        logger.info("The GPU shares the host's memory, of which %s is available", in_units(machine.free))
    weight_bytes = max(mesh.exchange(resident_bytes(loader.manifest, settings.dtype.itemsize)))
    layers = cacheable_layers(loader.manifest, settings.dtype.itemsize)
    division = divide_weights(config, architecture, settings, machine, weight_bytes, layers)
    settings, budget, weight_bytes, shares, gaps = division
    plan = plan_memory(config, architecture, settings, budget, weight_bytes + gaps)  # fails now, not after loading
    check_host(division, machine)

    enter_stage("loading weights")
    reserved = torch.cuda.memory_reserved(device) if on_gpu else 0
    remedy = _loading_remedy(settings, shares, has_experts=bool(layers) and not machine.unified)
    with allocating(f"the weights, which take {in_units(weight_bytes)}", remedy):
        experts = _start_expert_cache(shares, device) if shares else None
        model, drafter = loader.load(device, settings.dtype, layout, bool(settings.replay), mesh, experts)
    return_freed_memory(device)
    if on_gpu:
        weight_bytes = max(mesh.exchange(torch.cuda.memory_reserved(device) - reserved))
        if shares and machine.unified:
            weight_bytes += shares.host_bytes  # Pinned memory is outside torch's allocator, but in the same pool.
        plan = plan_memory(config, architecture, settings, budget, weight_bytes)
    if plan.max_length < settings.max_length:
        logger.warning("The cache holds one sequence of at most %d tokens, so that is max_model_len", plan.max_length)
    settings = replace(settings, max_length=plan.max_length)
    workspace = workspace_floats(settings, plan.max_length)
    enter_stage("allocating the cache")
    arena = Arena(layout, plan.pages, settings.max_sequences + 1, plan.max_length, workspace, device)
    with allocating("the sampler's tables", _SAMPLER_REMEDY):
        runner = Runner(model, drafter, arena, architecture.vocab_size, settings, mesh)
    if experts:
        sizes = sum(experts.shares.kept), experts.shares.total
        runner.expert_traffic = lambda: ExpertTraffic(*experts.traffic(), *sizes)

    path = "torch operations"
    if on_gpu:
        decode, mixed = settings.ladders
        graphs = f"CUDA graphs up to {decode[-1]} decodes or {mixed[-1]} tokens" if decode else "no CUDA graphs"
        path = f"{_kernel_kind(device, architecture.quantized)} with {graphs}"
    dtype, weights = str(settings.dtype).removeprefix("torch."), "random" if config.load_format == "dummy" else "stored"
    logger.info("%s, %s weights, %s on %s: %s", type(architecture).__name__, weights, dtype, device, path)
    amounts = map(in_units, (weight_bytes, plan.scratch_bytes, plan.pages * layout.page_bytes))
    logger.info("Memory: weights %s, scratch %s, cache %s (%d tokens)", *amounts, plan.pages * layout.block_size)
    geometry = layout.block_size, settings.window_block or None, settings.prefix_unit or None, settings.config_hash
    logger.info("Pages: block size %d, SWA block size %s, prefix match unit %s; configuration %s", *geometry)
    if settings.replay:
        logger.warning("Bounded replay is on: output is approximate, and depends on where prefix hits fall")
    if config.ranks > 1:
        ranks = config.tensor_parallel_size, config.prefill_context_parallel_size, config.cp_strategy
        held = "whole" if settings.place.whole_experts else "sliced"
        logger.info("Ranks: tensor %d x context %d (%s), %s experts, %s", *ranks, held, mesh.world.backend.name())
    if config.speculation:
        logger.info("Speculation: %s, with %d drafts a step", config.speculation.method, settings.drafts)
    if settings.max_sequences < (config.max_num_seqs or 0):
        logger.warning("max_num_batched_tokens lets only %d sequences decode at once", settings.max_sequences)
    return runner, experts
