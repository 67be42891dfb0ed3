"""Copies from the host that do not wait for the device."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rorqual.sizes import round_up

IntArrays = Sequence[Sequence[int] | np.ndarray]


def pack_int32(parts: IntArrays) -> tuple[np.ndarray, list[slice]]:
    """One int32 array, and each part's section of it.

    Sections start on 16 bytes, since Triton compiles anew for a pointer that does not.
    """
    starts = [0, *accumulate(round_up(len(part), 4) for part in parts)]
    array = np.zeros(starts[-1], np.int32)
    sections = [slice(start, start + len(part)) for start, part in zip(starts, parts, strict=False)]
    for section, part in zip(sections, parts, strict=True):
        array[section] = part
    return array, sections


def to_pinned(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory a copy does not wait for the GPU. torch keeps the block until the copy has run."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return to_pinned(array, device).to(device, non_blocking=True)


def upload_packed(parts: IntArrays, device: torch.device) -> list[Tensor]:
    """In one copy."""
    array, sections = pack_int32(parts)
    buffer = upload(array, device)
    return [buffer[section] for section in sections]
