"""What a rank's GPU shows of its progress, read without waiting for the step."""

from collections.abc import Callable

from rorqual.device import progress_events as milestones
from rorqual.engine.watchdog import DeviceProbe, PeriodicThread
from rorqual.runner.model_runner import ModelRunner


def start_device_probe(runner: ModelRunner, busy: Callable[[], bool]) -> PeriodicThread:
    """Starts a thread that turns the device's progress into heartbeats.

    An eager step leaves events between its operations. A graph has none, but it holds so few tokens that only fetching
    experts over PCIe can make it slow, and the expert cache counts those on the device at every layer.
    """

    def read() -> object:
        with runner.inference_context():
            return milestones.count_pending_events(), runner.expert_traffic() if runner.expert_traffic else None

    return PeriodicThread("rorqual-device-probe", DeviceProbe(read, busy).check)
