"""Reads a GPU's progress in the middle of a step, so that the watchdog does not take a long step for a hang."""

from collections.abc import Callable

from rorqual.device.progress_events import count_pending_events
from rorqual.engine.watchdog import DeviceProbe, PeriodicThread
from rorqual.runner.model_runner import ModelRunner


def start_device_probe(runner: ModelRunner, is_busy: Callable[[], bool]) -> PeriodicThread:
    """Starts a thread that records progress whenever the device advances. `is_busy` says whether any rank is in a step.

    An eager step records CUDA events between its operations. A CUDA graph has no such events, but its batch is so
    small that only fetching experts over PCIe can make it slow. The expert cache counts those fetches on the device at
    every layer, so its counters show the progress instead.
    """

    def read_device_state() -> object:
        with runner.inference_context():
            return count_pending_events(), runner.get_expert_cache_stats()

    return PeriodicThread("rorqual-device-probe", DeviceProbe(read_device_state, is_busy).check)
