"""The step loop: schedule, launch, commit."""

import logging
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch

from rorqual.cache.arena import Arena
from rorqual.checkpoint.manifest import resident_bytes
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.loader import Loader
from rorqual.runner.memory import memory_budget, plan_memory, return_freed_memory
from rorqual.runner.runner import Launched, Runner
from rorqual.runner.settings import find_device, settle
from rorqual.scheduler.allocator import Allocator
from rorqual.scheduler.messages import Limits, Load, NewSequence, Update
from rorqual.scheduler.scheduler import Scheduler
from rorqual.sizes import in_units

logger = logging.getLogger(__name__)


class EngineCore:
    """Token ids in, token ids out. For one thread at a time."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        if config.speculation:
            raise ConfigError("speculative_config: speculative decoding is not available yet")
        loader = Loader(config, folder)
        try:
            self.runner = _start_runner(config, loader)
        except torch.OutOfMemoryError:
            raise ConfigError(
                "too little memory: the GPU filled up at start-up; does another program use it?"
            ) from None
        self.settings = settings = self.runner.settings
        allocator = Allocator(settings.layout, len(self.runner.step.arena.pages), settings.prefix_unit, settings.replay)
        self.scheduler = Scheduler(
            allocator, settings.max_sequences, settings.max_tokens, loader.architecture.decoder_reach
        )
        vocab_size = loader.architecture.vocab_size
        self.limits = Limits(vocab_size, settings.max_length, config.max_logprobs, loader.eos_token_ids)
        self._launched: deque[Launched] = deque()

    def add(self, sequence: NewSequence) -> None:
        self.scheduler.add(sequence)

    def abort(self, sequence_id: int) -> None:
        self.scheduler.abort(sequence_id)

    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._launched)

    def step(self) -> list[Update]:
        """With overlap, it launches one step and returns the results of the step before."""
        plan = self.scheduler.schedule()
        if plan is not None:
            self._launched.append(self.runner.launch(plan))
        if len(self._launched) > (self.settings.overlap and plan is not None):
            return self.scheduler.commit(self._launched.popleft().results())
        return []

    def load(self) -> Load:
        return self.scheduler.load()

    def close(self) -> None:
        if not hasattr(self, "runner"):
            return
        if self.settings.device.type == "cuda":
            torch.cuda.synchronize(self.settings.device)
        self._launched.clear()
        del self.runner
        return_freed_memory(self.settings.device)


def _start_runner(config: EngineConfig, loader: Loader) -> Runner:
    architecture = loader.architecture
    settings = settle(config, architecture, loader.stored_dtype, find_device(config.device, architecture))
    device, layout, on_gpu = settings.device, settings.layout, settings.device.type == "cuda"
    budget, weight_bytes = memory_budget(config, device), resident_bytes(loader.manifest, settings.dtype.itemsize)
    plan = plan_memory(config, architecture, settings, budget, weight_bytes)  # fails now rather than after loading

    reserved = torch.cuda.memory_reserved(device) if on_gpu else 0
    model = loader.load(device, settings.dtype, layout, bool(settings.replay))
    return_freed_memory(device)
    if on_gpu:
        weight_bytes = torch.cuda.memory_reserved(device) - reserved
        plan = plan_memory(config, architecture, settings, budget, weight_bytes)
    if plan.max_length < settings.max_length:
        logger.warning("The cache holds one sequence of at most %d tokens, so that is max_model_len", plan.max_length)
    settings = replace(settings, max_length=plan.max_length)
    workspace = architecture.workspace_floats(settings.max_tokens, plan.max_length)
    arena = Arena(layout, plan.pages, settings.max_sequences + 1, plan.max_length, workspace, device)
    runner = Runner(model, arena, architecture.vocab_size, settings)

    path = "torch operations"
    if on_gpu:
        path = f"Triton kernels with {len(settings.graph_sizes) or 'no'} CUDA graphs"
    dtype, weights = str(settings.dtype).removeprefix("torch."), "random" if config.load_format == "dummy" else "stored"
    logger.info("%s, %s weights, %s on %s: %s", type(architecture).__name__, weights, dtype, device, path)
    sizes = map(in_units, (weight_bytes, plan.scratch_bytes, plan.pages * layout.page_bytes))
    logger.info("Memory: weights %s, scratch %s, cache %s (%d tokens)", *sizes, plan.pages * layout.block_size)
    geometry = layout.block_size, settings.window_block or None, settings.prefix_unit or None, settings.config_hash
    logger.info("Pages: block size %d, SWA block size %s, prefix match unit %s; configuration %s", *geometry)
    if settings.replay:
        logger.warning("Bounded replay is on: output is approximate, and depends on where prefix hits fall")
    if on_gpu:
        logger.info("Compiling kernels; later starts find them in Triton's cache")
        runner.prepare_gpu()
    return runner
