"""Masks the strings of a JSON text that arrives in pieces, so that a search finds only what is outside them."""

import re

# This matches a string's characters up to its closing quote, or up to a backslash that ends the piece.
_STRING_BODY_PATTERN = re.compile(r'(?s)(?:[^"\\]++|\\.)*+')


class JsonStringMasker:
    """Tracks the strings of one JSON text. It reads each character once, and does not check that the text is valid."""

    def __init__(self) -> None:
        self.in_string = False
        # True if the previous piece ended inside a string, with a backslash that escapes the next character.
        self._has_pending_escape = False

    def mask(self, text: str) -> str:
        """Returns the next piece with every character of a string replaced by a quote, so its length is unchanged."""
        masked: list[str] = []
        start = 0
        while start < len(text):
            if self.in_string:
                end = self._skip_string(text, start)
                masked.append('"' * (end - start))
            else:
                quote_idx = text.find('"', start)
                self.in_string = quote_idx >= 0
                end = quote_idx + 1 if self.in_string else len(text)
                masked.append(text[start:end])
            start = end
        return "".join(masked)

    def _skip_string(self, text: str, start: int) -> int:
        """Returns the offset after the open string's closing quote, or the end of the piece if the string goes on."""
        body = _STRING_BODY_PATTERN.match(text, start + 1 if self._has_pending_escape else start)
        assert body is not None
        next_char = text[body.end() : body.end() + 1]
        self.in_string = next_char != '"'
        self._has_pending_escape = next_char == "\\"
        return body.end() + len(next_char)
