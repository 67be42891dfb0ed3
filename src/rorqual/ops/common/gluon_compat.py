"""The Gluon operations whose names differ between the supported versions of Triton.

Kernels import them from here under their newest names. If Triton has neither name, the import fails.
"""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _get_renamed(owner: Any, name: str, old_name: str) -> Any:
    """Returns an attribute by its new name if that exists. Triton keeps some old names as functions that only raise."""
    return getattr(owner, name if hasattr(owner, name) else old_name)


# The new names arrived in Triton 3.7 (`barrier`), 3.8 (the loads and the store) and 3.9 (`reinterpret`).
barrier = _get_renamed(gl, "barrier", "thread_barrier")
async_load = _get_renamed(async_copy, "async_load", "async_copy_global_to_shared")
tma_async_load = _get_renamed(tma, "async_load", "async_copy_global_to_shared")
tma_async_store = _get_renamed(tma, "async_store", "async_copy_shared_to_global")
reinterpret = _get_renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
