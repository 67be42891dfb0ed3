"""Reads users' text files, and checks that an output file can be written.

Each function that takes an `error_type` raises it with a one-line message that names the file.
"""

import io
import json
import os
from pathlib import Path
from typing import Any

from rorqual.errors import RorqualError


def open_text(stream: io.BytesIO | io.FileIO, errors: str = "strict") -> io.TextIOWrapper:
    """Decodes a stream as UTF-8, or as the UTF-16 or UTF-32 that Windows tools write. Line ends become `\\n`."""
    buffered = io.BufferedReader(stream)
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), errors)


def read_bytes(path: Path, error_type: type[RorqualError]) -> bytes:
    """Returns a file's content, and refuses the pointer that Git LFS leaves in place of a file it has not fetched."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise error_type(f"{path} is missing") from None
    except OSError as error:
        raise error_type(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise error_type(f"{path} is only a Git LFS pointer: run `git lfs pull` in that folder")
    return data


def read_text(path: Path, error_type: type[RorqualError]) -> str:
    data = read_bytes(path, error_type)
    try:
        return open_text(io.BytesIO(data)).read()
    except UnicodeDecodeError as error:
        raise error_type(f"{path} is not Unicode text (byte {error.start}): save it as UTF-8") from None


def read_json(path: Path, error_type: type[RorqualError]) -> Any:
    text = read_text(path, error_type)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise error_type(f"{path} is not valid JSON: {error}") from None


def check_writable(path: Path, error_type: type[RorqualError]) -> None:
    """Creates the file's folder, and raises if the file could not be written there.

    Call it before long work, whose results would otherwise be lost.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise error_type(f"{path} cannot be written: its folder cannot be made ({error.strerror})") from None
    if path.is_dir():
        raise error_type(f"{path} cannot be written: it is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise error_type(f"{path} cannot be written: permission denied")
