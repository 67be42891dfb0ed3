"""Formats users' values and paths so that they fit safely into a one-line message."""

from pathlib import Path

from rorqual.escaping import escape

MAX_NAME_LEN = 60
MAX_MESSAGE_LEN = 500
_MAX_PATH_LEN = 200
_MAX_INT_BITS = 128


def quote(value: object) -> str:
    """Describes a value from a file or a flag. A container is only named, since YAML's aliases can make it endless."""
    match value:
        case str():
            return f"'{escape(value, MAX_NAME_LEN)}'"
        case dict():
            return "a mapping" if value else "an empty mapping"
        case list() | tuple():
            return "a list" if value else "an empty list"
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case int() if value.bit_length() > _MAX_INT_BITS:  # `str` refuses an integer with thousands of digits.
            return "a huge number"
    return escape(str(value), MAX_NAME_LEN)


def format_path(path: str | Path) -> str:
    return escape(str(path), _MAX_PATH_LEN)
