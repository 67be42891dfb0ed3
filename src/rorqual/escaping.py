"""Makes users' text safe to show in a terminal, a log or an error message."""

# C0, C1, Unicode's line breaks, and its overrides of direction.
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}


def escaped(text: str, keep: str = "") -> str:
    """Text that cannot move a terminal's cursor or start a line: controls become `\\x1b` and the like."""
    return text.translate({code: escape for code, escape in _ESCAPES.items() if chr(code) not in keep})


def printable(text: str, limit: int = 200) -> str:
    """Escapes control characters, and drops the middle of what is too long: a name or a path differs at its ends."""
    escaped = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in _shorten(text, limit))
    return _shorten(escaped, limit)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2 - 2]}...{text[2 - limit // 2 :]}"
