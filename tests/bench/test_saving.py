"""No write destroys a finished result."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rorqual.bench import saving
from rorqual.bench.saving import ResultFile
from rorqual.errors import BenchError


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "numbered"),
    [
        ("a.json", "a.{}.json"),
        ("a.trace.json.gz", "a.trace.{}.json.gz"),
        ("rate-0.5", "rate-0.5.{}"),
        (".hidden", ".hidden.{}"),
        ("[a]*.jsonl", "[a]*.{}.jsonl"),
        ("é" * 125 + ".json", "é" * 112 + ".{}.json"),
    ],
    ids=range(6),
)
def test_earlier_results_move_to_numbered_names(tmp_path, monkeypatch, name, numbered):
    said = []
    monkeypatch.setattr(saving.logger, "warning", lambda text, *values: said.append(text % values))
    for data in b"first", b"second", b"third":
        ResultFile(tmp_path / name).write(data)
    assert contents(tmp_path) == {numbered.format(1): b"first", numbered.format(2): b"second", name: b"third"}
    assert said[-1] == f"Moved the earlier {tmp_path / name} to {tmp_path / numbered.format(2)}"


def test_a_run_replaces_only_its_own_versions(tmp_path):
    (tmp_path / "a.json").touch()  # as mktemp leaves it
    ours = ResultFile(tmp_path / "a.json")
    ours.write(b"one case")
    ours.write(b"two cases")
    ResultFile(tmp_path / "a.json").write(b"another run")
    ours.write(b"three cases")
    assert contents(tmp_path) == {"a.1.json": b"two cases", "a.2.json": b"another run", "a.json": b"three cases"}


def test_runs_side_by_side_lose_nothing(tmp_path):
    results = [b"%d" % number for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda data: ResultFile(tmp_path / "a.json").write(data), results)]
    assert sorted(contents(tmp_path).values()) == sorted(results)


@pytest.mark.parametrize(
    ("error", "seen"), [(OSError(errno.ENOSPC, "No space left"), BenchError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_changes_nothing(tmp_path, monkeypatch, error, seen):
    def fail(descriptor):
        raise error

    (tmp_path / "a.json").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        ResultFile(tmp_path / "a.json").write(b"new")
    assert contents(tmp_path) == {"a.json": b"old"}


def test_a_result_that_cannot_be_moved_is_refused_before_the_run(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # root may write to any folder
    with pytest.raises(BenchError, match="cannot be moved aside"):
        ResultFile(tmp_path / "a.json").check_writable()


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "real.json").write_bytes(b"old")
    (tmp_path / "link.json").symlink_to("real.json")
    ResultFile(tmp_path / "link.json").write(b"new")
    assert (tmp_path / "link.json").is_symlink()
    assert contents(tmp_path) == {"link.json": b"new", "real.json": b"new", "real.1.json": b"old"}


@pytest.mark.parametrize("redirected", [False, True])
def test_standard_output_gets_the_result_in_order(tmp_path, redirected):
    script = "from pathlib import Path; from rorqual.bench.saving import ResultFile; print('before');"
    script += "ResultFile(Path('/dev/stdout')).write(b'result\\n'); print('after')"
    with (tmp_path / "log").open("wb") as log:
        run = subprocess.run([sys.executable, "-c", script], stdout=log if redirected else subprocess.PIPE, check=True)
    assert (run.stdout or (tmp_path / "log").read_bytes()) == b"before\nresult\nafter\n"
    assert [*contents(tmp_path)] == ["log"]


@pytest.mark.parametrize(
    ("before", "after"), [(None, b"new\n"), (b"", b"new\n"), (b"old\n", b"old\nnew\n"), (b"ol", b"ol\nnew\n")]
)
def test_an_appended_record_starts_a_line(tmp_path, before, after):
    if before is not None:
        (tmp_path / "a.json").write_bytes(before)
    ResultFile(tmp_path / "a.json").append(b"new\n")
    assert contents(tmp_path) == {"a.json": after}
