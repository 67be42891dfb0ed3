"""Writes the benchmarks' output files in such a way that no run destroys an earlier run's result.

A file that already exists moves to a numbered name: `result.json` becomes `result.1.json`, then `result.2.json`.
"""

import fcntl
import logging
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rorqual import files
from rorqual.errors import BenchError

logger = logging.getLogger(__name__)

# This matches an optional extension and an optional `.gz`, as in `.json.gz`. A leading dot starts no extension.
_EXTENSION = re.compile(r"(?<=.)(\.[A-Za-z]\w{0,7})?(\.gz)?$")
_MAX_STEM_BYTES = 225  # This leaves room for a number and an extension in a file name of 255 bytes.
_DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))
_STDOUT_FD = 1
_STDERR_FD = 2


class _FileIdentity(NamedTuple):
    """Tells one version of a file from another."""

    inode: int
    mtime_ns: int


class ResultFile:
    """A path that one run writes once or several times. Only that run's own content is ever overwritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_written: _FileIdentity | None = None

    @property
    def is_stream(self) -> bool:
        """Whether the path is a pipe, a device or an open descriptor, where each write adds to the earlier ones."""
        if self.path.absolute().parent in _DESCRIPTOR_FOLDERS or self._find_standard_fd():
            return True
        # One `stat` decides, because a concurrent run may move the file between two calls.
        try:
            return not stat.S_ISREG(self.path.stat().st_mode)
        except OSError:
            return False

    def check_writable(self) -> None:
        """Creates the file's folder, and raises `BenchError` if `write` would be refused.

        Call it before long work, whose results would otherwise be lost.
        """
        if self._find_standard_fd():
            return
        files.check_writable(self.path, BenchError)
        if not self._must_write_in_place() or self.is_stream:
            return
        if self.path.stat().st_size and self._last_written is None:
            raise BenchError(f"{self.path} holds a result, which cannot be moved aside: its folder is not writable")

    def write(self, data: bytes) -> None:
        """Writes the file, and moves another run's result to a numbered name. If the write fails, nothing moves."""
        self.check_writable()
        with self._report_os_errors():
            if self.is_stream:
                self._write_stream(data)
            elif self._must_write_in_place():
                self.path.write_bytes(data)
                self._last_written = _get_identity(self.path)
            else:
                self._replace_atomically(self.path.resolve(), data)  # Resolving the path keeps a symlink a symlink.

    def append(self, line: bytes) -> None:
        """Appends `line` on a line of its own, even if the file's last line was cut short.

        The file is never rewritten, because concurrent runs may share it.
        """
        with self._report_os_errors():
            if self.is_stream:
                self._write_stream(line)
                return
            with self.path.open("a+b") as file:
                _lock(file.fileno())
                size_bytes = file.seek(0, os.SEEK_END)
                file.seek(max(size_bytes - 1, 0))
                is_at_line_start = file.read(1) in (b"", b"\n")
                file.write(line if is_at_line_start else b"\n" + line)

    def _find_standard_fd(self) -> int | None:
        """Returns the descriptor of standard output or standard error, if the path leads to the same file."""
        for fd in (_STDOUT_FD, _STDERR_FD):
            with suppress(OSError):
                if os.path.samestat(os.fstat(fd), self.path.stat()):
                    return fd
        return None

    def _must_write_in_place(self) -> bool:
        """Returns whether the file exists in a read-only folder, where nothing can be created or renamed."""
        return self.path.exists() and not os.access(self.path.resolve().parent, os.W_OK)

    def _write_stream(self, data: bytes) -> None:
        fd = self._find_standard_fd()
        if fd is None:
            with self.path.open("ab") as stream:
                stream.write(data)
            return
        # Opening a redirected /dev/stdout again would give it a second offset, and later prints would overwrite `data`.
        sys.stdout.flush()
        with open(os.dup(fd), "wb") as stream:
            stream.write(data)

    def _replace_atomically(self, target: Path, data: bytes) -> None:
        temp_path = target.with_name(f".rorqual-{uuid.uuid4().hex}.part")
        try:
            with temp_path.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Some file systems report a full disk only here.

            with _lock_folder(target.parent):
                if target.exists():
                    with suppress(OSError):
                        shutil.copymode(target, temp_path)
                    holds_another_result = target.stat().st_size and _get_identity(target) != self._last_written
                    if holds_another_result:
                        numbered_path = target.rename(_choose_next_version(target))
                        logger.warning("Moved the earlier %s to %s", self.path, numbered_path)
                temp_path.replace(target)
                self._last_written = _get_identity(target)
        finally:
            temp_path.unlink(missing_ok=True)

    @contextmanager
    def _report_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BenchError(f"{self.path} cannot be written: {error.strerror}") from None


def find_earlier_versions(path: Path) -> dict[int, Path]:
    """Returns the files to which earlier contents of `path` have moved, by number. The highest number is the latest."""
    stem, extension = _split_extension(path.name)
    numbered_name = re.compile(rf"{re.escape(stem)}\.([0-9]{{1,9}}){re.escape(extension)}", re.IGNORECASE)
    try:
        names = os.listdir(path.parent)
    except OSError:
        return {}

    versions = {}
    for name in names:
        if match := numbered_name.fullmatch(name):
            versions[int(match[1])] = path.with_name(name)
    return versions


def _choose_next_version(path: Path) -> Path:
    stem, extension = _split_extension(path.name)
    number = max(find_earlier_versions(path), default=0)
    while True:  # The first name may be taken if the folder cannot be listed.
        number += 1
        candidate = path.with_name(f"{stem}.{number}{extension}")
        if not os.path.lexists(candidate):
            return candidate


def _split_extension(name: str) -> tuple[str, str]:
    """Splits a name where its number goes, so that a moved file keeps its extension. A long stem is shortened."""
    match = _EXTENSION.search(name)
    extension = match[0] if match else ""
    stem = name.removesuffix(extension)
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem, extension


def _get_identity(path: Path) -> _FileIdentity:
    status = path.stat()
    return _FileIdentity(status.st_ino, status.st_mtime_ns)


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Keeps other runs from saving into the folder at the same time."""
    try:
        fd = os.open(folder, os.O_RDONLY)
    except PermissionError:  # A folder may be writable without being readable.
        yield
        return
    try:
        _lock(fd)
        yield
    finally:
        os.close(fd)


def _lock(fd: int) -> None:
    """Takes an exclusive lock, which lasts until the descriptor is closed."""
    with suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(fd, fcntl.LOCK_EX)
