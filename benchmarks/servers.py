"""Starts `rorqual serve` on a free loopback port, for the benchmarks that measure the HTTP process."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil


@contextmanager
def run_server(flags: Sequence[str], entry: Sequence[str] = ("-m", "rorqual")) -> Iterator[tuple[psutil.Process, int]]:
    """Yields the HTTP process and its port once it is ready. `entry` tells Python how to run the `rorqual` command."""
    command = [sys.executable, *entry, "serve", *flags, "--port", "0", "--disable-log-stats"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = _wait_for_port(server)
            # An unread pipe would hide the server's errors, and would stall the server once it is full.
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield psutil.Process(server.pid), port
        finally:
            server.kill()


def _wait_for_port(server: subprocess.Popen) -> int:
    for line in server.stderr:
        if ready := re.search(r"Ready on .*:(\d+)", line):
            return int(ready[1])
        sys.stderr.write(line)
    sys.exit("The server did not start")
