"""Reads text files as people really save them, and checks that a result can be written."""

import json
import os
from pathlib import Path
from typing import Any

from rorqual.errors import RorqualError


def read_text(path: Path, failure: type[RorqualError]) -> str:
    """UTF-8, or UTF-16 or UTF-32 as Windows tools save them. Line ends become `\\n`."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise failure(f"{path} is missing") from None
    except OSError as error:
        raise failure(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise failure(f"{path} is not Unicode text (byte {error.start}): save it as UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise failure(f"{path} is only a Git LFS pointer: run `git lfs pull` in that folder")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, failure: type[RorqualError]) -> Any:
    text = read_text(path, failure)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise failure(f"{path} is not valid JSON: {error}") from None


def check_writable(path: Path, failure: type[RorqualError]) -> None:
    """Makes its folder. Call it before long work, whose results would otherwise be lost."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise failure(f"{path} cannot be written: its folder cannot be made ({error.strerror})") from None
    if path.is_dir():
        raise failure(f"{path} cannot be written: it is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise failure(f"{path} cannot be written: permission denied")
