"""What a rank's GPU shows of its progress, read without waiting for the step."""

from collections.abc import Callable

from rorqual.device import progress_events as milestones
from rorqual.engine.watchdog import DeviceProbe, Ticker
from rorqual.runner.model_runner import Runner


def probe_device(runner: Runner, busy: Callable[[], bool]) -> Ticker:
    """Starts a thread that turns the device's progress into heartbeats.

    An eager step leaves events between its operations. A graph has none, but it holds so few tokens that only fetching
    experts over PCIe can make it slow, and the expert cache counts those on the device at every layer.
    """

    def read() -> object:
        with runner.on_device():
            return milestones.pending(), runner.expert_traffic() if runner.expert_traffic else None

    return Ticker("rorqual-device-probe", DeviceProbe(read, busy).check)
