"""The counters through which the host tells a kernel that is already queued that its inputs are ready."""

from typing import NamedTuple

from torch import Tensor

# A kernel gives up waiting for the host after this long, so that a host that is stuck or suspended frees the GPU.
HOST_WAIT_TIMEOUT_S = 2.0


class HostSignal(NamedTuple):
    """Says which parts of a buffer in pinned memory hold the present step's data.

    Part `i` is ready once `published[i] >= awaited[0]`. Work that is queued without raising `awaited`, such as a
    graph's capture, therefore never waits.
    """

    awaited: Tensor  # [1] int64 on the device. The host sets it to the step's number, in stream order.
    published: Tensor  # [num_parts] int64 in pinned memory. The host sets each item as soon as that part is written.
