"""Starts the processes of ranks 1 and up on this machine, for the executor and for `rorqual bench forward`.

This module does not import torch, because a worker reads its rendezvous before that slow import.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import msgspec

from rorqual.engine.subprocesses import wait_for_processes
from rorqual.parallel.rendezvous import Rendezvous

# The environment variable that gives a launched process its `Rendezvous`, as JSON.
_RENDEZVOUS_VARIABLE = "RORQUAL_RENDEZVOUS"
# Freeing hundreds of GiB takes a while, but a process that waits for an unresponsive disk never exits.
_KILLED_EXIT_TIMEOUT_S = 60


class RankLauncher:
    """Starts and owns the other ranks' processes. The process that creates it is rank 0.

    The ranks find each other through a file store in a temporary folder. They divide `total_num_threads` evenly, and
    rank 0 must limit itself to `num_threads` too.
    """

    def __init__(self, world_size: int, total_num_threads: int) -> None:
        self._store_folder = TemporaryDirectory()
        self.rendezvous = Rendezvous(
            rank=0,
            world_size=world_size,
            local_rank=0,
            local_world_size=world_size,
            store_path=f"{self._store_folder.name}/store",
        )
        self.num_threads = max(total_num_threads // world_size, 1)
        self.processes: dict[int, subprocess.Popen[bytes]] = {}  # The key is the rank.

    def spawn(
        self, rank: int, entry_point: Sequence[str], *, stdin: int | None = None, pass_fds: Sequence[int] = ()
    ) -> None:
        """Starts one rank, which finds its rendezvous with `read_launcher_rendezvous`.

        `entry_point` holds the interpreter's arguments, such as `["-m", "rorqual", "bench", ...]`. The keyword
        arguments are those of `subprocess.Popen`.
        """
        rendezvous = self.rendezvous._replace(rank=rank, local_rank=rank)
        env = os.environ | {
            _RENDEZVOUS_VARIABLE: msgspec.json.encode(rendezvous).decode(),
            "OMP_NUM_THREADS": str(self.num_threads),
        }
        # -P keeps the current folder, which may be a model's, off the import path.
        command = [sys.executable, "-P", *entry_point]
        self.processes[rank] = subprocess.Popen(command, env=env, stdin=stdin, pass_fds=pass_fds)

    def kill(self) -> None:
        """Kills every rank without waiting. Any thread may call it, even while ranks are being started."""
        for process in list(self.processes.values()):
            process.kill()

    def stop(self, grace_period_s: float = 0.0) -> None:
        """Gives the ranks `grace_period_s` to exit by themselves, kills the rest, and waits until they are gone."""
        processes = list(self.processes.values())
        wait_for_processes(processes, grace_period_s)
        self.kill()
        wait_for_processes(processes, _KILLED_EXIT_TIMEOUT_S)

    def close(self) -> None:
        """Removes the file store. Call it after `stop`, and after the process groups have been closed."""
        self._store_folder.cleanup()


def read_launcher_rendezvous() -> Rendezvous | None:
    """Returns this process's rendezvous if a `RankLauncher` started it, and otherwise None."""
    if _RENDEZVOUS_VARIABLE not in os.environ:
        return None
    return msgspec.json.decode(os.environ[_RENDEZVOUS_VARIABLE], type=Rendezvous)
