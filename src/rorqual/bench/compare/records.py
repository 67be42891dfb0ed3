"""Finds the whole JSON records in a result file, whatever damage lies between them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rorqual.errors import BenchError

_CONTENT = re.compile(r"\S")
# After damage, reading resumes at an object that starts a line, or that starts as our results and vLLM's do. Any other
# object may be a part of the damaged record.
_RECORD_START = re.compile(r'^\{|\{\s*"(?:date|case|elapsed_time|avg_latency)"', re.MULTILINE)
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as "surrogateescape" decodes it
_LIST_PUNCTUATION = "[], \t\n"


class Record(NamedTuple):
    value: Any
    line: int | None  # where it starts; None for a member of a list


class DamagedLines(NamedTuple):
    first_line: int
    last_line: int
    reason: str


def read_records(path: Path) -> Iterator[Record | DamagedLines]:
    """The file holds a list, or objects one after another, as `--append-result` writes them."""
    text = _read(path)
    position = 0
    line = 1  # of `position`
    broken_list: DamagedLines | None = None  # reported only if none of its members is
    found_damage = False
    while content := _CONTENT.search(text, position):
        start = content.start()
        line += text.count("\n", position, start)
        try:
            value, position = _decode(text, start)
        except (ValueError, RecursionError) as error:
            resumed = _RECORD_START.search(text, start + 1)
            position = resumed.start() if resumed else len(text)
            skipped = text[start:position]
            if skipped.strip(_LIST_PUNCTUATION):
                found_damage = True
                last_line = line + skipped.rstrip().count("\n")
                yield DamagedLines(line, last_line, _reason(error, last_line))
            elif broken_list is None:
                at = min(getattr(error, "lineno", line), text.rstrip().count("\n") + 1)
                broken_list = DamagedLines(at, at, _reason(error, at))
        else:
            yield from [Record(member, None) for member in value] if isinstance(value, list) else [Record(value, line)]
        line += text.count("\n", start, position)
    if broken_list and not found_damage:
        yield broken_list


def _decode(text: str, start: int) -> tuple[Any, int]:
    if text[start] not in "{[":
        raise ValueError("Expecting an object or a list")
    value, end = json.JSONDecoder().raw_decode(text, start)
    if _BAD_BYTE.search(text, start, end):
        raise UnicodeError
    return value, end


def _reason(error: Exception, last_line: int) -> str:
    if isinstance(error, UnicodeError):
        return "not valid UTF-8"
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error}"
    cut = error.lineno > last_line or error.doc[error.pos : error.pos + 1] in ("", "\n")
    if cut or error.msg.startswith("Unterminated"):
        return "not valid JSON: it is cut short"
    return f"not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"


def _read(path: Path) -> str:
    """Like `files.read_text`, but a bad byte spoils only its own record."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise BenchError(f"{path} is missing") from None
    except OSError as error:
        raise BenchError(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise BenchError(f"{path} is only a Git LFS pointer: run `git lfs pull` in that folder")
    encoding = json.detect_encoding(data)
    # The detection looks for zeros in the first bytes, which a crash can leave in a UTF-8 file too.
    if encoding.startswith("utf-8") or b'": ' in data or b'":"' in data:
        text = data.decode("utf-8-sig", "surrogateescape")
    else:
        text = data.decode(encoding, "replace").replace("\ufffd", "\udcff")
    return text.replace("\r\n", "\n").replace("\r", "\n")
