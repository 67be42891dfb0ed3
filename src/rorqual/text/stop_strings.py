"""Finds the first stop string in a stream of text."""

from collections.abc import Sequence


class StopStrings:
    """Holds back only text that could still become a stop string."""

    def __init__(self, stops: Sequence[str], include_in_output: bool) -> None:
        self._stops = stops
        self._include = include_in_output
        self._held = ""

    def push(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text to release, and the stop string that ends it, if there is one."""
        if not self._stops:
            return new, None
        text = self._held + new
        if may_stop:
            # A match counts only if it ends in the new text.
            found = [(text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops]
            if matches := [match for match in found if match[0] >= 0]:
                start, stop = min(matches)
                self._held = ""
                return text[: start + len(stop) if self._include else start], stop
        safe = next(n for n in range(len(text) + 1) if any(stop.startswith(text[n:]) for stop in self._stops))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """A near miss, when the stream ends."""
        held, self._held = self._held, ""
        return held
