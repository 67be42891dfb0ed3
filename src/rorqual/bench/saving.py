"""Writes the benchmarks' files. No run destroys what an earlier one finished."""

import fcntl
import logging
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rorqual.errors import BenchError
from rorqual.files import check_writable

logger = logging.getLogger(__name__)

_EXTENSION = re.compile(r"(?<=.)(\.[A-Za-z]\w{0,7})?(\.gz)?$")
_STEM_BYTES = 225  # leaves room for a number and an extension in a name of 255 bytes


class ResultFile:
    """A path that one run writes once or several times. Only that run's own content is ever replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._written: tuple[int, int] | None = None  # the identity of our last version

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe, a device or an open descriptor, where each write adds to the ones before."""
        if self.path.absolute().parent in (Path("/dev/fd"), Path("/proc/self/fd")) or self._descriptor():
            return True
        return self.path.exists() and not self.path.is_file()

    def check_writable(self) -> None:
        """Makes its folder. Call it before long work, whose results would otherwise be lost."""
        if self._descriptor():
            return
        check_writable(self.path, BenchError)
        if not self._must_write_in_place() or self.is_stream:
            return
        if self.path.stat().st_size and self._written is None:
            raise BenchError(f"{self.path} holds a result, which cannot be moved aside: its folder is not writable")

    def write(self, data: bytes) -> None:
        """An earlier result first moves to a numbered name. If the write fails, it has not moved."""
        self.check_writable()
        with self._explained():
            if self.is_stream:
                self._write_stream(data)
            elif self._must_write_in_place():
                self.path.write_bytes(data)
                self._written = _identity(self.path)
            else:
                self._replace(self.path.resolve(), data)  # a link stays a link

    def append(self, line: bytes) -> None:
        """The file is never rewritten, as runs side by side may share it. `line` starts a line even after a cut one."""
        with self._explained():
            if self.is_stream:
                self._write_stream(line)
                return
            with self.path.open("a+b") as file:
                _lock(file.fileno())
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)

    def _descriptor(self) -> int | None:
        """That of standard output or error, if the path leads to the same file."""
        for descriptor in 1, 2:
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                    return descriptor
        return None

    def _must_write_in_place(self) -> bool:
        return self.path.exists() and not os.access(self.path.resolve().parent, os.W_OK)

    def _write_stream(self, data: bytes) -> None:
        # Opening a redirected /dev/stdout again would give a second offset, and what is printed later would overwrite.
        descriptor = self._descriptor()
        if descriptor:
            sys.stdout.flush()
        with open(os.dup(descriptor), "wb") if descriptor else self.path.open("ab") as stream:
            stream.write(data)

    def _replace(self, target: Path, data: bytes) -> None:
        draft = target.with_name(f".rorqual-{uuid.uuid4().hex}.part")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # some file systems report a full disk only now
            with _locked(target.parent):
                if target.exists():
                    with suppress(OSError):
                        shutil.copymode(target, draft)
                    if target.stat().st_size and _identity(target) != self._written:
                        kept = target.rename(_next_version(target))
                        logger.warning("Moved the earlier %s to %s", self.path, kept)
                draft.replace(target)
                self._written = _identity(target)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BenchError(f"{self.path} cannot be written: {error.strerror}") from None


def find_earlier_versions(path: Path) -> dict[int, Path]:
    """By number, the files to which earlier contents of `path` have moved. The highest number is the latest."""
    stem, extension = _split(path.name)
    pattern = re.compile(rf"{re.escape(stem)}\.([0-9]{{1,9}}){re.escape(extension)}", re.IGNORECASE)
    try:
        matches = filter(None, map(pattern.fullmatch, os.listdir(path.parent)))
    except OSError:
        return {}
    return {int(match[1]): path.with_name(match[0]) for match in matches}


def _next_version(path: Path) -> Path:
    stem, extension = _split(path.name)
    number = max(find_earlier_versions(path), default=0) + 1
    while os.path.lexists(version := path.with_name(f"{stem}.{number}{extension}")):  # its folder may be unlistable
        number += 1
    return version


def _split(name: str) -> tuple[str, str]:
    """The parts between which the number goes, so that a moved file still opens by its extension."""
    match = _EXTENSION.search(name)
    extension = match[0] if match else ""
    stem = name.removesuffix(extension)
    while len(os.fsencode(stem)) > _STEM_BYTES:
        stem = stem[:-1]
    return stem, extension


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes runs that save into one folder take turns."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # a folder may be writable and yet not readable
        yield
        return
    try:
        _lock(descriptor)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)
