"""Recognizes misspelled field names, and logs the names that the server ignores."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable

from rorqual.escaping import escape

logger = logging.getLogger(__name__)

_MAX_EDITS = 2
# Two edits turn a shorter name into too many unrelated ones, as they turn `stop` into `store`.
_MIN_NAME_LEN = 6
MAX_LOGGED_NAMES = 256
_MAX_LOGGED_NAME_LEN = 100


class SpellChecker:
    """Finds the known name from which an unknown one differs by at most two edits.

    A name of the form `field.key` is compared only with the other keys of that field.
    """

    def __init__(self, known_names: Iterable[str]) -> None:
        # A body can have a hundred thousand fields, so each is compared only with names of about its length.
        self._candidates: dict[tuple[str, int], list[tuple[str, set[str]]]] = defaultdict(list)
        for name in known_names:
            field, _, key = name.rpartition(".")
            if len(key) >= _MIN_NAME_LEN:
                for length in range(len(key) - _MAX_EDITS, len(key) + _MAX_EDITS + 1):
                    self._candidates[field, length].append((key, set(key)))

    def find_intended_name(self, name: str) -> str | None:
        field, dot, key = name.rpartition(".")
        chars = set(key)
        # One edit removes at most one character from the set, and adds at most one.
        known_keys = [
            known_key
            for known_key, known_chars in self._candidates.get((field, len(key)), ())
            if len(chars ^ known_chars) <= 2 * _MAX_EDITS
        ]
        for num_edits in range(1, _MAX_EDITS + 1):
            for known_key in known_keys:
                if _is_within_edits(key, known_key, num_edits):
                    return f"{field}{dot}{known_key}"
        return None


class IgnoredNameLog:
    """Logs each ignored name once, up to `MAX_LOGGED_NAMES` of them. It is thread-safe."""

    def __init__(self, message: str) -> None:
        """`message` has a `%s` for the name."""
        self._message = message
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def record(self, name: str) -> None:
        if len(self._names) >= MAX_LOGGED_NAMES:
            return
        name = escape(name, _MAX_LOGGED_NAME_LEN)
        with self._lock:
            if name in self._names or len(self._names) >= MAX_LOGGED_NAMES:
                return
            self._names.add(name)
            logger.warning(self._message, name)
            if len(self._names) == MAX_LOGGED_NAMES:
                logger.warning("That makes %d such names, so no more will be logged", MAX_LOGGED_NAMES)


ignored_field_log = IgnoredNameLog("Ignoring the unknown request field '%s'")


def _is_within_edits(left: str, right: str, num_edits: int) -> bool:
    """Returns whether at most `num_edits` insertions, deletions and replacements turn one string into the other."""
    if left == right:
        return True
    if num_edits == 0 or abs(len(left) - len(right)) > num_edits:
        return False

    start = 0
    while left[start : start + 1] == right[start : start + 1]:
        start += 1
    # The first difference takes one edit, which consumes a character of either string or of both.
    return (
        _is_within_edits(left[start + 1 :], right[start + 1 :], num_edits - 1)
        or _is_within_edits(left[start + 1 :], right[start:], num_edits - 1)
        or _is_within_edits(left[start:], right[start + 1 :], num_edits - 1)
    )
