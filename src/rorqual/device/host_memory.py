"""How much of the host's memory this process may still take."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

# By the controller's name in /proc/self/cgroup, which is empty in version 2: limit, usage, and the statistics' prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_ELEMENTS_PER_THREAD = 1 << 15  # torch gives a thread no smaller part of an operation.


def available_host_bytes(root: Path = Path("/")) -> int:
    """Pinned memory cannot be reclaimed, so passing the limit of a container or a job gets the process killed."""
    return max(min([psutil.virtual_memory().available, *_available_cgroup_bytes(root)]), 0)


def available_ulimit_bytes(mapped_bytes: int) -> int:
    """What `ulimit -d` and `ulimit -v` leave. Each process has its own limits, so ranks do not share this room.

    Both count memory when it is allocated, touched or not. Only `-v` counts the `mapped_bytes` of read-only files that
    the process is yet to map.
    """
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if data_limit == address_limit == resource.RLIM_INFINITY:
        return sys.maxsize
    # Each of torch's threads takes a stack and a malloc arena. This starts them, so that they are measured.
    torch.ones(torch.get_num_threads() * _ELEMENTS_PER_THREAD, dtype=torch.uint8)
    used = psutil.Process().memory_info()
    rooms = []
    if data_limit != resource.RLIM_INFINITY:
        rooms.append(data_limit - used.data)
    if address_limit != resource.RLIM_INFINITY:
        rooms.append(address_limit - used.vms - mapped_bytes)
    return max(min(rooms), 0)


def _available_cgroup_bytes(root: Path) -> Iterator[int]:
    """In the process's own and in each above it. A container may see its own as the topmost, under another name."""
    own: dict[str, str] = {}
    with suppress(OSError, ValueError):
        own = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
    for controller, (limit, usage, prefix) in _CGROUP_FILES.items():
        path = PurePosixPath(own.get(controller, "").lstrip("/"))
        for level in path, *path.parents:
            folder = root / "sys/fs/cgroup" / controller / level
            with suppress(OSError, ValueError):  # no such group, or no limit
                yield int((folder / limit).read_text()) - _unreclaimable_bytes(folder, usage, prefix)


def _unreclaimable_bytes(folder: Path, usage: str, prefix: str) -> int:
    """Cached files give way, and after a download they fill the group."""
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached = sum(int(statistics[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
        return int((folder / usage).read_text()) - cached
    except (OSError, ValueError, KeyError):  # some sandboxes tell only the limit
        return int(psutil.Process().memory_info().rss)
