"""Settles the options that depend on the model or the machine."""

import math
import os
from dataclasses import dataclass
from importlib.util import find_spec
from shutil import which

import torch

from rorqual.cache.layout import Layout, lay_out
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.interface import Architecture
from rorqual.runner.ladder import graph_ladder

_OLDEST_GPU = (8, 9)  # the first with FP8 tensor cores
_OLDEST_GPU_UNQUANTISED = (8, 0)  # and with bfloat16 ones


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    layout: Layout
    prefix_unit: int  # 0: no prefix caching
    max_length: int  # the memory plan lowers it, unless the user chose it
    max_sequences: int
    max_tokens: int
    max_logprobs: int
    overlap: bool
    graph_sizes: tuple[int, ...]  # in sequences, ascending


def settle(config: EngineConfig, architecture: Architecture, stored_dtype: str) -> Settings:
    device = _device(config.device, architecture)
    on_gpu = device.type == "cuda"
    dtype = _dtype(config.dtype, architecture, stored_dtype, on_gpu)
    max_length = config.max_model_len or architecture.max_position_embeddings
    if max_length > architecture.max_position_embeddings:
        limit = architecture.max_position_embeddings
        raise ConfigError(f"max_model_len={max_length} exceeds the model's max_position_embeddings of {limit}")
    max_tokens = config.max_num_batched_tokens or (8192 if on_gpu else 512)
    max_sequences = min(config.max_num_seqs or (256 if on_gpu else 64), max_tokens)
    block_size, unit = _geometry(config, architecture)
    layout = lay_out(architecture.state(dtype.itemsize, config.swa_block_size or 64), block_size, rewind=unit)
    sizes = graph_ladder(max_sequences, config.cudagraph_capture_sizes or (), config.max_cudagraph_capture_size)
    return Settings(
        device,
        dtype,
        layout,
        unit,
        max_length,
        max_sequences,
        min(max_tokens, max_sequences * max_length),
        min(config.max_logprobs, architecture.vocab_size),
        on_gpu if config.async_scheduling is None else config.async_scheduling,
        sizes if on_gpu and not config.enforce_eager else (),
    )


def _device(name: str, architecture: Architecture) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise ConfigError(f"device={name!r}: torch {torch.__version__} sees {count} CUDA devices")
    oldest = _OLDEST_GPU if architecture.quantized else _OLDEST_GPU_UNQUANTISED
    if torch.cuda.get_device_capability(index) < oldest:
        needs = "this model needs compute capability {}.{}".format(*oldest)
        raise ConfigError(f"{torch.cuda.get_device_name(index)} is too old: {needs}; device='cpu' works")
    if find_spec("triton") is None:
        raise ConfigError("the GPU path needs the triton package; device='cpu' works without it")
    if not (os.environ.get("CC") or which("gcc") or which("clang")):
        raise ConfigError("Triton needs a C compiler to launch kernels: install gcc, or set CC")
    architecture.check_kernels()
    return torch.device("cuda", index)


def _dtype(name: str, architecture: Architecture, stored: str, on_gpu: bool) -> torch.dtype:
    if name == "auto":
        if architecture.quantized:
            name = "bfloat16"
        else:  # few CPUs multiply 16-bit floats quickly
            name = stored if on_gpu and stored in ("bfloat16", "float16") else "float32"
    if name == "float16" and architecture.has_window_rings:
        raise ConfigError("dtype='float16' lacks the range that DeepSeek models need; use bfloat16 or float32")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _geometry(config: EngineConfig, architecture: Architecture) -> tuple[int, int]:
    block_size, multiple = config.block_size or architecture.default_block_size, architecture.block_multiple
    if block_size % multiple:
        raise ConfigError(f"block_size={block_size} must be a multiple of {multiple}, this model's compression ratio")
    if config.swa_block_size and not architecture.has_window_rings:
        raise ConfigError("swa_block_size is for DeepSeek models; leave it out")
    unit = config.prefix_match_unit or math.gcd(32, block_size)
    if block_size % unit:
        example = math.gcd(32, block_size)
        raise ConfigError(f"prefix_match_unit={unit} must divide block_size={block_size}, as {example} does")
    return block_size, unit if config.enable_prefix_caching else 0
