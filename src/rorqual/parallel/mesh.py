"""Creates the ranks' process groups.

The groups are private to the engine, so a program's own torch.distributed set-up is left alone.
"""

import os
import socket
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch

from rorqual.device.target import query_gpu_uuid
from rorqual.parallel.group import DEFAULT_TIMEOUT, Group
from rorqual.parallel.rank import ParallelRank, Shard
from rorqual.parallel.rendezvous import Rendezvous

# The module is untyped here, because its classes depend on how torch was built.
distributed: Any = torch.distributed

# An engine's watchdog detects hangs, so its collectives wait almost without limit for a slow or suspended rank.
TIMEOUT_WITH_WATCHDOG = timedelta(days=14)
# Ranks load and compile at their own pace.
_STARTUP_TIMEOUT = timedelta(hours=2)


class Mesh(NamedTuple):
    """A rank's position and all of its process groups. The default mesh is that of a single rank."""

    parallel_rank: ParallelRank = ParallelRank()
    rendezvous: Rendezvous = Rendezvous()
    tp_group: Group = Group()
    cp_group: Group = Group()
    world_group: Group = Group()  # All ranks of the model, between which the routed experts are divided.
    control_group: Group = Group()  # All processes, on CPUs and with a long timeout. The model does not use it.
    ranks_per_device: int = 1  # The largest number of processes that share one device.

    @property
    def uses_nccl(self) -> bool:
        return self.world_group.uses_nccl

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every process's value, in rank order. Values travel as JSON, so a tuple arrives as a list."""
        if self.control_group.size == 1:
            return [value]
        encoded = msgspec.json.encode(value)
        max_len = int(self.control_group.all_gather(torch.tensor([len(encoded)])).max())
        # JSON ignores the spaces that pad every value to the same length.
        padded = torch.frombuffer(bytearray(encoded.ljust(max_len)), dtype=torch.uint8)
        gathered = self.control_group.all_gather(padded[None])
        return [msgspec.json.decode(row.numpy().tobytes()) for row in gathered]

    def barrier(self) -> None:
        """Waits until every process has called it."""
        self.all_gather_object(None)

    def check_health(self) -> None:
        """Raises `EngineError` if a sum through symmetric memory has failed. It does not wait for the device."""
        for group in (self.tp_group, self.world_group):
            if group.symmetric_buffers is not None:
                group.symmetric_buffers.check_health()

    def abort(self) -> None:
        """Ends every wait for a rank that has died or hangs."""
        for group in self._list_groups():
            group.abort()

    def close(self) -> None:
        for group in self._list_groups():
            group.close()

    def _list_groups(self) -> list[Group]:
        """Lists each group once, even if it has several roles."""
        groups = (self.tp_group, self.cp_group, self.world_group, self.control_group)
        return list({id(group): group for group in groups}.values())


def open_store(rendezvous: Rendezvous) -> Any:
    """Opens the torch.distributed store through which the processes exchange their addresses."""
    if rendezvous.store_path is not None:
        return distributed.FileStore(rendezvous.store_path, rendezvous.world_size)
    store, _, _ = next(distributed.rendezvous("env://", timeout=_STARTUP_TIMEOUT))
    # torchrun's store outlives a restart, so each attempt needs keys of its own.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return distributed.PrefixStore(f"rorqual/{restart_count}", store)


def init_mesh(
    parallel_rank: ParallelRank,
    rendezvous: Rendezvous,
    store: Any,
    device: torch.device,
    timeout: timedelta = DEFAULT_TIMEOUT,
) -> Mesh:
    """Creates the process groups. Every process must call it.

    If there are more processes than the model has ranks, each is a replica. `timeout` limits a step's collectives.
    """

    def create_group(name: str, shard: Shard, timeout: timedelta, use_nccl: bool) -> Group:
        if shard.num_ranks == 1:
            return Group()
        group_store = distributed.PrefixStore(name, store)
        if use_nccl:
            return create_nccl_group(
                group_store, shard.rank, shard.num_ranks, device, rendezvous.is_single_node, timeout
            )
        return _create_gloo_group(group_store, shard.rank, shard.num_ranks, rendezvous.is_single_node, timeout)

    all_processes = Shard(rendezvous.rank, rendezvous.world_size)
    control_group = create_group("control", all_processes, _STARTUP_TIMEOUT, use_nccl=False)

    on_gpu = device.type == "cuda"
    # To NCCL, ranks with different values of NCCL_HOSTID are on different machines, even if they share a GPU.
    device_id = query_gpu_uuid(device) + os.environ.get("NCCL_HOSTID", "") if on_gpu else socket.gethostname()
    device_ids = Mesh(control_group=control_group).all_gather_object(device_id)
    ranks_per_device = max(Counter(device_ids).values())
    # NCCL refuses two ranks on one GPU.
    use_nccl = on_gpu and ranks_per_device == 1

    # An axis that spans all ranks reuses the world group.
    world_group = create_group("world", parallel_rank.world, timeout, use_nccl)
    tp_group = world_group
    if parallel_rank.cp.num_ranks > 1:
        tp_group = create_group(f"tensor{parallel_rank.cp.rank}", parallel_rank.tp, timeout, use_nccl)
    cp_group = world_group
    if parallel_rank.tp.num_ranks > 1:
        cp_group = create_group(f"context{parallel_rank.tp.rank}", parallel_rank.cp, timeout, use_nccl)

    return Mesh(
        parallel_rank=parallel_rank,
        rendezvous=rendezvous,
        tp_group=tp_group,
        cp_group=cp_group,
        world_group=world_group,
        control_group=control_group,
        ranks_per_device=ranks_per_device,
    )


def create_nccl_group(
    store: Any,
    rank: int,
    size: int,
    device: torch.device,
    is_single_node: bool,
    timeout: timedelta = DEFAULT_TIMEOUT,
) -> Group:
    """Creates and connects an NCCL group. On a single node it listens on loopback, unless the user chose otherwise."""
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    use_loopback = is_single_node and "NCCL_SOCKET_IFNAME" not in os.environ
    if use_loopback:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    try:
        with torch.cuda.device(device):
            backend = distributed.ProcessGroupNCCL(store, rank, size, options)
            group = Group(rank=rank, size=size, backend=backend, store=store, timeout=timeout)
            # NCCL connects on first use, which must not happen inside a step.
            group.all_reduce(torch.zeros(1, device=device))
            group.all_to_all(torch.zeros(size, 1, device=device))
            torch.cuda.synchronize()
    finally:
        if use_loopback:
            del os.environ["NCCL_SOCKET_IFNAME"]
    return group


def _create_gloo_group(store: Any, rank: int, size: int, is_single_node: bool, timeout: timedelta) -> Group:
    """Creates a gloo group. On a single node it listens on loopback."""
    gloo = distributed.ProcessGroupGloo
    if is_single_node:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        backend = gloo(store, rank, size, options)
    else:
        backend = gloo(store, rank, size, timeout)
    return Group(rank=rank, size=size, backend=backend, store=store, timeout=timeout)
