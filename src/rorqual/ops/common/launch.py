"""Launches kernels, or only compiles them."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rorqual.device.target import current_target
from rorqual.errors import ConfigError

# Grids are sized for an H100's multiprocessors. A constant, so that sums are split alike on every GPU.
SPLIT_SMS = 132
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs neither assembly nor Gluon

_compiled_kernels: ContextVar[list[Any] | None] = ContextVar("compiling", default=None)


def _serialize_kernel_parsing() -> None:
    """Before Python 3.11.8, threads that call `ast.parse` at once can fail with a SystemError (CPython's gh-106905)."""
    parse, lock = triton.runtime.jit.JITCallable.parse, threading.RLock()

    def alone(function: Any) -> Any:
        with lock:
            return parse(function)

    triton.runtime.jit.JITCallable.parse = alone


if sys.version_info < (3, 11, 8):
    _serialize_kernel_parsing()


def on_hopper() -> bool:
    return current_target().is_hopper


def import_sm90_kernels(name: str) -> Any:
    """That module of Gluon kernels, which only such a GPU needs to import."""
    return import_module(f"rorqual.ops.{name}.sm90")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, pdl: bool = True, **options: Any) -> None:
    """If `early`, it may start before the kernel in front of it has ended. So every kernel calls `await_inputs`."""
    compiling, pdl = _compiled_kernels.get(), pdl and current_target().has_pdl
    try:
        # Fusing multiplies with adds is Triton's default, but 3.9 warns of a change unless it is asked for.
        compiled = kernel.run(
            *args, grid=grid, warmup=compiling is not None, launch_pdl=pdl, enable_fp_fusion=True, **options
        )
    except triton.OutOfResources as error:
        lack = f"{error.name}: {error.required} needed, {error.limit} available"
        raise ConfigError(f"this GPU cannot run this model's kernels ({lack}); device='cpu' works") from None
    if compiling is not None:
        compiling.append(compiled)
        future = getattr(compiled, "future", None)  # A finished kernel has none, and Triton 3.9 sets it to None.
        if future is not None and future.done():
            compiled.result()  # until then Triton 3.6 hashes the kernel anew for each launch, which adds up to seconds


@triton.jit
def pdl_wait() -> None:
    """Before this, a program may read only weights. After it, the next kernel may start and do the same."""
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, launches write nothing, and their kernels compile on all cores. On exit the list holds the kernels."""
    kernels: list[Any] = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        token = _compiled_kernels.set(kernels)
        try:
            with triton.AsyncCompileMode(pool):
                yield kernels
        finally:
            _compiled_kernels.reset(token)
        new = dict.fromkeys(kernel.result() for kernel in kernels if hasattr(kernel, "result"))
        kernels[:] = dict.fromkeys(kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels)
        # Triton 3.6 builds each launcher with a C compiler, and would do so one at a time, at the first launch.
        list(pool.map(lambda kernel: triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata), new))


@lru_cache(maxsize=None, typed=True)
def cached_constexpr(value: Any) -> Any:
    """For a field of a tuple argument. Triton finds its kernel sooner if equal constants are one object."""
    return tl.constexpr(value)


def empty_indices_like(like: Tensor) -> Tensor:
    """For a kernel's result that torch will index with. While kernels only compile, it must be valid unwritten."""
    return torch.empty_like(like) if _compiled_kernels.get() is None else torch.zeros_like(like)


def next_power_of_2(size: int, minimum: int = 1, maximum: int = 1 << 30) -> int:
    """Tiles are chosen from sizes rounded up like this, so that a few rehearsed steps compile every variant."""
    return min(max(1 << (size - 1).bit_length(), minimum), maximum)
