"""Reference counts for pages, and the index through which a page outlives its sequence."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is held, evictable (indexed but not held) or free.

    The index knows two things by the hash of a prefix: pages of tokens that reach its end, and a snapshot, which is
    a set of ring pages from which it can go on.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self.token_pages: dict[bytes, list[int]] = {}
        self.snapshots: dict[bytes, list[int]] = {}
        self._hashes: dict[int, list[bytes]] = {}
        self._snapshot_of: dict[int, list[bytes]] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._freed: list[int] = []
        self._untouched = size  # pages below this were never used. The highest go first: overflows show at once

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def take(self, count: int) -> list[int]:
        assert count <= self.available
        pages = []
        for _ in range(count):
            if not self._freed and self._untouched:
                self._untouched -= 1
                self._freed.append(self._untouched)
            elif not self._freed:
                self.forget(next(iter(self._evictable)))
            pages.append(self._freed.pop())
            self.holders[pages[-1]] = 1
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        """Of these pages, the first will be evicted first."""
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._hashes or page in self._snapshot_of:
                    self._evictable[page] = None
                else:
                    self._freed.append(page)

    def index_page(self, prefix: bytes, page: int) -> None:
        self.token_pages.setdefault(prefix, []).append(page)
        self._hashes.setdefault(page, []).append(prefix)

    def index_snapshot(self, prefixes: Iterable[bytes], pages: list[int]) -> None:
        """Rings that can rewind may serve several prefixes."""
        if new := [prefix for prefix in prefixes if prefix not in self.snapshots]:
            self.snapshots.update(dict.fromkeys(new, pages))
            self._snapshot_of.update(dict.fromkeys(pages, new))

    def forget(self, page: int) -> None:
        """Takes a page out of the index, with the rest of its snapshot if it is part of one."""
        for prefix in self._hashes.pop(page, ()):
            self.token_pages[prefix].remove(page)
            if not self.token_pages[prefix]:
                del self.token_pages[prefix]
        members = [page]
        for prefix in self._snapshot_of.get(page, ()):
            members = self.snapshots.pop(prefix)
        for member in members:
            self._snapshot_of.pop(member, None)
            if member in self._evictable:
                del self._evictable[member]
                self._freed.append(member)
