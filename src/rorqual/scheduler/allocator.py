"""Gives pages to sequences, and starts them from the longest prefix that the cache can restore exactly.

Steps run in the order in which they were planned. So a page may be indexed, or given away, as soon as the step that
writes it, or the last step that reads it, has been planned.
"""

import sys
from itertools import islice, pairwise
from typing import NamedTuple

from rorqual.cache.layout import Layout
from rorqual.scheduler.plan import Plan
from rorqual.scheduler.pool import PagePool
from rorqual.scheduler.sequence import Sequence

SNAPSHOT_INTERVAL = 8192  # so a first branch in a cached prefix recomputes at most this many tokens


class Hit(NamedTuple):
    length: int  # tokens that can be restored
    matched: int  # tokens whose pages are cached; more than `length` where a snapshot is lacking


class Allocator:
    """`unit` is the granularity of hits; with 0, nothing is reused.

    With `replay`, no snapshots are kept, and a hit runs its last `replay` tokens again to fill its rings.
    """

    def __init__(
        self, layout: Layout, pages: int, unit: int, replay: int = 0, interval: int = SNAPSHOT_INTERVAL
    ) -> None:
        self.layout = layout
        self.pool = PagePool(pages)
        self.unit = unit
        self.replay = replay
        self.keeps_snapshots = bool(unit and layout.state_pages and not replay)
        self.interval = max(interval // unit, 1) * unit if unit else 0
        self._sources: list[int] = []  # held until the plan that copies them is sealed
        self._new_snapshots: list[tuple[list[bytes], list[int]]] = []

    def reusable_units(self, sequence: Sequence) -> int:
        """The most that a hit could cover: the last token must run, for its logits."""
        if not self.unit:
            return 0
        sequence.hash_units(self.unit)
        return 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // self.unit

    def find(self, sequence: Sequence) -> Hit:
        length = matched = 0
        for prefix in islice(sequence.hashes, self.reusable_units(sequence)):
            if prefix not in self.pool.token_pages:
                break
            matched += self.unit
            if not self.keeps_snapshots or prefix in self.pool.snapshots:
                length = matched
        return Hit(length, matched) if length > self.replay or self.keeps_snapshots else Hit(0, 0)

    def admit(self, sequence: Sequence, row: int, plan: Plan) -> bool:
        """Gives it pages for all its known tokens, or changes nothing and returns False."""
        pool, block, state_pages = self.pool, self.layout.block_size, self.layout.state_pages
        length, matched = self.find(sequence)
        shared = [self._page_reaching(sequence, end) for end in range(block, length + 1, block)]
        # It will write to its rings and to a page that the hit ends in, so it needs its own copies of those.
        sources = list(pool.snapshots[self._prefix(sequence, length)]) if length and self.keeps_snapshots else []
        if length % block:
            sources.append(self._page_reaching(sequence, length))
        needed = self.layout.pages_for(len(sequence.tokens)) - len(shared)
        room = pool.available - sum(page not in pool.holders for page in shared)
        if needed > room:
            return False
        pool.hold(shared)
        idle_sources = [page for page in sources if page not in pool.holders]
        pool.hold(sources)
        adopted = idle_sources if needed > pool.available else []  # with no room for both, it takes the originals
        own = []
        for source in sources:
            if source in adopted:
                pool.forget(source)
                own.append(source)
            else:
                own += pool.take(1)
                plan.copies_before.append((source, own[-1]))
                self._sources.append(source)
        if not (length and self.keeps_snapshots):
            own = pool.take(state_pages) + own
        own += pool.take(needed - len(own))

        sequence.row, sequence.pages = row, own[:state_pages] + shared + own[state_pages:]
        sequence.scheduled, sequence.prefill_end = max(length - self.replay, 0), len(sequence.tokens)
        sequence.hit, sequence.saved, sequence.whole = length, length, True
        sequence.published = len(shared) * block // self.unit if shared else 0
        sequence.branches = {matched}
        plan.mappings.extend((row, entry, page) for entry, page in enumerate(sequence.pages))
        return True

    def grow(self, sequence: Sequence, length: int, plan: Plan) -> bool:
        """Makes room for `length` tokens, or changes nothing and returns False."""
        missing = self.layout.pages_for(length) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        for page in self.pool.take(missing) if missing > 0 else ():
            plan.mappings.append((sequence.row, len(sequence.pages), page))
            sequence.pages.append(page)
        return True

    def next_snapshot(self, sequence: Sequence) -> int:
        """The furthest that it may run without one."""
        return sequence.saved + self.interval + self.unit - 1 if self.keeps_snapshots else sys.maxsize

    def snapshot(self, sequence: Sequence, plan: Plan) -> None:
        """Saves its rings after this step, if there is room, so that others can go on from there."""
        if not self.keeps_snapshots:
            return
        prefixes, count = self._restorable(sequence), self.layout.state_pages
        sequence.saved = min(sequence.scheduled // self.unit, len(sequence.hashes)) * self.unit
        if count <= self.pool.available and any(prefix not in self.pool.snapshots for prefix in prefixes):
            pages = self.pool.take(count)
            plan.copies_after.extend(zip(sequence.pages[:count], pages, strict=True))
            self._new_snapshots.append((prefixes, pages))

    def seal(self, stepped: list[Sequence]) -> None:
        """Ends a plan. Later plans may read what it writes."""
        for sequence in stepped:
            self._publish(sequence)
        for prefixes, pages in self._new_snapshots:
            self.pool.index_snapshot(prefixes, pages)
            self.pool.release(pages)
        self.pool.release(reversed(self._sources))
        self._sources, self._new_snapshots = [], []

    def release(self, sequence: Sequence) -> None:
        """Its rings become a snapshot as they are. Its tail is evicted before its head, which more prompts share."""
        self._publish(sequence)
        rings, token_pages = sequence.pages[: self.layout.state_pages], sequence.pages[self.layout.state_pages :]
        by_position = [(index * self.layout.block_size, [page]) for index, page in enumerate(token_pages)]
        if self.keeps_snapshots:
            for length, pages in self._milestones(sequence):
                self.pool.hold(pages)
                by_position.append((length, pages))
            self.pool.index_snapshot(self._restorable(sequence) if sequence.whole else (), rings)
        self.pool.release(rings)
        self.pool.release(page for _, pages in sorted(by_position, reverse=True) for page in pages)
        sequence.pages = []

    def _restorable(self, sequence: Sequence) -> list[bytes]:
        """The committed prefixes to which its rings can rewind."""
        sequence.hash_units(self.unit)
        shortest = max(sequence.scheduled - self.layout.rewind, sequence.hit, 1)
        return sequence.hashes[(shortest - 1) // self.unit : sequence.scheduled // self.unit]

    def _milestones(self, sequence: Sequence) -> list[tuple[int, list[int]]]:
        """The snapshots along it that should last as long as its pages: one per interval, and its prompt's.

        The others, such as those of a conversation's earlier turns, age from their last use.
        """
        units = enumerate(sequence.hashes[: sequence.published], 1)
        found = [(count * self.unit, pages) for count, prefix in units if (pages := self.pool.snapshots.get(prefix))]
        kept: list[tuple[int, list[int]]] = []
        for (length, pages), (following, _) in pairwise([*found, (sys.maxsize, [])]):
            bridges = following - (kept[-1][0] if kept else 0) > self.interval
            if bridges or length >= sequence.prompt_length - self.layout.rewind:
                kept.append((length, pages))
        return kept

    def _publish(self, sequence: Sequence) -> None:
        """Indexes the units that are both committed and computed."""
        if not self.unit:
            return
        sequence.hash_units(self.unit)
        while sequence.published < min(sequence.scheduled // self.unit, len(sequence.hashes)):
            page = sequence.pages[self.layout.pages_for((sequence.published + 1) * self.unit) - 1]
            self.pool.index_page(sequence.hashes[sequence.published], page)
            sequence.published += 1

    def _prefix(self, sequence: Sequence, length: int) -> bytes:
        return sequence.hashes[length // self.unit - 1]

    def _page_reaching(self, sequence: Sequence, length: int) -> int:
        return self.pool.token_pages[self._prefix(sequence, length)][0]
