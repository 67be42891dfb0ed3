"""Measures how much host memory this process may still allocate, within its cgroups' limits and its ulimits."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch


class _CgroupFiles(NamedTuple):
    """The names that one version of cgroups gives to a group's memory files."""

    limit: str
    usage: str
    stat_prefix: str  # The keys in `memory.stat` that include the child groups start with this.


_PROC_CGROUP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The key is the controller's name in /proc/self/cgroup, which is empty in version 2.
_CGROUP_FILES = {
    "": _CgroupFiles(limit="memory.max", usage="memory.current", stat_prefix=""),
    "memory": _CgroupFiles(limit="memory.limit_in_bytes", usage="memory.usage_in_bytes", stat_prefix="total_"),
}
_ELEMENTS_PER_THREAD = 1 << 15  # This is the smallest part of an operation that torch gives to a thread.


def available_host_bytes() -> int:
    """Returns the host's available memory, or what the tightest cgroup leaves if that is less.

    Pinned memory cannot be reclaimed, so exceeding the limit of a container or a job gets the process killed.
    """
    candidates = [psutil.virtual_memory().available, *_available_cgroup_bytes()]
    return max(min(candidates), 0)


def available_ulimit_bytes(mapped_bytes: int) -> int:
    """Returns what `ulimit -d` and `ulimit -v` leave. Each process has its own limits, so ranks do not share this.

    Both limits count memory when it is allocated, touched or not. Only `-v` counts the `mapped_bytes` of read-only
    files that the process has yet to map.
    """
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if data_limit == address_limit == resource.RLIM_INFINITY:
        return sys.maxsize

    # Each of torch's threads takes a stack and a malloc arena. This starts them, so that they are measured.
    torch.ones(torch.get_num_threads() * _ELEMENTS_PER_THREAD, dtype=torch.uint8)
    used = psutil.Process().memory_info()

    candidates = []
    if data_limit != resource.RLIM_INFINITY:
        candidates.append(data_limit - used.data)
    if address_limit != resource.RLIM_INFINITY:
        candidates.append(address_limit - used.vms - mapped_bytes)
    return max(min(candidates), 0)


def _available_cgroup_bytes() -> Iterator[int]:
    """Yields the bytes left in the process's cgroup and in each ancestor that has a limit.

    A container may see its own cgroup as the root, although /proc/self/cgroup gives it another path.
    """
    path_by_controller: dict[str, str] = {}
    with suppress(OSError, ValueError):
        lines = _PROC_CGROUP.read_text().splitlines()  # Each line is "ID:CONTROLLER:PATH".
        path_by_controller = dict(line.split(":", 2)[1:] for line in lines)

    for controller, files in _CGROUP_FILES.items():
        own_path = PurePosixPath(path_by_controller.get(controller, "").lstrip("/"))
        for path in (own_path, *own_path.parents):
            folder = _CGROUP_ROOT / controller / path
            with suppress(OSError, ValueError):  # The cgroup does not exist, or it has no limit.
                limit_bytes = int((folder / files.limit).read_text())
                yield limit_bytes - _unreclaimable_bytes(folder, files)


def _unreclaimable_bytes(folder: Path, files: _CgroupFiles) -> int:
    """Returns a cgroup's usage without its cached files, which fill it after a download but are freed on demand."""
    try:
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached_bytes = sum(int(stats[files.stat_prefix + key]) for key in ("active_file", "inactive_file"))
        return int((folder / files.usage).read_text()) - cached_bytes
    except (OSError, ValueError, KeyError):  # Some sandboxes report only the limit.
        return int(psutil.Process().memory_info().rss)
