"""Reference counts for pages, and the index through which a page outlives its sequence."""

import math
from collections.abc import Iterable

from rorqual.scheduler.eviction import CacheEntry, Eviction, EvictionQueue

# A cached prefix loses half its value whenever this share of the cache's capacity has been computed without using it.
_HALF_LIFE = 0.5


class PagePool:
    """A page is held, evictable (part of a cache entry but not held) or free.

    The index knows two things by the hash of a prefix: the token pages that reach its end, and the snapshots, which are
    sets of ring pages from which it can go on. Where there are several, the first is used.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self.token_pages: dict[bytes, list[int]] = {}
        self.snapshots: dict[bytes, list[CacheEntry]] = {}
        self.entry_of: dict[int, CacheEntry] = {}  # By page. An indexed page may lack one only while it is held.
        self.queue = EvictionQueue(half_life=_HALF_LIFE * size * block_size, history=2 * size)
        self._hashes: dict[int, list[bytes]] = {}
        self._freed: list[int] = []
        self._untouched = size  # Pages below this were never used. The highest go first, so overflows show at once.

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    @property
    def free(self) -> int:
        return len(self._freed) + self._untouched

    def take(self, count: int, for_miss: bool = False) -> list[int]:
        """Returns pages that the caller now holds. `for_miss` says that they will recompute an evicted prefix."""
        assert count <= self.available
        self.make_room(count, math.inf, for_miss)
        pages = []
        for _ in range(count):
            if not self._freed:
                self._untouched -= 1
                self._freed.append(self._untouched)
            pages.append(self._freed.pop())
            self.holders[pages[-1]] = 1
        return pages

    def make_room(self, count: int, below: float, for_miss: bool = False) -> bool:
        """Evicts entries whose priority is under `below` until `count` pages are free. Returns whether they are."""
        in_use = []
        while self.free < count:
            entry = self.queue.lowest()
            if entry is None or entry.priority >= below:
                break
            if not entry.ring_pages:
                self._evict_tail(entry, count, for_miss)
            elif entry.ring_pages[0] in self.holders:
                self.queue.remove(entry)
                in_use.append(entry)
            else:  # The token pages restore nothing without the snapshot, so they all go with it.
                self._evict_tail(entry, self.size + 1, for_miss)
                self.drop(entry)
        for entry in in_use:
            self.queue.push(entry)
            if below == math.inf:
                self._evict_tail(entry, count, for_miss)
        return self.free >= count

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        """A page that loses its last holder stays cached if it is part of an entry, and is otherwise freed."""
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page not in self.entry_of:
                    self._unindex(page)
                    self._freed.append(page)

    def index_page(self, prefix: bytes, page: int) -> None:
        self.token_pages.setdefault(prefix, []).append(page)
        self._hashes.setdefault(page, []).append(prefix)

    def index_snapshot(self, entry: CacheEntry) -> None:
        """Rings that can rewind may serve several prefixes."""
        for prefix in entry.prefixes:
            self.snapshots.setdefault(prefix, []).append(entry)
        self.entry_of.update(dict.fromkeys(entry.ring_pages, entry))

    def claim(self, page: int, entry: CacheEntry) -> None:
        """Makes a token page part of an entry, unless it is part of one that will last longer."""
        owner = self.entry_of.get(page)
        if owner is entry or (owner is not None and owner.priority > entry.priority):
            return
        self._disown(page)
        self.entry_of[page] = entry
        entry.token_pages[page] = None

    def forget(self, page: int) -> None:
        """Takes a token page out of the index, and frees it unless it is held."""
        self._unindex(page)
        self._disown(page)
        if page not in self.holders:
            self._freed.append(page)

    def drop(self, entry: CacheEntry) -> None:
        """Takes an entry's snapshot out of the index, and frees its ring pages unless they are held."""
        for prefix in entry.prefixes:
            self.snapshots[prefix].remove(entry)
            if not self.snapshots[prefix]:
                del self.snapshots[prefix]
        for page in entry.ring_pages:
            del self.entry_of[page]
            if page not in self.holders:
                self._freed.append(page)
        entry.prefixes = []
        entry.ring_pages = []
        self.queue.remove(entry)
        if entry.token_pages:
            self.queue.update(entry, 0.0)

    def _evict_tail(self, entry: CacheEntry, wanted: int, for_miss: bool) -> None:
        """Takes token pages from the entry, its last first, until `wanted` pages are free. Held ones stay indexed."""
        eviction = Eviction(entry.last_used, thrashes=for_miss or entry.thrashes)
        while entry.token_pages and self.free < wanted:
            page, _ = entry.token_pages.popitem()
            del self.entry_of[page]
            if page not in self.holders:
                self.queue.remember(self._hashes[page][-1], eviction)
                self.forget(page)
        if not (entry.token_pages or entry.ring_pages):
            self.queue.remove(entry)

    def _disown(self, page: int) -> None:
        if owner := self.entry_of.pop(page, None):
            del owner.token_pages[page]
            if not (owner.token_pages or owner.ring_pages):
                self.queue.remove(owner)

    def _unindex(self, page: int) -> None:
        for prefix in self._hashes.pop(page, ()):
            self.token_pages[prefix].remove(page)
            if not self.token_pages[prefix]:
                del self.token_pages[prefix]
