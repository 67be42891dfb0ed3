"""Starts and joins the benchmark's ranks. Unlike a server's workers, every rank runs the whole command itself."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from rorqual.config import EngineConfig
from rorqual.engine.executor.launch import RankLauncher, read_launcher_rendezvous
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import Mesh, init_mesh, open_store
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.resolved_config import find_device


def find_rendezvous(config: EngineConfig) -> Rendezvous | None:
    """Returns this process's rendezvous if rank 0 or torchrun started it, and None if the user did."""
    return read_launcher_rendezvous() or Rendezvous.from_torchrun(config)


@contextmanager
def join_ranks(
    config: EngineConfig, loader: ModelLoader, rendezvous: Rendezvous | None, command: Sequence[str]
) -> Iterator[Mesh]:
    """Yields the mesh of all ranks. Without a rendezvous, this process is rank 0 and starts the others."""
    if rendezvous is None and config.world_size == 1:
        yield Mesh()
        return

    # A missing device is reported before any other process is started.
    device = find_device(
        config.device, loader.architecture, rendezvous or Rendezvous(local_world_size=config.world_size)
    )
    with ExitStack() as cleanup:
        if rendezvous is None:
            rendezvous = _start_other_ranks(config.world_size, command, cleanup)
        mesh = init_mesh(loader.parallel_rank, rendezvous, open_store(rendezvous), device)
        cleanup.callback(mesh.close)
        yield mesh
        mesh.barrier()


def _start_other_ranks(world_size: int, command: Sequence[str], cleanup: ExitStack) -> Rendezvous:
    """Runs `rorqual` with the same arguments once for each other rank, and returns rank 0's rendezvous."""
    launcher = RankLauncher(world_size, torch.get_num_threads())
    cleanup.callback(launcher.close)
    cleanup.callback(launcher.stop)
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(launcher.num_threads)
    for rank in range(1, world_size):
        launcher.spawn(rank, ["-m", "rorqual", *command, "--log-level=error"])
    return launcher.rendezvous
