"""Limits of containers and jobs, on made-up cgroup files."""

from types import SimpleNamespace

import psutil
import pytest

from rorqual.device.host_memory import available_host_bytes

AVAILABLE, OWN = 1000, 7


def v2(folder, limit, usage, cached=0):
    statistics = f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": statistics}
    return {f"{folder}{name}": value for name, value in files.items()}


V1 = {
    "memory/memory.limit_in_bytes": 400,
    "memory/memory.usage_in_bytes": 300,
    "memory/memory.stat": "active_file 0\ninactive_file 0\ntotal_active_file 20\ntotal_inactive_file 30\n",
}
CASES = {
    "no cgroups": (None, {}, AVAILABLE),
    "no limit": ("0::/", v2("", "max", 5), AVAILABLE),
    "other processes count": ("0::/", v2("", 160, 140), 20),
    "cached files do not": ("0::/", v2("", 160, 160, 150), 150),
    "a job's limit, above its step": ("0::/job/step", v2("job/", 100, 30) | v2("job/step/", "max", 10), 70),
    "the tightest": ("0::/job/step", v2("job/", 100, 30) | v2("job/step/", 50, 10), 40),
    "version 1, seen from inside": ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", V1, 150),
    "only the limit is told": ("0::/", {"memory.max": 100}, 100 - OWN),
    "over the limit": ("0::/", v2("", 100, 120), 0),
}


@pytest.mark.parametrize("case", CASES)
def test_free_memory_is_the_least_that_any_limit_leaves(tmp_path, monkeypatch, case):
    membership, files, expected = CASES[case]
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=AVAILABLE))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=OWN))
    assert available_host_bytes(tmp_path) == expected
