"""Reference counts for pages, and the index through which a page outlives its sequence."""

import math
from collections.abc import Iterable

from rorqual.scheduler.eviction import CacheEntry, EvictionQueue, EvictionRecord

# A cached prefix loses half its value whenever this share of the cache's capacity has been computed without using it.
_HALF_LIFE_FRACTION = 0.5


class PagePool:
    """A page is held, evictable (part of a cache entry but not held) or free.

    The index knows two things by the hash of a prefix: the token pages that reach its end, and the snapshots, which are
    sets of ring pages from which it can go on. Where there are several, the first is used.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self.num_pages = size
        self.ref_counts: dict[int, int] = {}
        self.pages_by_hash: dict[bytes, list[int]] = {}
        self.snapshots_by_hash: dict[bytes, list[CacheEntry]] = {}
        self.entry_by_page: dict[int, CacheEntry] = {}  # By page. An indexed page may lack one only while it is held.
        self.eviction_queue = EvictionQueue(half_life=_HALF_LIFE_FRACTION * size * block_size, history=2 * size)
        self._hashes_by_page: dict[int, list[bytes]] = {}
        self._free_pages: list[int] = []
        self._num_untouched_pages = (
            size  # Pages below this were never used. The highest go first, so overflows show at once.
        )

    @property
    def num_available_pages(self) -> int:
        return self.num_pages - len(self.ref_counts)

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages) + self._num_untouched_pages

    def allocate(self, count: int, for_miss: bool = False) -> list[int]:
        """Returns pages that the caller now holds. `for_miss` says that they will recompute an evicted prefix."""
        assert count <= self.num_available_pages
        self.make_room(count, math.inf, for_miss)
        pages = []
        for _ in range(count):
            if not self._free_pages:
                self._num_untouched_pages -= 1
                self._free_pages.append(self._num_untouched_pages)
            pages.append(self._free_pages.pop())
            self.ref_counts[pages[-1]] = 1
        return pages

    def make_room(self, count: int, below: float, for_miss: bool = False) -> bool:
        """Evicts entries whose priority is under `below` until `count` pages are free. Returns whether they are."""
        in_use = []
        while self.num_free_pages < count:
            entry = self.eviction_queue.peek()
            if entry is None or entry.priority >= below:
                break
            if not entry.ring_pages:
                self._evict_tail(entry, count, for_miss)
            elif entry.ring_pages[0] in self.ref_counts:
                self.eviction_queue.remove(entry)
                in_use.append(entry)
            else:  # The token pages restore nothing without the snapshot, so they all go with it.
                self._evict_tail(entry, self.num_pages + 1, for_miss)
                self.evict_snapshot(entry)
        for entry in in_use:
            self.eviction_queue.push(entry)
            if below == math.inf:
                self._evict_tail(entry, count, for_miss)
        return self.num_free_pages >= count

    def acquire(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] = self.ref_counts.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        """A page that loses its last holder stays cached if it is part of an entry, and is otherwise freed."""
        for page in pages:
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                del self.ref_counts[page]
                if page not in self.entry_by_page:
                    self._unindex_page(page)
                    self._free_pages.append(page)

    def index_page(self, prefix: bytes, page: int) -> None:
        self.pages_by_hash.setdefault(prefix, []).append(page)
        self._hashes_by_page.setdefault(page, []).append(prefix)

    def index_snapshot(self, entry: CacheEntry) -> None:
        """Rings that can rewind may serve several prefixes."""
        for prefix in entry.prefix_hashes:
            self.snapshots_by_hash.setdefault(prefix, []).append(entry)
        self.entry_by_page.update(dict.fromkeys(entry.ring_pages, entry))

    def assign_to_entry(self, page: int, entry: CacheEntry) -> None:
        """Makes a token page part of an entry, unless it is part of one that will last longer."""
        owner = self.entry_by_page.get(page)
        if owner is entry or (owner is not None and owner.priority > entry.priority):
            return
        self._detach_from_entry(page)
        self.entry_by_page[page] = entry
        entry.token_pages[page] = None

    def evict(self, page: int) -> None:
        """Takes a token page out of the index, and frees it unless it is held."""
        self._unindex_page(page)
        self._detach_from_entry(page)
        if page not in self.ref_counts:
            self._free_pages.append(page)

    def evict_snapshot(self, entry: CacheEntry) -> None:
        """Takes an entry's snapshot out of the index, and frees its ring pages unless they are held."""
        for prefix in entry.prefix_hashes:
            self.snapshots_by_hash[prefix].remove(entry)
            if not self.snapshots_by_hash[prefix]:
                del self.snapshots_by_hash[prefix]
        for page in entry.ring_pages:
            del self.entry_by_page[page]
            if page not in self.ref_counts:
                self._free_pages.append(page)
        entry.prefix_hashes = []
        entry.ring_pages = []
        self.eviction_queue.remove(entry)
        if entry.token_pages:
            self.eviction_queue.update(entry, 0.0)

    def _evict_tail(self, entry: CacheEntry, wanted: int, for_miss: bool) -> None:
        """Takes token pages from the entry, its last first, until `wanted` pages are free. Held ones stay indexed."""
        eviction = EvictionRecord(entry.last_used, is_thrashing=for_miss or entry.is_thrashing)
        while entry.token_pages and self.num_free_pages < wanted:
            page, _ = entry.token_pages.popitem()
            del self.entry_by_page[page]
            if page not in self.ref_counts:
                self.eviction_queue.record_eviction(self._hashes_by_page[page][-1], eviction)
                self.evict(page)
        if not (entry.token_pages or entry.ring_pages):
            self.eviction_queue.remove(entry)

    def _detach_from_entry(self, page: int) -> None:
        if owner := self.entry_by_page.pop(page, None):
            del owner.token_pages[page]
            if not (owner.token_pages or owner.ring_pages):
                self.eviction_queue.remove(owner)

    def _unindex_page(self, page: int) -> None:
        for prefix in self._hashes_by_page.pop(page, ()):
            self.pages_by_hash[prefix].remove(page)
            if not self.pages_by_hash[prefix]:
                del self.pages_by_hash[prefix]
