"""From options to a runner that is ready: memory is planned, weights loaded, kernels compiled, graphs captured."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from rorqual.cache.arena import Arena
from rorqual.checkpoint.manifest import resident_bytes
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.loader import Loader
from rorqual.parallel.mesh import Mesh
from rorqual.runner.memory import memory_budget, plan_memory, return_freed_memory, workspace_floats
from rorqual.runner.runner import Runner
from rorqual.runner.settings import find_device, settle
from rorqual.sizes import in_units

logger = logging.getLogger(__name__)


def start_runner(
    config: EngineConfig, loader: Loader, mesh: Mesh, adapt: Callable[[Runner], bool] = lambda _: True
) -> Runner:
    """`adapt` may change the loaded model before graphs freeze it. It returns whether to compile and capture."""
    try:
        runner = _load_runner(config, loader, mesh)
        if adapt(runner) and runner.device.type == "cuda":
            logger.info("Compiling kernels; later starts find them in Triton's cache")
            runner.prepare_gpu()
        mesh.exchange()
    except torch.OutOfMemoryError:
        raise ConfigError("too little memory: the GPU filled up at start-up; does another program use it?") from None
    return runner


def _kernel_kind(device: torch.device, quantized: bool) -> str:
    from rorqual.ops.kernels.linear import CUBLAS_SCALES_BLOCKS

    if torch.cuda.get_device_capability(device) != (9, 0):
        return "portable Triton kernels"
    if quantized and not CUBLAS_SCALES_BLOCKS:
        logger.warning("Slower prefill: torch is built for CUDA %s, and cuBLAS's FP8 needs 12.9", torch.version.cuda)
    return "Triton kernels for Hopper"


def _load_runner(config: EngineConfig, loader: Loader, mesh: Mesh) -> Runner:
    architecture = loader.architecture
    device, venue = find_device(config.device, architecture, mesh.venue), mesh.venue
    on_gpu = device.type == "cuda"
    if on_gpu and mesh.sharers > 1 and config.ranks > 1:
        logger.warning("The ranks share %s, so they talk through gloo and use no CUDA graphs", device)
        config = replace(config, enforce_eager=True)
    settings = settle(config, architecture, loader.stored_dtype, device, venue.rank)
    layout, budget = settings.layout, min(mesh.exchange(memory_budget(config, device) // mesh.sharers))
    weight_bytes = max(mesh.exchange(resident_bytes(loader.manifest, settings.dtype.itemsize)))
    plan = plan_memory(config, architecture, settings, budget, weight_bytes)  # fails now rather than after loading

    reserved = torch.cuda.memory_reserved(device) if on_gpu else 0
    model, drafter = loader.load(device, settings.dtype, layout, bool(settings.replay), mesh)
    return_freed_memory(device)
    if on_gpu:
        weight_bytes = max(mesh.exchange(torch.cuda.memory_reserved(device) - reserved))  # so all plan alike
        plan = plan_memory(config, architecture, settings, budget, weight_bytes)
    if plan.max_length < settings.max_length:
        logger.warning("The cache holds one sequence of at most %d tokens, so that is max_model_len", plan.max_length)
    settings = replace(settings, max_length=plan.max_length)
    workspace = workspace_floats(settings, plan.max_length)
    arena = Arena(layout, plan.pages, settings.max_sequences + 1, plan.max_length, workspace, device)
    runner = Runner(model, drafter, arena, architecture.vocab_size, settings, mesh)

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
        sizes = config.tensor_parallel_size, config.prefill_context_parallel_size, config.cp_strategy
        experts = "whole" if config.enable_expert_parallel else "sliced"
        logger.info("Ranks: tensor %d x context %d (%s), %s experts, %s", *sizes, experts, mesh.world.backend.name())
    if config.speculation:
        logger.info("Speculation: %s, with %d drafts a step", config.speculation.method, settings.drafts)
    if settings.max_sequences < (config.max_num_seqs or 0):
        logger.warning("max_num_batched_tokens lets only %d sequences decode at once", settings.max_sequences)
    return runner
