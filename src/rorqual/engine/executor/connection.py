"""A socket between two ranks that notices when the other end dies or falls silent."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from rorqual.engine import messages as frames
from rorqual.engine.children import wait_for_thread
from rorqual.engine.watchdog import TICK_S, Stopwatch
from rorqual.errors import describe

SILENCE_S = 15.0  # Under the watchdog's limit, so that a silent rank is reported as such.
REMOTE_START_SILENCE_S = 300.0
DIED = "has died"


class Link:
    """Each end sends its `pulse` every tick. `lost` gets the cause once, on another thread, and then `inbox` gets None.

    A rank that is starting may be silent, since an import can hold the GIL for long. So until `watch` is called,
    silence counts only while `suspect` returns True, and the limit is `silence_s`.
    """

    def __init__(
        self,
        channel: socket.socket,
        lost: Callable[[str], None],
        pulse: Callable[[], frames.Alive],
        suspect: Callable[[], bool],
        silence_s: float,
    ) -> None:
        self.inbox: SimpleQueue[frames.Order | None] = SimpleQueue()
        self.last_pulse = frames.Alive()  # of the other end
        self._channel = channel
        self._lost = lost
        self._pulse = pulse
        self._suspect = suspect
        self._silence_s = silence_s
        self._silence = Stopwatch()
        self._sending = threading.Lock()
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(target=work, name="rorqual-link", daemon=True) for work in (self._read, self._tick)
        ]
        for thread in self._threads:
            thread.start()

    def watch(self) -> None:
        """From now on, any silence of `SILENCE_S` ends the link."""
        self._silence.reset()
        self._silence_s = SILENCE_S
        self._suspect = lambda: True

    def send(self, frame: bytes) -> None:
        with self._sending, suppress(OSError):  # the reader reports it
            self._channel.sendall(frame)

    def close(self, cause: str | None = None) -> None:
        if not self._ending.acquire(blocking=False):
            return
        self._ended.set()
        if cause:
            self._lost(cause)
        self.inbox.put(None)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    def join(self) -> None:
        """Waits for the threads of a closed link."""
        for thread in self._threads:
            wait_for_thread(thread)

    def _read(self) -> None:
        try:
            while True:
                message = frames.ORDERS.decode(frames.receive(self._channel))
                self._silence.reset()
                if isinstance(message, frames.Failed):
                    return self.close(f"failed: {message.reason}")
                if isinstance(message, frames.Alive):
                    self.last_pulse = message
                else:
                    self.inbox.put(message)
                if isinstance(message, frames.Stop):
                    return self.close()
        except (EOFError, OSError):
            self.close(DIED)
        except Exception as error:
            self.close(f"sent a message that could not be read: {describe(error)}")

    def _tick(self) -> None:
        while not self._ended.wait(TICK_S):
            if not self._suspect():
                self._silence.reset()
            elif self._silence.tick() > self._silence_s:
                return self.close(f"has not answered for {self._silence_s:g} s")
            # This thread must never block, or it could not notice that the other end has stopped reading.
            if self._sending.acquire(blocking=False):
                with suppress(OSError, ValueError):
                    (room := select.poll()).register(self._channel, select.POLLOUT)
                    if room.poll(0):
                        self._channel.sendall(frames.frame(self._pulse()))
                self._sending.release()
