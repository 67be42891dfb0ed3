"""Tests that writing a result file never destroys a finished result."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rorqual.bench import saving
from rorqual.bench.saving import ResultFile
from rorqual.errors import BenchError

WRITE_BETWEEN_PRINTS = """
from pathlib import Path
from rorqual.bench.saving import ResultFile

print("before")
ResultFile(Path("/dev/stdout")).write(b"result\\n")
print("after")
"""


def read_folder(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "numbered_name"),
    [
        pytest.param("a.json", "a.{}.json", id="plain"),
        pytest.param("a.trace.json.gz", "a.trace.{}.json.gz", id="compressed"),
        pytest.param("rate-0.5", "rate-0.5.{}", id="no extension"),
        pytest.param(".hidden", ".hidden.{}", id="leading dot"),
        pytest.param("[a]*.jsonl", "[a]*.{}.jsonl", id="glob characters"),
        pytest.param("é" * 125 + ".json", "é" * 112 + ".{}.json", id="longest name"),
    ],
)
def test_earlier_results_move_to_numbered_names(tmp_path, monkeypatch, name, numbered_name):
    warnings = []
    monkeypatch.setattr(saving.logger, "warning", lambda message, *args: warnings.append(message % args))
    for data in (b"first", b"second", b"third"):
        ResultFile(tmp_path / name).write(data)

    assert read_folder(tmp_path) == {
        numbered_name.format(1): b"first",
        numbered_name.format(2): b"second",
        name: b"third",
    }
    assert warnings[-1] == f"Moved the earlier {tmp_path / name} to {tmp_path / numbered_name.format(2)}"


def test_a_run_overwrites_only_its_own_content(tmp_path):
    path = tmp_path / "a.json"
    path.touch()  # An empty file, such as mktemp creates, holds no result.
    our_file = ResultFile(path)
    our_file.write(b"one case")
    our_file.write(b"two cases")
    ResultFile(path).write(b"another run")
    our_file.write(b"three cases")
    assert read_folder(tmp_path) == {"a.1.json": b"two cases", "a.2.json": b"another run", "a.json": b"three cases"}


def test_concurrent_runs_lose_nothing(tmp_path):
    results = [b"%d" % run_idx for run_idx in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda data: ResultFile(tmp_path / "a.json").write(data), results))
    assert sorted(read_folder(tmp_path).values()) == sorted(results)


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(OSError(errno.ENOSPC, "No space left"), BenchError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_changes_nothing(tmp_path, monkeypatch, error, expected_type):
    def failing_fsync(fd):
        raise error

    (tmp_path / "a.json").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", failing_fsync)
    with pytest.raises(expected_type):
        ResultFile(tmp_path / "a.json").write(b"new")
    assert read_folder(tmp_path) == {"a.json": b"old"}


def test_a_result_that_cannot_be_moved_is_refused_before_the_run(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_bytes(b"old")
    # The read-only folder is faked, because root may write to any real one.
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    with pytest.raises(BenchError, match="cannot be moved aside"):
        ResultFile(tmp_path / "a.json").check_writable()


def test_a_symlink_stays_a_symlink(tmp_path):
    (tmp_path / "real.json").write_bytes(b"old")
    (tmp_path / "link.json").symlink_to("real.json")
    ResultFile(tmp_path / "link.json").write(b"new")
    assert (tmp_path / "link.json").is_symlink()
    assert read_folder(tmp_path) == {"link.json": b"new", "real.json": b"new", "real.1.json": b"old"}


def test_piped_stdout_gets_the_result_in_order():
    assert subprocess.check_output([sys.executable, "-c", WRITE_BETWEEN_PRINTS]) == b"before\nresult\nafter\n"


def test_stdout_that_is_redirected_to_a_file_gets_the_result_in_order(tmp_path):
    with (tmp_path / "log").open("wb") as log:
        subprocess.run([sys.executable, "-c", WRITE_BETWEEN_PRINTS], stdout=log, check=True)
    assert read_folder(tmp_path) == {"log": b"before\nresult\nafter\n"}


@pytest.mark.parametrize(
    ("before", "after"), [(None, b"new\n"), (b"", b"new\n"), (b"old\n", b"old\nnew\n"), (b"ol", b"ol\nnew\n")]
)
def test_an_appended_record_starts_a_line(tmp_path, before, after):
    if before is not None:
        (tmp_path / "a.json").write_bytes(before)
    ResultFile(tmp_path / "a.json").append(b"new\n")
    assert read_folder(tmp_path) == {"a.json": after}


def test_a_file_that_another_run_is_moving_aside_is_not_taken_for_a_stream(tmp_path, monkeypatch):
    """A result that was taken for a stream would be appended to the path, and the other run would then replace it."""
    monkeypatch.setattr("pathlib.Path.exists", lambda path: True)  # The file was there a moment ago.
    assert not ResultFile(tmp_path / "a.json").is_stream
