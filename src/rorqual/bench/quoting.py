"""Makes users' text fit to show on one line of a terminal."""


def printable(text: str, limit: int = 200) -> str:
    """Escapes control characters, and drops the middle of what is too long: a name or a path differs at its ends."""
    escaped = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in _shorten(text, limit))
    return _shorten(escaped, limit)


def quote(value: object) -> str:
    """A value from a file or a flag. Containers are only named, since YAML's aliases can make them endless."""
    match value:
        case str():
            return f"'{printable(value, 60)}'"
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
    return printable(str(value), 60)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2 - 2]}...{text[2 - limit // 2 :]}"
