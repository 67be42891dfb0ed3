"""Large blocks of host memory that a GPU can read and write."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from rorqual.errors import OutOfMemoryError, explain_oom
from rorqual.sizes import format_bytes

_REMEDY = "keep more of them on the GPU with a higher expert_cache_bytes or a lower kv_cache_memory_bytes"


def allocate_pinned(size: int, device: torch.device) -> Tensor:
    """torch's own pinned allocator would round up to a power of two, and never give the memory back."""
    with explain_oom(f"{format_bytes(size)} of pinned memory for experts", _REMEDY):
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # or a child process would get its own copy at once
    with suppress(OSError):  # a kernel without huge pages only pins more slowly
        memory.madvise(mmap.MADV_HUGEPAGE)
    array, runtime = np.frombuffer(memory, np.uint8), torch.cuda.cudart()
    tensor = torch.from_numpy(array)
    tensor[:: mmap.PAGESIZE] = 0  # on all cores; the driver would fault the pages in one by one
    with torch.cuda.device(device):  # or it would open a context on the first GPU, which may be another rank's
        error = runtime.cudaHostRegister(tensor.data_ptr(), size, 0)
    if int(error):
        reason = runtime.cudaGetErrorString(error)
        raise OutOfMemoryError(f"cannot pin {format_bytes(size)} of host memory for experts ({reason}): {_REMEDY}")

    def unpin(address: int, _alive: mmap.mmap) -> None:
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(address)

    weakref.finalize(array, unpin, tensor.data_ptr(), memory).atexit = False
    return tensor
