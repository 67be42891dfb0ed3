"""Injects a fault into one of an engine's processes. Python imports this at start-up if its folder is on PYTHONPATH.

FAULT_PROCESS names the process by its module under `rorqual.engine`, which is `core_main` or `executor.worker`.
FAULT_KIND is either `slow_tables`, which applies from the start, or a key of `HANGS`. A hang begins when the process
gets SIGUSR1, and happens in its main thread, whatever that thread is doing. With `slow_tables`, reading each row of an
Engram table takes FAULT_ROW_S seconds.
"""

import os
import re
import signal
import sys
import threading
import time


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def spin():
    while True:
        pass


def spin_with_gil():
    # This match backtracks for an exponential time, and never releases the GIL.
    re.fullmatch("(a*)*b", "a" * 100)


def slow_down_engram_tables(seconds_per_row):
    from rorqual.models.deepseek_v41 import engram_tables

    real_gather = engram_tables._gather

    def slow_gather(table, rows, out):
        time.sleep(rows.size * seconds_per_row)
        real_gather(table, rows, out)

    engram_tables._gather = slow_gather


HANGS = {"deadlock": deadlock, "spin": spin, "spin_with_gil": spin_with_gil}

if f"rorqual.engine.{os.environ['FAULT_PROCESS']}" in " ".join(sys.orig_argv):
    if os.environ["FAULT_KIND"] == "slow_tables":
        slow_down_engram_tables(float(os.environ["FAULT_ROW_S"]))
    else:
        hang = HANGS[os.environ["FAULT_KIND"]]
        signal.signal(signal.SIGUSR1, lambda *_: hang())
