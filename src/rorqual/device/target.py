"""Describes a GPU's capabilities. This is the only module that asks the hardware what it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

MIN_FP8_CAPABILITY = (8, 9)

# The limit on the shared memory of one program (thread block), by compute capability. Other GPUs get the default.
_SHARED_MEMORY_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}
_DEFAULT_SHARED_MEMORY_KIB = 99

_H100_SMS = 132


@dataclass(frozen=True)
class Target:
    """A GPU, as launchers and start-up checks see it. `Target((9, 0))` describes a Hopper GPU without needing one."""

    compute_capability: tuple[int, int]
    name: str = ""
    is_nvidia: bool = True
    is_integrated: bool = False  # An integrated GPU shares the host's memory.
    # Launchers size their grids with this. It may decide which program computes a sum, but never the sum's order.
    num_sms: int = _H100_SMS

    @property
    def is_hopper(self) -> bool:
        """Tells whether the Gluon kernels in `ops/*/sm90.py` and Hopper's larger tiles replace the portable ones."""
        return self.compute_capability == (9, 0)

    @property
    def shared_memory_bytes(self) -> int:
        """Returns the limit on the shared memory of one program of a kernel."""
        return _SHARED_MEMORY_KIB.get(self.compute_capability, _DEFAULT_SHARED_MEMORY_KIB) << 10

    @property
    def has_fp8(self) -> bool:
        """Tells whether the tensor cores multiply FP8 values. Quantized models need this."""
        return self.compute_capability >= MIN_FP8_CAPABILITY

    @property
    def has_fp4(self) -> bool:
        """Tells whether the tensor cores multiply FP4 values. The kernels convert FP4 to FP8 either way."""
        return self.compute_capability >= (10, 0)

    @property
    def has_tcgen05(self) -> bool:
        """Tells whether the tensor cores have the instructions of data-center Blackwell GPUs."""
        return self.compute_capability[0] in (10, 11)

    @property
    def has_pdl(self) -> bool:
        """Tells whether a kernel can start before the previous one has ended (programmatic dependent launch)."""
        return self.compute_capability >= (9, 0)


# Triton's interpreter runs the portable kernels on a CPU, and has none of the optional features.
INTERPRETER = Target(compute_capability=(0, 0), name="Triton's interpreter", is_nvidia=False)

_current_target: Target | None = None


def query_target(device: torch.device | int) -> Target:
    """Asks the driver about one of this machine's GPUs."""
    properties = torch.cuda.get_device_properties(device)
    return Target(
        compute_capability=(properties.major, properties.minor),
        name=properties.name,
        is_nvidia=not torch.version.hip,
        is_integrated=bool(properties.is_integrated),
        num_sms=properties.multi_processor_count,
    )


def query_gpu_uuid(device: torch.device | int) -> str:
    """Returns an identifier that is equal in two processes exactly when they use the same GPU."""
    return str(torch.cuda.get_device_properties(device).uuid)


def can_access_gpu(device: torch.device, gpu_uuid: str) -> bool:
    """Tells whether kernels on `device` can address the memory of a GPU, which this process must be able to see."""
    for index in range(torch.cuda.device_count()):
        if query_gpu_uuid(index) == gpu_uuid:
            return index == device.index or torch.cuda.can_device_access_peer(device.index, index)
    return False


def current_target() -> Target:
    """Returns the target for which launchers choose kernels and tiles.

    A process runs on one GPU, so this describes the device that was current at the first call.
    """
    global _current_target
    if _current_target is None:
        from triton import knobs  # Only launchers get here, so the CPU path needs no Triton.

        _current_target = INTERPRETER if knobs.runtime.interpret else query_target(torch.cuda.current_device())
    return _current_target


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Makes launchers choose the kernels and tiles of `target`, whatever GPU this machine has."""
    global _current_target
    previous = _current_target
    _current_target = target
    try:
        yield
    finally:
        _current_target = previous
