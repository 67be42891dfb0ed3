"""Joins the ranks into groups. They are private: a program's own torch.distributed set-up is left alone."""

import os
import socket
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch

from rorqual.parallel.group import Group
from rorqual.parallel.rank import Place
from rorqual.parallel.rendezvous import Venue

distributed: Any = torch.distributed  # its classes depend on how torch was built

# How long a step's collectives wait. An engine's watchdog finds hangs, so there a slow or suspended rank has no limit.
WATCHED_PATIENCE = timedelta(days=14)
_UNWATCHED_PATIENCE = timedelta(minutes=10)
_START_PATIENCE = timedelta(hours=2)  # ranks load and compile at their own pace


class Mesh(NamedTuple):
    place: Place = Place()
    venue: Venue = Venue()
    tensor: Group = Group()
    context: Group = Group()
    world: Group = Group()
    control: Group = Group()  # on CPUs, and patient
    sharers: int = 1  # the most processes that use one device

    @property
    def uses_nccl(self) -> bool:
        return self.world.uses_nccl

    def exchange(self, value: Any = None) -> list[Any]:
        """Every process's JSON value, by rank. It also lines them up."""
        if self.control.size == 1:
            return [value]
        data = msgspec.json.encode(value)
        longest = int(self.control.gather(torch.tensor([len(data)])).max())
        parts = self.control.gather(torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)[None])
        return [msgspec.json.decode(part.numpy().tobytes()) for part in parts]

    @property
    def _groups(self) -> list[Group]:
        """Each once, though one may serve in several roles."""
        return list({id(group): group for group in (self.tensor, self.context, self.world, self.control)}.values())

    def abort(self) -> None:
        """Ends every wait for a rank that has gone or hung."""
        for group in self._groups:
            group.abort()

    def close(self) -> None:
        for group in self._groups:
            group.close()


def open_store(venue: Venue) -> Any:
    if venue.store is not None:
        return distributed.FileStore(venue.store, venue.size)
    store, *_ = next(distributed.rendezvous("env://", timeout=_START_PATIENCE))
    return distributed.PrefixStore(f"rorqual/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def connect(
    place: Place, venue: Venue, store: Any, device: torch.device, patience: timedelta = _UNWATCHED_PATIENCE
) -> Mesh:
    """Every process calls this. If there are more of them than the model has ranks, each is a replica."""

    def group(name: str, rank: int, size: int, patience: timedelta, on_gpus: bool) -> Group:
        if size == 1:
            return Group()
        own = distributed.PrefixStore(name, store)
        if on_gpus:
            return nccl_group(own, rank, size, device, venue.on_one_machine, patience)
        gloo = distributed.ProcessGroupGloo
        if not venue.on_one_machine:
            return Group(rank, size, gloo(own, rank, size, patience))
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], patience
        return Group(rank, size, gloo(own, rank, size, options))

    control = group("control", venue.rank, venue.size, _START_PATIENCE, False)
    on_gpu = device.type == "cuda"
    identity = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else socket.gethostname()
    sharers = max(Counter(Mesh(control=control).exchange(identity)).values())
    nccl = on_gpu and sharers == 1  # it refuses two ranks on one GPU
    tensor, context, _ = place
    world = group("world", *place.world, patience, nccl)
    along_tensor = world if context.of == 1 else group(f"tensor{context.number}", *tensor, patience, nccl)
    along_context = world if tensor.of == 1 else group(f"context{tensor.number}", *context, patience, nccl)
    return Mesh(place, venue, along_tensor, along_context, world, control, sharers)


def nccl_group(
    store: Any,
    rank: int,
    size: int,
    device: torch.device,
    on_one_machine: bool,
    patience: timedelta = _UNWATCHED_PATIENCE,
) -> Group:
    nccl, confines = distributed.ProcessGroupNCCL, on_one_machine and "NCCL_SOCKET_IFNAME" not in os.environ
    options = nccl.Options()
    options._timeout = patience
    if confines:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    try:
        with torch.cuda.device(device):
            group = Group(rank, size, nccl(store, rank, size, options))
            group.sum(torch.zeros(1, device=device))  # it connects on first use, which must not be in a step
            torch.cuda.synchronize()
    finally:
        if confines:
            del os.environ["NCCL_SOCKET_IFNAME"]
    return group
