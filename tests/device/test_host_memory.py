"""The memory limits of containers and jobs, read from made-up cgroup files."""

from types import SimpleNamespace
from typing import NamedTuple

import psutil
import pytest

from rorqual.device import host_memory

HOST_AVAILABLE_BYTES = 1000
PROCESS_RSS_BYTES = 7


class Case(NamedTuple):
    proc_cgroup: str | None  # This is the content of /proc/self/cgroup, if that file exists.
    files: dict  # The keys are paths under /sys/fs/cgroup.
    expected_bytes: int


def cgroup_v2(folder="", *, limit, usage, cached=0):
    """Returns the memory files of one cgroup of version 2. `cached` is the part of `usage` that holds cached files."""
    return {
        f"{folder}memory.max": limit,
        f"{folder}memory.current": usage,
        f"{folder}memory.stat": f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}\n",
    }


CGROUP_V1 = {
    "memory/memory.limit_in_bytes": 400,
    "memory/memory.usage_in_bytes": 300,
    "memory/memory.stat": "active_file 0\ninactive_file 0\ntotal_active_file 20\ntotal_inactive_file 30\n",
}
JOB_CGROUP = cgroup_v2("job/", limit=100, usage=30)
CASES = {
    "no cgroups": Case(None, {}, HOST_AVAILABLE_BYTES),
    "no limit": Case("0::/", cgroup_v2(limit="max", usage=5), HOST_AVAILABLE_BYTES),
    "other processes count as used": Case("0::/", cgroup_v2(limit=160, usage=140), 20),
    "cached files count as available": Case("0::/", cgroup_v2(limit=160, usage=160, cached=150), 150),
    "only the parent has a limit": Case("0::/job/step", JOB_CGROUP | cgroup_v2("job/step/", limit="max", usage=10), 70),
    "the child's limit is tighter": Case("0::/job/step", JOB_CGROUP | cgroup_v2("job/step/", limit=50, usage=10), 40),
    "version 1, inside a container": Case("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", CGROUP_V1, 150),
    "only the limit is reported": Case("0::/", {"memory.max": 100}, 100 - PROCESS_RSS_BYTES),
    "usage exceeds the limit": Case("0::/", cgroup_v2(limit=100, usage=120), 0),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_available_memory_is_what_the_tightest_limit_leaves(tmp_path, monkeypatch, case):
    proc_cgroup = tmp_path / "proc_cgroup"
    if case.proc_cgroup is not None:
        proc_cgroup.write_text(case.proc_cgroup)
    cgroup_root = tmp_path / "cgroup"
    for name, content in case.files.items():
        file = cgroup_root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(content))

    monkeypatch.setattr(host_memory, "_PROC_CGROUP", proc_cgroup)
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", cgroup_root)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_AVAILABLE_BYTES))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=PROCESS_RSS_BYTES))
    assert host_memory.available_host_bytes() == case.expected_bytes
