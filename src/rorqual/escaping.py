"""Makes untrusted text safe to show in a terminal, a log or an error message."""

from collections.abc import Callable


def escape(text: str, limit: int | None = None, keep: Callable[[str], bool] = str.isprintable) -> str:
    """Replaces each character that `keep` rejects with its Python escape sequence, such as `\\x1b`.

    With the default `keep`, the result is a single line that cannot control a terminal. A result that would be longer
    than `limit` characters loses its middle, because names, paths and messages tend to differ at their ends.
    """
    text = _shorten(text, limit)  # Shortening first bounds the work on a huge input.
    # `ascii` puts quotes around the escape sequence, and the slice removes them.
    replacements = {ord(char): ascii(char)[1:-1] for char in set(text) if not keep(char)}
    return _shorten(text.translate(replacements), limit)


def _shorten(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    end_len = limit // 2 - 2  # This much of each end is kept, which leaves room for the dots.
    return f"{text[:end_len]}...{text[-end_len:]}"
