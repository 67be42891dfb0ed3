"""Copies arrays from the host to the device without blocking the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rorqual.sizes import round_up

IntArrays = Sequence[Sequence[int] | np.ndarray]

# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes, which is this many int32 values.
_ALIGNMENT = 4


def pack_int32(arrays: IntArrays) -> tuple[np.ndarray, list[slice]]:
    """Packs 1-D arrays into one int32 array, and returns it with the slice of each. Slices are aligned to 16 bytes."""
    sections = []
    offset = 0
    for array in arrays:
        sections.append(slice(offset, offset + len(array)))
        offset += round_up(len(array), _ALIGNMENT)

    packed = np.zeros(offset, np.int32)
    for section, array in zip(sections, arrays, strict=True):
        packed[section] = array
    return packed, sections


def to_pinned(array: np.ndarray, device: torch.device) -> Tensor:
    """Returns the array as a host tensor, which is pinned if `device` is a GPU.

    A copy from pinned memory does not wait for the GPU, and torch keeps that memory until the copy has run.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Queues a copy of the array to the device on the current stream."""
    return to_pinned(array, device).to(device, non_blocking=True)


def upload_packed(arrays: IntArrays, device: torch.device) -> list[Tensor]:
    """Uploads several 1-D arrays in one copy, and returns an int32 view of each."""
    packed, sections = pack_int32(arrays)
    buffer = upload(packed, device)
    return [buffer[section] for section in sections]
