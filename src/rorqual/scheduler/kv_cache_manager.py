"""Gives pages to sequences, and starts them from the longest prefix that the cache can restore exactly.

Steps run in the order in which they were planned. So a page may be indexed, or given away, as soon as the step that
writes it, or the last step that reads it, has been planned.
"""

import math
import sys
from collections import Counter
from itertools import compress, islice, takewhile
from typing import NamedTuple

from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.scheduler.eviction import CacheEntry, EvictionRecord
from rorqual.scheduler.output import SchedulerOutput
from rorqual.scheduler.page_pool import PagePool
from rorqual.scheduler.retention import RetentionPolicy, record_continuation
from rorqual.scheduler.sequence import Sequence

SNAPSHOT_INTERVAL = 8192  # so a first branch in a cached prefix recomputes at most this many tokens
_ABOVE_MAX_VALUE = 1.001  # Only an entry that a waiting request will hit, or a running one has made, ranks higher.
_MIN_COVERAGE_TO_TOUCH = 15 / 16  # A hit counts as a use of an entry only if it covers this share of its token pages.


class PrefixHit(NamedTuple):
    num_tokens: int  # tokens that can be restored
    num_matched_tokens: int  # tokens whose pages are cached; more than `length` where a snapshot is lacking
    full_pages: list[int]  # token pages that it fills, and that a sequence can therefore share
    pages_to_copy: list[int]  # those that a sequence will write to: the snapshot's, then one that the hit ends in


class PageDemand(NamedTuple):
    num_pages: int  # that an admission would take from those available
    num_shared_tokens: int  # tokens at the start of its hit whose pages running sequences hold already


class KVCacheManager:
    """`unit` is the granularity of hits; with 0, nothing is reused.

    With `replay`, no snapshots are kept, and a hit runs its last `replay` tokens again to fill its rings.
    """

    def __init__(
        self, layout: KVCacheLayout, pages: int, unit: int, replay: int = 0, interval: int = SNAPSHOT_INTERVAL
    ) -> None:
        self.layout = layout
        self.pool = PagePool(pages, layout.block_size)
        self.prefix_match_unit = unit
        self.bounded_replay_len = replay
        self.keeps_snapshots = bool(unit and layout.num_ring_pages and not replay)
        self.snapshot_interval = max(interval // unit, 1) * unit if unit else 0
        self.max_pinned_len = 0  # tokens
        self._retention = RetentionPolicy(
            layout=layout,
            unit=unit,
            interval=self.snapshot_interval,
            replay=replay,
            keeps_snapshots=self.keeps_snapshots,
        )
        # These three are held while a plan is made.
        self._pinned_pages: list[int] = []
        self._copy_source_pages: list[int] = []
        self._new_snapshots: list[CacheEntry] = []

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix. No sequence may be running."""
        self.pool = PagePool(self.pool.num_pages, self.layout.block_size)

    def count_reusable_units(self, sequence: Sequence) -> int:
        """The most that a hit could cover: the last token must run, for its logits."""
        if not self.prefix_match_unit:
            return 0
        sequence.update_unit_hashes(self.prefix_match_unit)
        return 0 if sequence.needs_prompt_logprobs else (sequence.num_tokens - 1) // self.prefix_match_unit

    def find_longest_hit(self, sequence: Sequence) -> PrefixHit:
        """Returns its longest hit. This takes time in proportion to the hit's length."""
        most = self.count_reusable_units(sequence)
        if not most:
            return PrefixHit(num_tokens=0, num_matched_tokens=0, full_pages=[], pages_to_copy=[])
        pool = self.pool
        block_size = self.layout.block_size
        units_per_page = block_size // self.prefix_match_unit
        page_ends = islice(sequence.unit_hashes, units_per_page - 1, most, units_per_page)
        pages = [pool.pages_by_hash[prefix][0] for prefix in takewhile(pool.pages_by_hash.__contains__, page_ends)]
        units = len(pages) * units_per_page
        rest = list(
            takewhile(pool.pages_by_hash.__contains__, sequence.unit_hashes[units : min(units + units_per_page, most)])
        )
        if rest:
            pages.append(pool.pages_by_hash[rest[-1]][0])
            units += len(rest)

        matched = units * self.prefix_match_unit
        rings: list[int] = []
        if self.keeps_snapshots:
            has_snapshot = map(pool.snapshots_by_hash.__contains__, reversed(sequence.unit_hashes[:units]))
            length = next(compress(range(matched, 0, -self.prefix_match_unit), has_snapshot), 0)
            rings = self._get_snapshot(sequence, length).ring_pages if length else []
        else:
            if matched <= self.bounded_replay_len:  # All of it would be run again.
                matched = 0
            length = matched
        whole = length // block_size
        partial = pages[whole : whole + 1] if length % block_size else []
        return PrefixHit(
            num_tokens=length, num_matched_tokens=matched, full_pages=pages[:whole], pages_to_copy=rings + partial
        )

    def compute_page_demand(self, sequence: Sequence, hit: PrefixHit) -> PageDemand:
        held = list(map(self.pool.ref_counts.__contains__, hit.full_pages))
        shared = hit.num_tokens if all(held) else held.index(False) * self.layout.block_size
        return PageDemand(self.layout.num_pages_for(sequence.num_tokens) - sum(held), shared)

    def touch(self, hit: PrefixHit, awaited: bool) -> None:
        """Counts a hit as used. It is `awaited` if its sequence has yet to be admitted."""
        owners = Counter(map(self.pool.entry_by_page.get, hit.pages_to_copy + hit.full_pages))
        for entry, count in owners.items():
            # A longer text that merely starts like the hit must go on ageing.
            if entry is not None and count >= _MIN_COVERAGE_TO_TOUCH * len(entry.token_pages):
                self.pool.eviction_queue.touch(entry, awaited)

    def pin_snapshot(self, sequence: Sequence, length: int) -> None:
        """Holds the snapshot of a waiting sequence's hit for this plan, if running sequences hold its token pages.

        Otherwise the last of many requests about one document to fit would take the snapshot that the rest need.
        """
        pool = self.pool
        whole_pages_end = length - length % self.layout.block_size
        if not whole_pages_end or self._get_prefix_hash(sequence, length) not in pool.snapshots_by_hash:
            return
        last_whole_page = pool.pages_by_hash.get(self._get_prefix_hash(sequence, whole_pages_end), ())
        if last_whole_page and last_whole_page[0] in pool.ref_counts:
            last_page = pool.pages_by_hash.get(self._get_prefix_hash(sequence, length), [])[:1]
            pages = self._get_snapshot(sequence, length).ring_pages + last_page
            pool.acquire(pages)
            self._pinned_pages += pages
            self.max_pinned_len = max(self.max_pinned_len, length)

    def unpin_snapshots(self) -> None:
        self.pool.release(self._pinned_pages)
        self._pinned_pages = []
        self.max_pinned_len = 0

    def admit(self, sequence: Sequence, row: int, plan: SchedulerOutput, hit: PrefixHit | None = None) -> bool:
        """Gives it pages for all its known tokens, or changes nothing and returns False. A `hit` must be current."""
        pool = self.pool
        state_pages = self.layout.num_ring_pages
        hit = hit or self.find_longest_hit(sequence)
        if self.compute_page_demand(sequence, hit).num_pages > pool.num_available_pages:
            return False
        shared = hit.full_pages
        sources = hit.pages_to_copy
        needed = self.layout.num_pages_for(sequence.num_tokens) - len(shared)
        idle_sources = {page for page in sources if page not in pool.ref_counts}
        pool.acquire(shared)
        pool.acquire(sources)
        self.touch(hit, awaited=False)
        self._record_hit(sequence, hit)

        # It takes the originals if there is no room for copies, or if they would evict what other waiters will hit.
        is_shared = any(pool.entry_by_page[page].is_fork for page in idle_sources)
        limit = math.inf if is_shared else pool.eviction_queue.compute_priority(_ABOVE_MAX_VALUE)
        can_copy = needed <= pool.num_available_pages and pool.make_room(
            needed, limit, sequence.recomputes_evicted_prefix
        )
        adopted = set() if can_copy else idle_sources
        for page in adopted:
            self._evict_page(page)
        fresh = pool.allocate(needed - len(adopted), sequence.recomputes_evicted_prefix)
        own = []
        for source in sources:
            if source in adopted:
                own.append(source)
            else:
                own.append(fresh.pop())
                plan.page_copies_before.append((source, own[-1]))
                self._copy_source_pages.append(source)
        if not (hit.num_tokens and self.keeps_snapshots):
            own = [fresh.pop() for _ in range(state_pages)] + own
        own += fresh

        sequence.seq_idx = row
        sequence.page_table = own[:state_pages] + shared + own[state_pages:]
        sequence.num_indexed_units = len(shared) * self.layout.block_size // self.prefix_match_unit if shared else 0
        plan.page_table_updates.extend((row, entry, page) for entry, page in enumerate(sequence.page_table))
        return True

    def release_copy_sources(self) -> None:
        """Ends a plan's admissions. Their copies come before the step, so its snapshots may reuse what they read."""
        self.pool.release(self._copy_source_pages)
        self._copy_source_pages = []

    def allocate_slots(self, sequence: Sequence, length: int, plan: SchedulerOutput) -> bool:
        """Makes room for `length` tokens, or changes nothing and returns False."""
        missing = self.layout.num_pages_for(length) - len(sequence.page_table)
        if missing > self.pool.num_available_pages:
            return False
        for page in self.pool.allocate(missing, sequence.recomputes_evicted_prefix) if missing > 0 else ():
            plan.page_table_updates.append((sequence.seq_idx, len(sequence.page_table), page))
            sequence.page_table.append(page)
        return True

    def next_snapshot_len(self, sequence: Sequence) -> int:
        """The furthest that it may run without one."""
        return (
            sequence.last_snapshot_len + self.snapshot_interval + self.prefix_match_unit - 1
            if self.keeps_snapshots
            else sys.maxsize
        )

    def take_snapshot(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Saves its rings after this step, so that others can go on from there.

        The copy evicts only what is worth less than itself, unless other sequences are waiting for it.
        """
        if not self.keeps_snapshots:
            return
        pool = self.pool
        count = self.layout.num_ring_pages
        entry = self._build_snapshot_entry(sequence)
        sequence.last_snapshot_len = self._count_computed_units(sequence) * self.prefix_match_unit
        if entry is None or count > pool.num_available_pages:
            return
        entry.is_fork = sequence.fork_points.get(sequence.num_scheduled_tokens, False)
        # The snapshot that it supersedes may now give it room.
        self._retention.update_priorities(pool, sequence, sequence.last_snapshot_len, entry)
        pool.eviction_queue.remove(entry)
        if not pool.make_room(
            count, math.inf if sequence.followers else entry.priority, sequence.recomputes_evicted_prefix
        ):
            self._retention.update_priorities(pool, sequence, sequence.last_snapshot_len)
            return
        entry.ring_pages = pool.allocate(count)
        plan.page_copies_after.extend(zip(sequence.page_table[:count], entry.ring_pages, strict=True))
        self._new_snapshots.append(entry)

    def finish_step(self, stepped: list[Sequence]) -> None:
        """Ends a plan. Later plans may read what it writes."""
        for sequence in stepped:
            self._cache_pages(sequence)
        for entry in self._new_snapshots:
            if any(prefix not in self.pool.snapshots_by_hash for prefix in entry.prefix_hashes):
                self.pool.index_snapshot(entry)
                self.pool.eviction_queue.push(entry)
            self.pool.release(entry.ring_pages)
        self._new_snapshots = []
        self.unpin_snapshots()

    def free(self, sequence: Sequence) -> None:
        """Leaves its tokens in the cache. Its rings become a snapshot as they are."""
        if self.prefix_match_unit:
            self._cache_pages(sequence)
            self._create_cache_entries(sequence)
        self.pool.release(reversed(sequence.page_table))
        sequence.page_table = []

    def discard(self, sequence: Sequence) -> None:
        """Releases its pages, and takes all that its request has computed out of the cache."""
        pool = self.pool
        if self.prefix_match_unit:
            own = set(sequence.page_table)
            for prefix in sequence.unit_hashes[
                sequence.num_cached_tokens // self.prefix_match_unit : sequence.num_indexed_units
            ]:
                for entry in list(pool.snapshots_by_hash.get(prefix, ())):
                    pool.evict_snapshot(entry)
                for page in list(pool.pages_by_hash.get(prefix, ())):
                    if page in own or sequence.epoch:  # A preemption has left its earlier pages in the cache.
                        pool.evict(page)
            sequence.num_indexed_units = min(
                sequence.num_indexed_units, sequence.num_cached_tokens // self.prefix_match_unit
            )
            sequence.rings_complete = False
            self._create_cache_entries(sequence)
        pool.release(reversed(sequence.page_table))
        sequence.page_table = []

    def _record_hit(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Records a hit, in the sequence and in the cache."""
        origin = None
        if hit.num_tokens and self.keeps_snapshots:
            origin = self._get_snapshot(sequence, hit.num_tokens)
        if sequence.prompt.num_cached_tokens is None:
            sequence.prompt.num_cached_tokens = hit.num_tokens
            if origin is not None and hit.num_tokens < self.count_reusable_units(sequence) * self.prefix_match_unit:
                record_continuation(origin, sequence.unit_hashes[hit.num_tokens // self.prefix_match_unit])
        sequence.num_scheduled_tokens = max(hit.num_tokens - self.bounded_replay_len, 0)
        sequence.prefill_end = sequence.num_tokens
        sequence.prefix_hit_len = hit.num_tokens
        sequence.last_snapshot_len = hit.num_tokens
        sequence.rings_complete = True
        # A turn often parts from the reply before it, soon after an anchor. No later request will part there.
        follows_anchor = (
            origin is not None and origin.is_anchor and hit.num_matched_tokens - hit.num_tokens < self.snapshot_interval
        )
        sequence.fork_points = {hit.num_matched_tokens: not follows_anchor}

        eviction = self._find_eviction_record(sequence, hit)
        sequence.recomputes_evicted_prefix = eviction is not None
        sequence.backdated_to = eviction.last_used if eviction and eviction.is_thrashing else None
        if origin is not None:
            self._retention.update_priorities(self.pool, sequence, hit.num_tokens)

    def _find_eviction_record(self, sequence: Sequence, hit: PrefixHit) -> EvictionRecord | None:
        """Returns the record of the first page that a new sequence lacks, if eviction has cost it most of its hit."""
        if not self.prefix_match_unit or sequence.epoch or 2 * hit.num_tokens > sequence.num_tokens:
            return None
        page_end = (hit.num_matched_tokens // self.layout.block_size + 1) * self.layout.block_size
        if page_end > self.count_reusable_units(sequence) * self.prefix_match_unit:
            return None
        return self.pool.eviction_queue.eviction_history.get(self._get_prefix_hash(sequence, page_end))

    def _evict_page(self, page: int) -> None:
        entry = self.pool.entry_by_page.get(page)
        if entry is not None and page in entry.ring_pages:
            self.pool.evict_snapshot(entry)
        else:
            self.pool.evict(page)

    def _create_cache_entries(self, sequence: Sequence) -> None:
        """Makes cache entries of what a sequence leaves behind."""
        rings = self._build_snapshot_entry(sequence) if self.keeps_snapshots and sequence.rings_complete else None
        if rings is not None:
            rings.ring_pages = sequence.page_table[: self.layout.num_ring_pages]
            self.pool.index_snapshot(rings)
            self.pool.eviction_queue.push(rings)
        self._retention.assign_pages(self.pool, sequence)

    def _build_snapshot_entry(self, sequence: Sequence) -> CacheEntry | None:
        """Returns an entry for the committed prefixes to which its rings can rewind, unless all have a snapshot."""
        shortest = max(sequence.num_scheduled_tokens - self.layout.max_rewind, sequence.prefix_hit_len, 1)
        units = self._count_computed_units(sequence)
        prefixes = list(sequence.unit_hashes[(shortest - 1) // self.prefix_match_unit : units])
        return (
            CacheEntry(prefix_hashes=prefixes)
            if any(prefix not in self.pool.snapshots_by_hash for prefix in prefixes)
            else None
        )

    def _count_computed_units(self, sequence: Sequence) -> int:
        """Returns the number of units that are both committed and computed.

        The newest token of a reply does not count: if its masks are late, it is run again and rewrites its page.
        """
        sequence.update_unit_hashes(self.prefix_match_unit)
        settled = max(sequence.num_tokens - 1, sequence.prompt_len)
        return min(sequence.num_scheduled_tokens, settled) // self.prefix_match_unit

    def _cache_pages(self, sequence: Sequence) -> None:
        """Indexes the units that are both committed and computed."""
        if not self.prefix_match_unit:
            return
        for index in range(sequence.num_indexed_units, self._count_computed_units(sequence)):
            end = (index + 1) * self.prefix_match_unit
            self.pool.index_page(sequence.unit_hashes[index], sequence.page_table[self.layout.num_pages_for(end) - 1])
            sequence.num_indexed_units = index + 1
            if end > sequence.prefix_hit_len:
                self.pool.eviction_queue.now += self.prefix_match_unit

    def _get_prefix_hash(self, sequence: Sequence, length: int) -> bytes:
        return sequence.unit_hashes[length // self.prefix_match_unit - 1]

    def _get_snapshot(self, sequence: Sequence, length: int) -> CacheEntry:
        return self.pool.snapshots_by_hash[self._get_prefix_hash(sequence, length)][0]
