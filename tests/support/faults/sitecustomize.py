"""Plants a fault in one of an engine's processes. Python runs this at start-up when its folder is on PYTHONPATH.

FAULT_KIND names a function below, and FAULT_PROCESS is `worker` or `follower`. SIGUSR1 sets the fault off in the main
thread, wherever that is. `slow_tables` needs no signal.
"""

import os
import re
import signal
import sys
import threading
import time


def lock():
    (held := threading.Lock()).acquire()
    held.acquire()


def spin():
    while True:
        pass


def spin_with_gil():
    re.fullmatch("(a*)*b", "a" * 100)


def slow_tables():
    """Each of Engram's rows takes FAULT_ROW_S to read."""
    from rorqual.models.deepseek_v41 import engram

    def gather(table, rows, out, gather=engram._gather):
        time.sleep(rows.size * float(os.environ["FAULT_ROW_S"]))
        gather(table, rows, out)

    engram._gather = gather


if f"rorqual.engine.{os.environ['FAULT_PROCESS']}" in " ".join(sys.orig_argv):
    if (fault := globals()[os.environ["FAULT_KIND"]]) is slow_tables:
        slow_tables()
    else:
        signal.signal(signal.SIGUSR1, lambda *_: fault())
