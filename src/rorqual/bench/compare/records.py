"""Finds the intact JSON records in a result file, whatever damage lies between them."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rorqual.errors import BenchError
from rorqual.files import open_text, read_bytes

_NON_WHITESPACE = re.compile(r"\S")
# After damage, reading resumes at an object that starts a line, or whose first key is the first key of one of our
# results or vLLM's. Any other object may be nested in the damaged record.
_RECORD_START = re.compile(r'^\{|\{\s*"(?:date|case|elapsed_time|avg_latency)"', re.MULTILINE)
_LIST_PUNCTUATION = "[], \t\n"

# Bytes that cannot be decoded become this lone surrogate, which valid text never holds.
_BAD_BYTE_MARKER = "\udcff"
_MARK_BAD_BYTES = "rorqual.mark_bad_bytes"


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _BAD_BYTE_MARKER, error.end


codecs.register_error(_MARK_BAD_BYTES, _mark_bad_bytes)


class Record(NamedTuple):
    """One intact JSON value of a result file."""

    value: Any
    line: int | None  # The line on which it starts, or None for an item of a list.


class DamagedLines(NamedTuple):
    """A range of lines that hold no intact record. Both ends are included."""

    first_line: int
    last_line: int
    reason: str


def read_records(path: Path) -> Iterator[Record | DamagedLines]:
    """Yields the records of a JSON list, or of objects that follow one another as `--append-result` writes them."""
    text = _read_damaged_text(path)
    offset = 0
    line = 1  # The line that holds `offset`.
    has_damaged_record = False
    # A list that does not parse is reported only if no damaged record inside it explains why.
    broken_list: DamagedLines | None = None

    while match := _NON_WHITESPACE.search(text, offset):
        start = match.start()
        line += text.count("\n", offset, start)
        try:
            value, offset = _decode_value(text, start)
        except (ValueError, RecursionError) as error:
            next_record = _RECORD_START.search(text, start + 1)
            offset = next_record.start() if next_record else len(text)
            skipped_text = text[start:offset]
            if skipped_text.strip(_LIST_PUNCTUATION):
                has_damaged_record = True
                last_line = line + skipped_text.rstrip().count("\n")
                yield DamagedLines(line, last_line, _describe_damage(error, last_line))
            elif broken_list is None:
                num_lines = text.rstrip().count("\n") + 1
                error_line = min(getattr(error, "lineno", line), num_lines)
                broken_list = DamagedLines(error_line, error_line, _describe_damage(error, error_line))
        else:
            if isinstance(value, list):
                yield from (Record(item, line=None) for item in value)
            else:
                yield Record(value, line)
        line += text.count("\n", start, offset)

    if broken_list and not has_damaged_record:
        yield broken_list


def _read_damaged_text(path: Path) -> str:
    """Reads a file in such a way that a bad byte spoils only the record that holds it."""
    data = read_bytes(path, BenchError)
    # A crash can zero the first bytes of a UTF-8 file, which then looks like UTF-16. Only UTF-8 spells the end of a
    # JSON key with these bytes, so such a file is given a byte order mark.
    if b'": ' in data or b'":"' in data:
        data = codecs.BOM_UTF8 + data.removeprefix(codecs.BOM_UTF8)
    return open_text(io.BytesIO(data), errors=_MARK_BAD_BYTES).read()


def _decode_value(text: str, start: int) -> tuple[Any, int]:
    """Returns the JSON object or list that begins at `start`, and the offset just past its end."""
    if text[start] not in "{[":
        raise ValueError("Expecting an object or a list")
    value, end = json.JSONDecoder().raw_decode(text, start)
    if text.find(_BAD_BYTE_MARKER, start, end) != -1:
        raise UnicodeError
    return value, end


def _describe_damage(error: Exception, last_line: int) -> str:
    if isinstance(error, UnicodeError):
        return "not valid UTF-8"
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error}"

    failed_in_next_record = error.lineno > last_line
    failed_at_line_end = error.doc[error.pos : error.pos + 1] in ("", "\n")
    if failed_in_next_record or failed_at_line_end or error.msg.startswith("Unterminated"):
        return "not valid JSON: it is cut short"
    return f"not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
