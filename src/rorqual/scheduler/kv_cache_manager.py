"""Gives pages to sequences, and starts them from the longest prefix that the cache can restore exactly.

Steps run in the order in which they were planned. So a page may be indexed, or given away, as soon as the step that
writes it, or the last step that reads it, has been planned.
"""

import math
import sys
from collections import Counter
from itertools import compress, islice, takewhile
from typing import NamedTuple

from rorqual.kv_cache.layout import Layout
from rorqual.scheduler.eviction import CacheEntry, Eviction
from rorqual.scheduler.output import Plan
from rorqual.scheduler.page_pool import PagePool
from rorqual.scheduler.retention import Retention, record_continuation
from rorqual.scheduler.sequence import Sequence

SNAPSHOT_INTERVAL = 8192  # so a first branch in a cached prefix recomputes at most this many tokens
_ABOVE_ANY_VALUE = 1.001  # Only an entry that a waiting request will hit, or a running one has made, ranks higher.
_MOST_OF_AN_ENTRY = 15 / 16  # A hit counts as a use of an entry only if it covers this share of its token pages.


class Hit(NamedTuple):
    length: int  # tokens that can be restored
    matched: int  # tokens whose pages are cached; more than `length` where a snapshot is lacking
    whole_pages: list[int]  # token pages that it fills, and that a sequence can therefore share
    pages_to_copy: list[int]  # those that a sequence will write to: the snapshot's, then one that the hit ends in


class Need(NamedTuple):
    pages: int  # that an admission would take from those available
    shared: int  # tokens at the start of its hit whose pages running sequences hold already


class Allocator:
    """`unit` is the granularity of hits; with 0, nothing is reused.

    With `replay`, no snapshots are kept, and a hit runs its last `replay` tokens again to fill its rings.
    """

    def __init__(
        self, layout: Layout, pages: int, unit: int, replay: int = 0, interval: int = SNAPSHOT_INTERVAL
    ) -> None:
        self.layout = layout
        self.pool = PagePool(pages, layout.block_size)
        self.unit = unit
        self.replay = replay
        self.keeps_snapshots = bool(unit and layout.state_pages and not replay)
        self.interval = max(interval // unit, 1) * unit if unit else 0
        self.longest_pinned = 0  # tokens
        self._retention = Retention(
            layout=layout, unit=unit, interval=self.interval, replay=replay, keeps_snapshots=self.keeps_snapshots
        )
        # These three are held while a plan is made.
        self._pinned: list[int] = []
        self._sources: list[int] = []
        self._new_snapshots: list[CacheEntry] = []

    def reset(self) -> None:
        """Forgets every cached prefix. No sequence may be running."""
        self.pool = PagePool(self.pool.size, self.layout.block_size)

    def reusable_units(self, sequence: Sequence) -> int:
        """The most that a hit could cover: the last token must run, for its logits."""
        if not self.unit:
            return 0
        sequence.hash_units(self.unit)
        return 0 if sequence.scores_prompt else (sequence.length - 1) // self.unit

    def find(self, sequence: Sequence) -> Hit:
        """Returns its longest hit. This takes time in proportion to the hit's length."""
        most = self.reusable_units(sequence)
        if not most:
            return Hit(length=0, matched=0, whole_pages=[], pages_to_copy=[])
        pool = self.pool
        block_size = self.layout.block_size
        units_per_page = block_size // self.unit
        page_ends = islice(sequence.hashes, units_per_page - 1, most, units_per_page)
        pages = [pool.token_pages[prefix][0] for prefix in takewhile(pool.token_pages.__contains__, page_ends)]
        units = len(pages) * units_per_page
        rest = list(
            takewhile(pool.token_pages.__contains__, sequence.hashes[units : min(units + units_per_page, most)])
        )
        if rest:
            pages.append(pool.token_pages[rest[-1]][0])
            units += len(rest)

        matched = units * self.unit
        rings: list[int] = []
        if self.keeps_snapshots:
            has_snapshot = map(pool.snapshots.__contains__, reversed(sequence.hashes[:units]))
            length = next(compress(range(matched, 0, -self.unit), has_snapshot), 0)
            rings = self._snapshot_at(sequence, length).ring_pages if length else []
        else:
            if matched <= self.replay:  # All of it would be run again.
                matched = 0
            length = matched
        whole = length // block_size
        partial = pages[whole : whole + 1] if length % block_size else []
        return Hit(length=length, matched=matched, whole_pages=pages[:whole], pages_to_copy=rings + partial)

    def need(self, sequence: Sequence, hit: Hit) -> Need:
        held = list(map(self.pool.holders.__contains__, hit.whole_pages))
        shared = hit.length if all(held) else held.index(False) * self.layout.block_size
        return Need(self.layout.pages_for(sequence.length) - sum(held), shared)

    def touch(self, hit: Hit, awaited: bool) -> None:
        """Counts a hit as used. It is `awaited` if its sequence has yet to be admitted."""
        owners = Counter(map(self.pool.entry_of.get, hit.pages_to_copy + hit.whole_pages))
        for entry, count in owners.items():
            # A longer text that merely starts like the hit must go on ageing.
            if entry is not None and count >= _MOST_OF_AN_ENTRY * len(entry.token_pages):
                self.pool.queue.touch(entry, awaited)

    def pin(self, sequence: Sequence, length: int) -> None:
        """Holds the snapshot of a waiting sequence's hit for this plan, if running sequences hold its token pages.

        Otherwise the last of many requests about one document to fit would take the snapshot that the rest need.
        """
        pool = self.pool
        whole_pages_end = length - length % self.layout.block_size
        if not whole_pages_end or self._prefix(sequence, length) not in pool.snapshots:
            return
        last_whole_page = pool.token_pages.get(self._prefix(sequence, whole_pages_end), ())
        if last_whole_page and last_whole_page[0] in pool.holders:
            last_page = pool.token_pages.get(self._prefix(sequence, length), [])[:1]
            pages = self._snapshot_at(sequence, length).ring_pages + last_page
            pool.hold(pages)
            self._pinned += pages
            self.longest_pinned = max(self.longest_pinned, length)

    def unpin(self) -> None:
        self.pool.release(self._pinned)
        self._pinned = []
        self.longest_pinned = 0

    def admit(self, sequence: Sequence, row: int, plan: Plan, hit: Hit | None = None) -> bool:
        """Gives it pages for all its known tokens, or changes nothing and returns False. A `hit` must be current."""
        pool = self.pool
        state_pages = self.layout.state_pages
        hit = hit or self.find(sequence)
        if self.need(sequence, hit).pages > pool.available:
            return False
        shared = hit.whole_pages
        sources = hit.pages_to_copy
        needed = self.layout.pages_for(sequence.length) - len(shared)
        idle_sources = {page for page in sources if page not in pool.holders}
        pool.hold(shared)
        pool.hold(sources)
        self.touch(hit, awaited=False)
        self._start_from(sequence, hit)

        # It takes the originals if there is no room for copies, or if they would evict what other waiters will hit.
        is_shared = any(pool.entry_of[page].is_fork for page in idle_sources)
        limit = math.inf if is_shared else pool.queue.priority(_ABOVE_ANY_VALUE)
        can_copy = needed <= pool.available and pool.make_room(needed, limit, sequence.is_miss)
        adopted = set() if can_copy else idle_sources
        for page in adopted:
            self._take_out_of_cache(page)
        fresh = pool.take(needed - len(adopted), sequence.is_miss)
        own = []
        for source in sources:
            if source in adopted:
                own.append(source)
            else:
                own.append(fresh.pop())
                plan.copies_before.append((source, own[-1]))
                self._sources.append(source)
        if not (hit.length and self.keeps_snapshots):
            own = [fresh.pop() for _ in range(state_pages)] + own
        own += fresh

        sequence.row = row
        sequence.pages = own[:state_pages] + shared + own[state_pages:]
        sequence.published = len(shared) * self.layout.block_size // self.unit if shared else 0
        plan.mappings.extend((row, entry, page) for entry, page in enumerate(sequence.pages))
        return True

    def release_sources(self) -> None:
        """Ends a plan's admissions. Their copies come before the step, so its snapshots may reuse what they read."""
        self.pool.release(self._sources)
        self._sources = []

    def grow(self, sequence: Sequence, length: int, plan: Plan) -> bool:
        """Makes room for `length` tokens, or changes nothing and returns False."""
        missing = self.layout.pages_for(length) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        for page in self.pool.take(missing, sequence.is_miss) if missing > 0 else ():
            plan.mappings.append((sequence.row, len(sequence.pages), page))
            sequence.pages.append(page)
        return True

    def next_snapshot(self, sequence: Sequence) -> int:
        """The furthest that it may run without one."""
        return sequence.saved + self.interval + self.unit - 1 if self.keeps_snapshots else sys.maxsize

    def snapshot(self, sequence: Sequence, plan: Plan) -> None:
        """Saves its rings after this step, so that others can go on from there.

        The copy evicts only what is worth less than itself, unless other sequences are waiting for it.
        """
        if not self.keeps_snapshots:
            return
        pool = self.pool
        count = self.layout.state_pages
        entry = self._unsaved_rings(sequence)
        sequence.saved = self._computed_units(sequence) * self.unit
        if entry is None or count > pool.available:
            return
        entry.is_fork = sequence.branches.get(sequence.scheduled, False)
        # The snapshot that it supersedes may now give it room.
        self._retention.revalue(pool, sequence, sequence.saved, entry)
        pool.queue.remove(entry)
        if not pool.make_room(count, math.inf if sequence.followers else entry.priority, sequence.is_miss):
            self._retention.revalue(pool, sequence, sequence.saved)
            return
        entry.ring_pages = pool.take(count)
        plan.copies_after.extend(zip(sequence.pages[:count], entry.ring_pages, strict=True))
        self._new_snapshots.append(entry)

    def seal(self, stepped: list[Sequence]) -> None:
        """Ends a plan. Later plans may read what it writes."""
        for sequence in stepped:
            self._publish(sequence)
        for entry in self._new_snapshots:
            if any(prefix not in self.pool.snapshots for prefix in entry.prefixes):
                self.pool.index_snapshot(entry)
                self.pool.queue.push(entry)
            self.pool.release(entry.ring_pages)
        self._new_snapshots = []
        self.unpin()

    def release(self, sequence: Sequence) -> None:
        """Leaves its tokens in the cache. Its rings become a snapshot as they are."""
        if self.unit:
            self._publish(sequence)
            self._cache(sequence)
        self.pool.release(reversed(sequence.pages))
        sequence.pages = []

    def discard(self, sequence: Sequence) -> None:
        """Releases its pages, and takes all that its request has computed out of the cache."""
        pool = self.pool
        if self.unit:
            own = set(sequence.pages)
            for prefix in sequence.hashes[sequence.cached_tokens // self.unit : sequence.published]:
                for entry in list(pool.snapshots.get(prefix, ())):
                    pool.drop(entry)
                for page in list(pool.token_pages.get(prefix, ())):
                    if page in own or sequence.epoch:  # A preemption has left its earlier pages in the cache.
                        pool.forget(page)
            sequence.published = min(sequence.published, sequence.cached_tokens // self.unit)
            sequence.whole = False
            self._cache(sequence)
        pool.release(reversed(sequence.pages))
        sequence.pages = []

    def _start_from(self, sequence: Sequence, hit: Hit) -> None:
        """Records a hit, in the sequence and in the cache."""
        origin = None
        if hit.length and self.keeps_snapshots:
            origin = self._snapshot_at(sequence, hit.length)
        if sequence.prompt.cached_tokens is None:
            sequence.prompt.cached_tokens = hit.length
            if origin is not None and hit.length < self.reusable_units(sequence) * self.unit:
                record_continuation(origin, sequence.hashes[hit.length // self.unit])
        sequence.scheduled = max(hit.length - self.replay, 0)
        sequence.prefill_end = sequence.length
        sequence.hit = hit.length
        sequence.saved = hit.length
        sequence.whole = True
        # A turn often parts from the reply before it, soon after an anchor. No later request will part there.
        follows_anchor = origin is not None and origin.is_anchor and hit.matched - hit.length < self.interval
        sequence.branches = {hit.matched: not follows_anchor}

        eviction = self._eviction_of(sequence, hit)
        sequence.is_miss = eviction is not None
        sequence.backdated_to = eviction.last_used if eviction and eviction.thrashes else None
        if origin is not None:
            self._retention.revalue(self.pool, sequence, hit.length)

    def _eviction_of(self, sequence: Sequence, hit: Hit) -> Eviction | None:
        """Returns the record of the first page that a new sequence lacks, if eviction has cost it most of its hit."""
        if not self.unit or sequence.epoch or 2 * hit.length > sequence.length:
            return None
        page_end = (hit.matched // self.layout.block_size + 1) * self.layout.block_size
        if page_end > self.reusable_units(sequence) * self.unit:
            return None
        return self.pool.queue.evictions.get(self._prefix(sequence, page_end))

    def _take_out_of_cache(self, page: int) -> None:
        entry = self.pool.entry_of.get(page)
        if entry is not None and page in entry.ring_pages:
            self.pool.drop(entry)
        else:
            self.pool.forget(page)

    def _cache(self, sequence: Sequence) -> None:
        """Makes cache entries of what a sequence leaves behind."""
        rings = self._unsaved_rings(sequence) if self.keeps_snapshots and sequence.whole else None
        if rings is not None:
            rings.ring_pages = sequence.pages[: self.layout.state_pages]
            self.pool.index_snapshot(rings)
            self.pool.queue.push(rings)
        self._retention.assign_pages(self.pool, sequence)

    def _unsaved_rings(self, sequence: Sequence) -> CacheEntry | None:
        """Returns an entry for the committed prefixes to which its rings can rewind, unless all have a snapshot."""
        shortest = max(sequence.scheduled - self.layout.rewind, sequence.hit, 1)
        units = self._computed_units(sequence)
        prefixes = list(sequence.hashes[(shortest - 1) // self.unit : units])
        return CacheEntry(prefixes=prefixes) if any(prefix not in self.pool.snapshots for prefix in prefixes) else None

    def _computed_units(self, sequence: Sequence) -> int:
        """Returns the number of units that are both committed and computed.

        The newest token of a reply does not count: if its masks are late, it is run again and rewrites its page.
        """
        sequence.hash_units(self.unit)
        settled = max(sequence.length - 1, sequence.prompt_length)
        return min(sequence.scheduled, settled) // self.unit

    def _publish(self, sequence: Sequence) -> None:
        """Indexes the units that are both committed and computed."""
        if not self.unit:
            return
        for index in range(sequence.published, self._computed_units(sequence)):
            end = (index + 1) * self.unit
            self.pool.index_page(sequence.hashes[index], sequence.pages[self.layout.pages_for(end) - 1])
            sequence.published = index + 1
            if end > sequence.hit:
                self.pool.queue.now += self.unit

    def _prefix(self, sequence: Sequence, length: int) -> bytes:
        return sequence.hashes[length // self.unit - 1]

    def _snapshot_at(self, sequence: Sequence, length: int) -> CacheEntry:
        return self.pool.snapshots[self._prefix(sequence, length)][0]
