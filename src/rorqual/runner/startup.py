"""From options to a runner that is ready: memory is planned, weights loaded, kernels compiled, graphs captured."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch

from rorqual.checkpoint.manifest import count_resident_bytes
from rorqual.checkpoint.routed_experts import find_cacheable_layers
from rorqual.config import EngineConfig
from rorqual.errors import explain_oom
from rorqual.heartbeat import set_startup_stage
from rorqual.kv_cache.cache import KVCache
from rorqual.models.loader import ModelLoader
from rorqual.offload.experts.cache import ExpertCache
from rorqual.offload.experts.slots import SlotAllocation
from rorqual.parallel.mesh import Mesh
from rorqual.runner.memory import (
    AvailableMemory,
    count_mapped_bytes,
    count_workspace_floats,
    plan_memory,
    release_freed_memory,
    weights_remedy,
)
from rorqual.runner.model_runner import ModelRunner
from rorqual.runner.offload_plan import check_host_memory, plan_offload
from rorqual.runner.resolved_config import ResolvedConfig, find_device, resolve_config
from rorqual.sizes import format_bytes

logger = logging.getLogger(__name__)

_STEP_REMEDY = "lower max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes, or stop the GPU's other programs"
_SAMPLER_REMEDY = "lower max_num_seqs, num_speculative_tokens or kv_cache_memory_bytes"


def start_runner(
    config: EngineConfig, loader: ModelLoader, mesh: Mesh, adapt: Callable[[ModelRunner], bool] = lambda _: True
) -> ModelRunner:
    """Loads a runner, and warms it up if `adapt` returns True."""
    runner = load_runner(config, loader, mesh)
    if adapt(runner):
        warm_up_runner(runner)
    else:
        mesh.barrier()
    return runner


def warm_up_runner(runner: ModelRunner) -> None:
    """Compiles the kernels and captures the CUDA graphs on a GPU, and then waits until every rank is ready.

    The graphs freeze the model, so any change to it must come before this call.
    """
    if runner.device.type == "cuda":
        logger.info("Compiling kernels; later starts find them in Triton's cache")
        warm_up_mode = runner.expert_cache.warm_up_mode() if runner.expert_cache else nullcontext()
        with warm_up_mode, explain_oom("the compiled kernels and the largest step's activations", _STEP_REMEDY):
            runner.compile_and_capture()
    runner.mesh.barrier()


def _describe_kernels(device: torch.device, quantized: bool) -> str:
    from rorqual.ops.linear.kernels import CUBLAS_SCALES_BLOCKS

    if torch.cuda.get_device_capability(device) != (9, 0):
        return "portable Triton kernels"
    if quantized and not CUBLAS_SCALES_BLOCKS:
        logger.warning("Slower prefill: torch is built for CUDA %s, and cuBLAS's FP8 needs 12.9", torch.version.cuda)
    return "Triton kernels for Hopper"


def _start_expert_cache(shares: SlotAllocation, device: torch.device) -> ExpertCache:
    sizes = (
        sum(shares.num_resident),
        shares.num_experts,
        format_bytes(shares.device_bytes),
        device,
        format_bytes(shares.host_bytes),
    )
    logger.info("Expert cache: %d of %d experts in %s on %s, and the others in %s of host memory", *sizes)
    if shares.num_staging_buffers == 1:
        logger.warning("Slower prefill: memory is too short for a second staging buffer, so no expert is fetched ahead")
    return ExpertCache(shares, device)


def _loading_remedy(settings: ResolvedConfig, shares: SlotAllocation | None, has_experts: bool) -> str:
    if settings.device.type == "cpu":
        return weights_remedy(settings)
    if shares:
        return "stop the GPU's other programs, or lower expert_cache_bytes"
    if has_experts:
        return "stop the GPU's other programs, or move experts to the host with expert_cache_bytes"
    return f"stop the GPU's other programs, or {weights_remedy(settings)}"


def load_runner(config: EngineConfig, loader: ModelLoader, mesh: Mesh) -> ModelRunner:
    loader.check_ranks_agree(mesh)
    set_startup_stage("planning memory")
    architecture = loader.architecture
    device, venue = find_device(config.device, architecture, mesh.rendezvous), mesh.rendezvous
    on_gpu = device.type == "cuda"
    if on_gpu and mesh.ranks_per_device > 1 and config.world_size > 1:
        logger.warning("The ranks share %s, so they talk through gloo and use no CUDA graphs", device)
        config = replace(config, enforce_eager=True)
    settings = resolve_config(config, architecture, loader.checkpoint_dtype, device, venue.rank)
    layout = settings.layout
    mapped = 0 if config.load_format == "dummy" else count_mapped_bytes(loader.manifest)
    with explain_oom("the device's context and torch's threads", "stop other programs, or lower OMP_NUM_THREADS"):
        own_machine = AvailableMemory.measure(device, mesh.ranks_per_device, venue.local_world_size, mapped)
    machine = AvailableMemory.min_over_ranks(mesh.all_gather_object(own_machine))
    if machine.is_unified:
        logger.info("The GPU shares the host's memory, of which %s is available", format_bytes(machine.free_bytes))
    weight_bytes = max(mesh.all_gather_object(count_resident_bytes(loader.manifest, settings.dtype.itemsize)))
    layers = find_cacheable_layers(loader.manifest, settings.dtype.itemsize)
    division = plan_offload(config, architecture, settings, machine, weight_bytes, layers)
    settings, budget, weight_bytes, shares, gaps = division
    plan = plan_memory(config, architecture, settings, budget, weight_bytes + gaps)  # fails now, not after loading
    check_host_memory(division, machine)

    set_startup_stage("loading weights")
    reserved = torch.cuda.memory_reserved(device) if on_gpu else 0
    remedy = _loading_remedy(settings, shares, has_experts=bool(layers) and not machine.is_unified)
    with explain_oom(f"the weights, which take {format_bytes(weight_bytes)}", remedy):
        experts = _start_expert_cache(shares, device) if shares else None
        model, drafter = loader.load(device, settings.dtype, layout, bool(settings.bounded_replay_len), mesh, experts)
    release_freed_memory(device)
    if on_gpu:
        weight_bytes = max(mesh.all_gather_object(torch.cuda.memory_reserved(device) - reserved))
        if shares and machine.is_unified:
            weight_bytes += shares.host_bytes  # Pinned memory is outside torch's allocator, but in the same pool.
        plan = plan_memory(config, architecture, settings, budget, weight_bytes)
    if plan.max_model_len < settings.max_model_len:
        logger.warning(
            "The cache holds one sequence of at most %d tokens, so that is max_model_len", plan.max_model_len
        )
    settings = replace(settings, max_model_len=plan.max_model_len)
    workspace = count_workspace_floats(settings, plan.max_model_len)
    set_startup_stage("allocating the cache")
    arena = KVCache(layout, plan.num_pages, settings.max_num_seqs + 1, plan.max_model_len, workspace, device)
    with explain_oom("the sampler's tables", _SAMPLER_REMEDY):
        runner = ModelRunner(model, drafter, arena, architecture.vocab_size, settings, mesh, experts)

    path = "torch operations"
    if on_gpu:
        decode, mixed = settings.capture_sizes
        graphs = f"CUDA graphs up to {decode[-1]} decodes or {mixed[-1]} tokens" if decode else "no CUDA graphs"
        path = f"{_describe_kernels(device, architecture.is_quantized)} with {graphs}"
    dtype, weights = str(settings.dtype).removeprefix("torch."), "random" if config.load_format == "dummy" else "stored"
    logger.info("%s, %s weights, %s on %s: %s", type(architecture).__name__, weights, dtype, device, path)
    amounts = map(format_bytes, (weight_bytes, plan.scratch_bytes, plan.num_pages * layout.page_bytes))
    logger.info("Memory: weights %s, scratch %s, cache %s (%d tokens)", *amounts, plan.num_pages * layout.block_size)
    geometry = (
        layout.block_size,
        settings.swa_block_size or None,
        settings.prefix_match_unit or None,
        settings.config_hash,
    )
    logger.info("Pages: block size %d, SWA block size %s, prefix match unit %s; configuration %s", *geometry)
    if settings.bounded_replay_len:
        logger.warning("Bounded replay is on: output is approximate, and depends on where prefix hits fall")
    if config.world_size > 1:
        ranks = config.tensor_parallel_size, config.prefill_context_parallel_size, config.cp_strategy
        held = "whole" if settings.parallel_rank.enable_expert_parallel else "sliced"
        logger.info("Ranks: tensor %d x context %d (%s), %s experts, %s", *ranks, held, mesh.world_group.backend.name())
    if config.speculation:
        logger.info(
            "Speculation: %s, with %d drafts a step", config.speculation.method, settings.num_speculative_tokens
        )
    if settings.max_num_seqs < (config.max_num_seqs or 0):
        logger.warning("max_num_batched_tokens lets only %d sequences decode at once", settings.max_num_seqs)
    return runner
