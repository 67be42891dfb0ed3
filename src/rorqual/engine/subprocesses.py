"""Inspects the engine's child processes, and waits a bounded time for its processes and threads to end."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil

from rorqual.errors import GENERAL_OOM_ADVICE, format_ulimit_advice

# How long to wait for a process or thread to end. Even a killed process cannot exit while it waits for an unresponsive
# disk or driver, so every such wait has a limit.
EXIT_TIMEOUT_S = 2.0
_POLL_INTERVAL_S = 0.01


def is_stopped(pid: int) -> bool:
    """Returns whether a signal or a debugger has stopped the process."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def describe_exit(returncode: int) -> str:
    """Describes a `Popen.returncode` for an error message, with advice if the process may have run out of memory."""
    was_killed = returncode == -signal.SIGKILL
    if returncode >= 0:
        description = f"its process exited with status {returncode}"
    elif was_killed:
        description = "its process was killed"
    else:
        description = f"its process got signal {-returncode} ({signal.strsignal(-returncode)})"

    # Linux kills a process that fills the memory. Under a ulimit, native libraries exit or abort by themselves.
    if was_killed or (returncode != 0 and format_ulimit_advice()):
        return f"{description}, perhaps for lack of host memory: {GENERAL_OOM_ADVICE}{format_ulimit_advice()}"
    return description


def wait_for_processes(processes: list[subprocess.Popen[bytes]], timeout_s: float) -> None:
    """Waits until all the processes have exited, for at most `timeout_s` in total."""
    deadline = time.monotonic() + timeout_s
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def wait_for_process_group(group_id: int, timeout_s: float) -> None:
    """Waits until a process group holds only zombies. Its members need not be children of this process."""
    deadline = time.monotonic() + timeout_s
    pids = psutil.pids()
    while True:
        pids = [pid for pid in pids if _is_live_group_member(pid, group_id)]
        if not pids or time.monotonic() >= deadline:
            return
        time.sleep(_POLL_INTERVAL_S)


def _is_live_group_member(pid: int, group_id: int) -> bool:
    try:
        return os.getpgid(pid) == group_id and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def wait_for_thread(thread: threading.Thread) -> None:
    """Joins a thread that has been told to end, unless it is the current thread.

    It can be the current thread because the garbage collector may close an engine from any thread.
    """
    if thread is not threading.current_thread():
        thread.join(EXIT_TIMEOUT_S)
