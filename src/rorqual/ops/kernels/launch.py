"""Launches kernels, or only compiles them."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from rorqual.errors import ConfigError

# Grids are sized for an H100's multiprocessors. A constant, so that sums are split alike on every GPU.
MULTIPROCESSORS = 132

_compiling: ContextVar[list[Any] | None] = ContextVar("compiling", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    compiling = _compiling.get()
    try:
        compiled = kernel.run(*args, grid=grid, warmup=compiling is not None, **options)
    except triton.OutOfResources as error:
        lack = f"{error.name}: {error.required} needed, {error.limit} available"
        raise ConfigError(f"this GPU cannot run this model's kernels, which are sized for an H100 ({lack})") from None
    if compiling is not None:
        compiling.append(compiled)


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, launches write nothing, and their kernels compile on all cores. On exit the list holds the kernels."""
    kernels: list[Any] = []
    token = _compiling.set(kernels)
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _compiling.reset(token)
    kernels[:] = dict.fromkeys(kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels)


def new_indices(like: Tensor) -> Tensor:
    """For a kernel's result that torch will index with. While kernels only compile, it must be valid unwritten."""
    return torch.empty_like(like) if _compiling.get() is None else torch.zeros_like(like)


def power_of_two(size: int, lowest: int = 1, highest: int = 1 << 30) -> int:
    """Tiles are chosen from sizes rounded up like this, so that a few rehearsed steps compile every variant."""
    return min(max(1 << (size - 1).bit_length(), lowest), highest)


def blocks(size: int, block: int) -> int:
    return -(-size // block)
