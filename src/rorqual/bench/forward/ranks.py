"""Every rank runs the benchmark itself, and a replay takes as long as it does on the slowest."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

import msgspec
import torch

from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import Mesh, init_mesh, open_store
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.resolved_config import find_device

_VENUE = "RORQUAL_BENCH_VENUE"  # tells a copy of the command which rank it is


def given_venue(config: EngineConfig) -> Rendezvous | None:
    if _VENUE in os.environ:
        return msgspec.json.decode(os.environ[_VENUE], type=Rendezvous)
    return Rendezvous.from_torchrun(config)


@contextmanager
def joined_ranks(
    config: EngineConfig, loader: ModelLoader, venue: Rendezvous | None, command: Sequence[str]
) -> Iterator[Mesh]:
    """Without a `venue`, this is rank 0, and starts the others as copies of the `command`."""
    if venue is None and config.world_size == 1:
        yield Mesh()
        return
    with ExitStack() as cleanup:
        alone = Rendezvous(local_world_size=config.world_size)
        device = find_device(config.device, loader.architecture, venue or alone)
        if venue is None:
            venue = Rendezvous(
                0, config.world_size, 0, config.world_size, f"{cleanup.enter_context(TemporaryDirectory())}/store"
            )
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(torch.get_num_threads() // config.world_size, 1))
            for rank in range(1, config.world_size):
                own = msgspec.json.encode(venue._replace(rank=rank, local_rank=rank)).decode()
                environment = os.environ | {_VENUE: own, "OMP_NUM_THREADS": str(torch.get_num_threads())}
                copy = [sys.executable, "-P", "-m", "rorqual", *command, "--log-level=error"]
                process = cleanup.enter_context(subprocess.Popen(copy, env=environment))
                cleanup.callback(process.kill)
        mesh = init_mesh(loader.parallel_rank, venue, open_store(venue), device)
        cleanup.callback(mesh.close)
        yield mesh
        mesh.all_gather_object()
