"""Finds the first stop string in a stream of text.

Each byte of text costs a binary search or two among the sorted strings. An Aho-Corasick automaton would need a state
for each of up to a million characters, which takes seconds to build. Strings are compared as UTF-8, because `memcmp`
then does the work, and a match of whole characters can begin only at a character's start.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


class StopStringIndex:
    """A request's stop strings, arranged for searching. All its choices share one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.first_chars = frozenset(stop[0] for stop in stops)
        self._stops = sorted({stop.encode(errors="surrogatepass") for stop in stops})
        self._max_stop_len = max(map(len, self._stops), default=0)
        self._last_bytes = frozenset(stop[-1] for stop in self._stops)
        # These are reversed. None begins with another, so only a text's predecessor among them can be its prefix.
        self._reversed_stops: list[bytes] = []
        for ending in sorted(stop[::-1] for stop in self._stops):
            if not self._reversed_stops or not ending.startswith(self._reversed_stops[-1]):
                self._reversed_stops.append(ending)
        self._latest_miss = b"", 0

    def find_first_match(self, text: bytes, old: int) -> tuple[int, bytes] | None:
        """The start and bytes of the earliest, and then shortest, stop string that ends after `text[:old]`."""
        if self._last_bytes.isdisjoint(text[old:]):
            return None
        backwards = text[::-1]
        matches: list[tuple[int, bytes]] = []
        for end in range(old + 1, len(text) + 1):
            if text[end - 1] not in self._last_bytes:
                continue
            if matches and end - self._max_stop_len >= matches[0][0]:
                break  # no later match can start earlier
            before = backwards[len(text) - end : len(text) - end + self._max_stop_len]
            if before.startswith(self._reversed_stops[bisect_right(self._reversed_stops, before) - 1]):
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                matches = [min([*matches, (end - len(stop), stop)])]
        return matches[0] if matches else None

    def find_partial_match(self, text: bytes) -> int:
        """Where the longest suffix starts that is a prefix of a stop string.

        The caller drops what comes before, so over a whole reply each start is rejected only once.
        """
        if self._is_prefix(text):
            return 0
        # Choices often write the same text, and would all give up the same long near miss in one step.
        missed, start = self._latest_miss
        if text != missed:
            start = max(1, len(text) - self._max_stop_len)
            while not self._is_prefix(text[start:]):
                start += 1
            self._latest_miss = text, start
        return start

    def _is_prefix(self, text: bytes) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


class StopStringMatcher:
    """Follows one reply, and holds back only text that could still become a stop string."""

    def __init__(self, index: StopStringIndex, include_in_output: bool) -> None:
        self._index = index
        self._include = include_in_output
        self._held = b""

    def push(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text to release, and the stop string that ends it, if there is one."""
        if not self._held and self._index.first_chars.isdisjoint(new):
            return new, None
        text = self._held + new.encode()
        if may_stop and (match := self._index.find_first_match(text, len(self._held))):
            start, stop = match
            self._held = b""
            return text[: start + len(stop) if self._include else start].decode(), stop.decode()
        safe = self._index.find_partial_match(text)
        self._held = text[safe:]
        return text[:safe].decode(), None

    def flush(self) -> str:
        """A near miss, when the stream ends."""
        held, self._held = self._held, b""
        return held.decode()
