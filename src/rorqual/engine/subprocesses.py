"""Looks at the engine's child processes, and waits for its processes and threads to end."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil

from rorqual.errors import GENERAL_OOM_ADVICE, format_ulimit_advice

# A killed process cannot end while it waits for a dead disk or driver, so no wait for one is longer than this.
EXIT_TIMEOUT_S = 2.0


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def describe_exit(status: int) -> str:
    """Words for a `Popen.returncode`."""
    if status >= 0:
        words = f"its process exited with status {status}"
    elif status == -signal.SIGKILL:
        words = "its process was killed"
    else:
        words = f"its process got signal {-status} ({signal.strsignal(-status)})"
    # The kernel kills a process that fills memory. Under a ulimit, native libraries exit or abort by themselves.
    if status == -signal.SIGKILL or (status and format_ulimit_advice()):
        return f"{words}, perhaps for lack of host memory: {GENERAL_OOM_ADVICE}{format_ulimit_advice()}"
    return words


def wait_for_processes(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    """Waits until all have ended, for at most `seconds` in total."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def wait_for_process_group(group: int, seconds: float) -> None:
    """Waits until a process group holds only zombies. Its members need not be this process's children."""
    deadline = time.monotonic() + seconds
    members = psutil.pids()
    while (members := [pid for pid in members if _is_live_group_member(pid, group)]) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_live_group_member(pid: int, group: int) -> bool:
    try:
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def wait_for_thread(thread: threading.Thread) -> None:
    """Joins a thread that has been told to end. The garbage collector may close an engine on that very thread."""
    if thread is not threading.current_thread():
        thread.join(EXIT_TIMEOUT_S)
