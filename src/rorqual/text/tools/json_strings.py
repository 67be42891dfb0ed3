"""Tells what is outside the strings of a JSON text that arrives in pieces."""

import re

_STRING_BODY = re.compile(r'(?s)(?:[^"\\]++|\\.)*+')


class JsonStringMasker:
    """Reads each character once, and does not check that the text is JSON."""

    def __init__(self) -> None:
        self._in_string = False
        self._escaped = False  # the last piece ended in a string, with a backslash that escapes the next character

    def mask(self, text: str) -> str:
        """The next piece, with every character of a string replaced by a quote. Its length stays the same."""
        masked: list[str] = []
        start = 0
        while start < len(text):
            if self._in_string:
                end = self._string_end(text, start)
                masked.append('"' * (end - start))
            else:
                quote = text.find('"', start)
                self._in_string = quote >= 0
                end = quote + 1 if self._in_string else len(text)
                masked.append(text[start:end])
            start = end
        return "".join(masked)

    def _string_end(self, text: str, start: int) -> int:
        """The position after the open string's closing quote, or else the end of the piece."""
        body = _STRING_BODY.match(text, start + self._escaped)
        assert body is not None
        after = text[body.end() : body.end() + 1]
        self._in_string = after != '"'
        self._escaped = after == "\\"
        return body.end() + len(after)
