"""Joins the ranks into groups. They are private: a program's own torch.distributed set-up is left alone."""

import os
import socket
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch

from rorqual.parallel.group import Group
from rorqual.parallel.rank import ParallelRank
from rorqual.parallel.rendezvous import Rendezvous

distributed: Any = torch.distributed  # its classes depend on how torch was built

# How long a step's collectives wait. An engine's watchdog finds hangs, so there a slow or suspended rank has no limit.
TIMEOUT_WITH_WATCHDOG = timedelta(days=14)
_DEFAULT_TIMEOUT = timedelta(minutes=10)
_STARTUP_TIMEOUT = timedelta(hours=2)  # ranks load and compile at their own pace


class Mesh(NamedTuple):
    parallel_rank: ParallelRank = ParallelRank()
    rendezvous: Rendezvous = Rendezvous()
    tp_group: Group = Group()
    cp_group: Group = Group()
    world_group: Group = Group()
    control_group: Group = Group()  # on CPUs, and patient
    ranks_per_device: int = 1  # the most processes that use one device

    @property
    def uses_nccl(self) -> bool:
        return self.world_group.uses_nccl

    def all_gather_object(self, value: Any = None) -> list[Any]:
        """Every process's JSON value, by rank. It also lines them up."""
        if self.control_group.size == 1:
            return [value]
        data = msgspec.json.encode(value)
        longest = int(self.control_group.all_gather(torch.tensor([len(data)])).max())
        parts = self.control_group.all_gather(torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)[None])
        return [msgspec.json.decode(part.numpy().tobytes()) for part in parts]

    def barrier(self) -> None:
        """Waits until every process has called it."""
        self.all_gather_object(None)

    @property
    def _groups(self) -> list[Group]:
        """Each once, though one may serve in several roles."""
        return list(
            {
                id(group): group for group in (self.tp_group, self.cp_group, self.world_group, self.control_group)
            }.values()
        )

    def abort(self) -> None:
        """Ends every wait for a rank that has gone or hung."""
        for group in self._groups:
            group.abort()

    def close(self) -> None:
        for group in self._groups:
            group.close()


def open_store(venue: Rendezvous) -> Any:
    if venue.store_path is not None:
        return distributed.FileStore(venue.store_path, venue.world_size)
    store, *_ = next(distributed.rendezvous("env://", timeout=_STARTUP_TIMEOUT))
    return distributed.PrefixStore(f"rorqual/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def init_mesh(
    place: ParallelRank, venue: Rendezvous, store: Any, device: torch.device, patience: timedelta = _DEFAULT_TIMEOUT
) -> Mesh:
    """Every process calls this. If there are more of them than the model has ranks, each is a replica."""

    def group(name: str, rank: int, size: int, patience: timedelta, on_gpus: bool) -> Group:
        if size == 1:
            return Group()
        own = distributed.PrefixStore(name, store)
        if on_gpus:
            return create_nccl_group(own, rank, size, device, venue.is_single_node, patience)
        gloo = distributed.ProcessGroupGloo
        if not venue.is_single_node:
            return Group(rank, size, gloo(own, rank, size, patience))
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], patience
        return Group(rank, size, gloo(own, rank, size, options))

    control = group("control", venue.rank, venue.world_size, _STARTUP_TIMEOUT, False)
    on_gpu = device.type == "cuda"
    identity = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else socket.gethostname()
    sharers = max(Counter(Mesh(control_group=control).all_gather_object(identity)).values())
    nccl = on_gpu and sharers == 1  # it refuses two ranks on one GPU
    tensor, context, _ = place
    world = group("world", *place.world, patience, nccl)
    along_tensor = world if context.num_ranks == 1 else group(f"tensor{context.rank}", *tensor, patience, nccl)
    along_context = world if tensor.num_ranks == 1 else group(f"context{tensor.rank}", *context, patience, nccl)
    return Mesh(place, venue, along_tensor, along_context, world, control, sharers)


def create_nccl_group(
    store: Any,
    rank: int,
    size: int,
    device: torch.device,
    on_one_machine: bool,
    patience: timedelta = _DEFAULT_TIMEOUT,
) -> Group:
    nccl, confines = distributed.ProcessGroupNCCL, on_one_machine and "NCCL_SOCKET_IFNAME" not in os.environ
    options = nccl.Options()
    options._timeout = patience
    if confines:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    try:
        with torch.cuda.device(device):
            group = Group(rank, size, nccl(store, rank, size, options))
            group.all_reduce(torch.zeros(1, device=device))  # it connects on first use, which must not be in a step
            torch.cuda.synchronize()
    finally:
        if confines:
            del os.environ["NCCL_SOCKET_IFNAME"]
    return group
