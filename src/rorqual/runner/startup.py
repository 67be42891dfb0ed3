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
from rorqual.runner.memory import memory_budget, plan_memory, return_freed_memory
from rorqual.runner.runner import Runner
from rorqual.runner.settings import find_device, settle
from rorqual.sizes import in_units

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig, loader: Loader, adapt: Callable[[Runner], bool] = lambda _: True) -> Runner:
    """`adapt` may change the loaded model before graphs freeze it. It returns whether to compile and capture."""
    try:
        runner = _load_runner(config, loader)
        if adapt(runner) and runner.device.type == "cuda":
            logger.info("Compiling kernels; later starts find them in Triton's cache")
            runner.prepare_gpu()
    except torch.OutOfMemoryError:
        raise ConfigError("too little memory: the GPU filled up at start-up; does another program use it?") from None
    return runner


def _load_runner(config: EngineConfig, loader: Loader) -> Runner:
    architecture = loader.architecture
    settings = settle(config, architecture, loader.stored_dtype, find_device(config.device, architecture))
    device, layout, on_gpu = settings.device, settings.layout, settings.device.type == "cuda"
    budget, weight_bytes = memory_budget(config, device), resident_bytes(loader.manifest, settings.dtype.itemsize)
    plan = plan_memory(config, architecture, settings, budget, weight_bytes)  # fails now rather than after loading

    reserved = torch.cuda.memory_reserved(device) if on_gpu else 0
    model, drafter = loader.load(device, settings.dtype, layout, bool(settings.replay))
    return_freed_memory(device)
    if on_gpu:
        weight_bytes = torch.cuda.memory_reserved(device) - reserved
        plan = plan_memory(config, architecture, settings, budget, weight_bytes)
    if plan.max_length < settings.max_length:
        logger.warning("The cache holds one sequence of at most %d tokens, so that is max_model_len", plan.max_length)
    settings = replace(settings, max_length=plan.max_length)
    workspace = architecture.workspace_floats(settings.max_tokens, plan.max_length)
    arena = Arena(layout, plan.pages, settings.max_sequences + 1, plan.max_length, workspace, device)
    runner = Runner(model, drafter, arena, architecture.vocab_size, settings)

    path = "torch operations"
    if on_gpu:
        decode, mixed = settings.ladders
        graphs = f"CUDA graphs up to {decode[-1]} decodes or {mixed[-1]} tokens" if decode else "no CUDA graphs"
        path = f"Triton kernels with {graphs}"
    dtype, weights = str(settings.dtype).removeprefix("torch."), "random" if config.load_format == "dummy" else "stored"
    logger.info("%s, %s weights, %s on %s: %s", type(architecture).__name__, weights, dtype, device, path)
    sizes = map(in_units, (weight_bytes, plan.scratch_bytes, plan.pages * layout.page_bytes))
    logger.info("Memory: weights %s, scratch %s, cache %s (%d tokens)", *sizes, plan.pages * layout.block_size)
    geometry = layout.block_size, settings.window_block or None, settings.prefix_unit or None, settings.config_hash
    logger.info("Pages: block size %d, SWA block size %s, prefix match unit %s; configuration %s", *geometry)
    if settings.replay:
        logger.warning("Bounded replay is on: output is approximate, and depends on where prefix hits fall")
    if config.speculation:
        logger.info("Speculation: %s, with %d drafts a step", config.speculation.method, settings.drafts)
    if settings.max_sequences < (config.max_num_seqs or 0):
        logger.warning("max_num_batched_tokens lets only %d sequences decode at once", settings.max_sequences)
    return runner
