"""Hands a decode's Engram rows to a CUDA graph that is already running.

The rows depend on the tokens that the previous step samples. If the host gathered them before it launched the graph,
the GPU would idle through both. The graph is therefore launched first, and a kernel before each Engram layer waits for
that layer's rows in pinned memory.

That wait has a time limit, after which the graph goes on with stale rows. Nothing is sampled from such a forward pass:
`publish` reports that the rows may have come too late, and the runner repeats the pass.
"""

import threading
import time
from collections.abc import Iterator

import torch

from rorqual.device.host_signal import HOST_WAIT_TIMEOUT_S, HostSignal
from rorqual.models.interface import HostEmbedding
from rorqual.parallel.group import Group

# A kernel's wait cannot start before its graph is launched, so rows that come this soon after that are surely in time.
# The other half of the time limit is a margin for the difference between the two clocks.
_MAX_TIMELY_DELAY_S = HOST_WAIT_TIMEOUT_S / 2


class EngramFeed:
    """The pinned buffer from which decode graphs read their rows, and the signal that guards it.

    `control_group` holds all ranks, and communicates on their CPUs.
    """

    def __init__(
        self, host_embedding: HostEmbedding, max_num_tokens: int, device: torch.device, control_group: Group
    ) -> None:
        on_gpu = device.type == "cuda"
        # [max_num_tokens, bytes_per_token] uint8
        self.rows = torch.zeros(max_num_tokens, host_embedding.bytes_per_token, dtype=torch.uint8, pin_memory=on_gpu)
        self.signal = HostSignal(
            awaited=torch.zeros(1, dtype=torch.int64, device=device),
            published=torch.zeros(host_embedding.num_layers, dtype=torch.int64, pin_memory=on_gpu),
        )
        self.host_rows = self.rows.numpy()
        self._published = self.signal.published.numpy()
        self._control_group = control_group
        self._fence = threading.Lock()
        self._step_number = 0
        self._launch_time_s = 0.0

    def start_step(self) -> None:
        """Makes the forward pass that is launched next wait for `publish`."""
        self._step_number += 1
        self._launch_time_s = time.monotonic()
        self.signal.awaited.fill_(self._step_number)

    def publish(self, gather: Iterator[int]) -> bool:
        """Runs a gather into `host_rows`, and releases each layer whose index it yields.

        Returns whether the rows were in time on every rank. The ranks' sums mix their results, so all must repeat the
        pass if any was late. Until this call, the host must not wait for the pass, or for anything queued after it.
        """
        try:
            for engram_idx in gather:
                # Releasing a lock and then taking it keeps an Arm CPU from storing the number before the rows.
                with self._fence:
                    pass
                with self._fence:
                    self._published[engram_idx] = self._step_number
        finally:
            # A failed gather must not keep the GPU waiting. Its error ends the step before any token is sampled.
            self._published[:] = self._step_number

        is_late = time.monotonic() - self._launch_time_s >= _MAX_TIMELY_DELAY_S
        if self._control_group.size == 1:
            return not is_late
        return not self._control_group.all_gather(torch.tensor([is_late], dtype=torch.uint8)).any()
