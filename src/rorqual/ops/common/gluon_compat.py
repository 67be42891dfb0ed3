"""The Gluon operations whose names differ between the supported versions of Triton.

Kernels import them from here under their newest names. If Triton has neither name, the import fails.
"""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _get_renamed(owner: Any, name: str, former_name: str) -> Any:
    """The new name is tried first, since Triton keeps some former names as functions that only raise."""
    return getattr(owner, name if hasattr(owner, name) else former_name)


barrier = _get_renamed(gl, "barrier", "thread_barrier")  # Renamed in Triton 3.7.
async_load = _get_renamed(async_copy, "async_load", "async_copy_global_to_shared")  # Renamed in Triton 3.8.
tma_async_load = _get_renamed(tma, "async_load", "async_copy_global_to_shared")  # Renamed in Triton 3.8.
reinterpret = _get_renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")  # Renamed in Triton 3.9.
