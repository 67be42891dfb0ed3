"""Finds the first stop string in a stream of text.

Each byte of text costs one or two binary searches among the sorted stop strings. An Aho-Corasick automaton would need
a state for each of up to a million characters, which takes seconds to build. Strings are compared as UTF-8 bytes, so
that `memcmp` does the work. This is safe because the bytes of a character can match only at the start of a character.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


class StopStringIndex:
    """A request's stop strings, sorted for searching. All choices of the request share one index."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.first_chars = frozenset(stop[0] for stop in stop_strings)
        self._stops = sorted({stop.encode(errors="surrogatepass") for stop in stop_strings})
        self._max_stop_len = max(map(len, self._stops), default=0)
        self._last_bytes = frozenset(stop[-1] for stop in self._stops)

        # This sorted list of the reversed stop strings leaves out each string that starts with another. If an entry is
        # a prefix of a reversed text, it is therefore the last entry that does not sort after that text.
        self._reversed_stops: list[bytes] = []
        for reversed_stop in sorted(stop[::-1] for stop in self._stops):
            if not self._reversed_stops or not reversed_stop.startswith(self._reversed_stops[-1]):
                self._reversed_stops.append(reversed_stop)

        # The text and the result of the latest linear search in `find_partial_match`.
        self._last_search = (b"", 0)

    def find_first_match(self, text: bytes, searched_len: int) -> tuple[int, bytes] | None:
        """Returns the offset and the bytes of the earliest stop string that ends after `text[:searched_len]`.

        Of two matches at the same offset, the shorter one wins.
        """
        if self._last_bytes.isdisjoint(text[searched_len:]):
            return None

        reversed_text = text[::-1]
        best: tuple[int, bytes] | None = None
        for end in range(searched_len + 1, len(text) + 1):
            if text[end - 1] not in self._last_bytes:
                continue
            if best and end - self._max_stop_len >= best[0]:
                break  # No later match can start earlier.

            offset = len(text) - end
            reversed_tail = reversed_text[offset : offset + self._max_stop_len]
            predecessor = self._reversed_stops[bisect_right(self._reversed_stops, reversed_tail) - 1]
            if reversed_tail.startswith(predecessor):
                # Some stop string ends here. The one with the greatest length starts earliest.
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                match = (end - len(stop), stop)
                best = min(best, match) if best else match
        return best

    def find_partial_match(self, text: bytes) -> int:
        """Returns the first offset from which the rest of `text` is a prefix of a stop string, or `len(text)`.

        The caller drops the text before that offset, so each offset is rejected only once in a whole output.
        """
        if self._is_prefix_of_stop(text):
            return 0

        # Choices often generate the same text, and would otherwise all repeat the same long search in one step.
        last_text, start = self._last_search
        if text != last_text:
            start = max(1, len(text) - self._max_stop_len)
            while not self._is_prefix_of_stop(text[start:]):
                start += 1
            self._last_search = (text, start)
        return start

    def _is_prefix_of_stop(self, text: bytes) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class StopStringMatcher:
    """Searches one choice's text as it arrives, and holds back only the text that could still become a stop string."""

    def __init__(self, index: StopStringIndex, include_in_output: bool) -> None:
        self._index = index
        self._include_in_output = include_in_output
        self._held = b""

    def push(self, new_text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to emit, and the stop string that ends the output, if one was found.

        If `may_stop` is False, stop strings that end within `new_text` are ignored.
        """
        if not self._held and self._index.first_chars.isdisjoint(new_text):
            return new_text, None

        text = self._held + new_text.encode()
        match = self._index.find_first_match(text, len(self._held)) if may_stop else None
        if match:
            start, stop = match
            end = start + len(stop) if self._include_in_output else start
            self._held = b""
            return text[:end].decode(), stop.decode()

        safe_len = self._index.find_partial_match(text)
        self._held = text[safe_len:]
        return text[:safe_len].decode(), None

    def flush(self) -> str:
        """Returns the text that is held back, once it can no longer become a stop string."""
        text = self._held.decode()
        self._held = b""
        return text
