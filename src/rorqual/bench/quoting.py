"""Makes users' text fit to show on one line of a terminal."""

from rorqual.escaping import escape


def quote(value: object) -> str:
    """A value from a file or a flag. Containers are only named, since YAML's aliases can make them endless."""
    match value:
        case str():
            return f"'{escape(value, 60)}'"
        case dict():
            return "a mapping" if value else "an empty mapping"
        case list() | tuple():
            return "a list" if value else "an empty list"
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case int() if value.bit_length() > 128:  # str() refuses the longest
            return "a huge number"
    return escape(str(value), 60)
