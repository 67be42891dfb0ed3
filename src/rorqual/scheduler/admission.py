"""Decides which waiters may enter the cache now, where simply fitting would be unfair or wasteful."""

from collections.abc import Callable

from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.waiting import WaitingQueue, by_arrival

MAX_OVERTAKING_STEPS = 256  # The longest that younger sequences may keep a waiter out of the cache.
_MAX_DEFERRAL_STEPS = 32  # The longest that the oldest waiter lets hits go first.
# A sequence is brief if its own tokens can fill at most this share of the pages that its rings take. What it leaves in
# the cache is then worth less than this.
_SHORT_SEQ_FRACTION = 1 / 8


class AdmissionPolicy:
    """`running` is the scheduler's own list, by arrival. `step` is always the number of steps planned so far."""

    def __init__(self, allocator: KVCacheManager, queue: WaitingQueue, running: list[Sequence]) -> None:
        self._kv_cache_manager = allocator
        self._waiting_queue = queue
        self._running = running
        self._running_short_seqs: set[Sequence] = set()  # Of those that run.

    def limit_overtaking(self, step: int, preempt: Callable[[Sequence], None]) -> Sequence | None:
        """Returns the oldest waiter if it is *displaced*: it would fit but for younger sequences.

        In the end this preempts them. Until it is displaced, a waiter that does not fit holds nobody back.
        """
        waiter = self._waiting_queue.find_oldest_unblocked()
        pool = self._kv_cache_manager.pool
        running = self._running
        if waiter is None or (
            waiter.displaced_since_step is None and waiter.num_pages_needed <= pool.num_available_pages
        ):
            return None
        overdue = waiter.displaced_since_step is not None and step - waiter.displaced_since_step >= MAX_OVERTAKING_STEPS
        if overdue:
            self._waiting_queue.refresh_estimates(waiter)
        # Shared pages are counted once for each holder, which can only postpone this until more have finished.
        older_pages = sum(
            len(sequence.page_table) for sequence in running if sequence.arrival_order < waiter.arrival_order
        )
        if (
            waiter.num_pages_needed > pool.num_available_pages
            and older_pages + waiter.num_pages_needed > pool.num_pages
        ):
            waiter.displaced_since_step = None
            return None
        if waiter.displaced_since_step is None:
            waiter.displaced_since_step = step
        while overdue and waiter.num_pages_needed > pool.num_available_pages:
            if not running or running[-1].arrival_order < waiter.arrival_order:
                break
            preempt(running[-1])
            self._waiting_queue.refresh_estimates(waiter)
        if not running:
            self._kv_cache_manager.unpin_snapshots()
        return waiter

    def count_admissible_pages(self, displaced: Sequence | None) -> int:
        """Returns the pages that another waiter may take while a displaced one waits for its own."""
        available = self._kv_cache_manager.pool.num_available_pages
        if displaced is None or displaced.seq_idx >= 0 or displaced.leader:
            return available
        missing = displaced.num_pages_needed - available
        if missing <= 0:
            return -missing
        # A sequence that is small beside those that keep it out hardly delays it, and is preempted if it does.
        younger = (
            len(sequence.page_table) for sequence in self._running if sequence.arrival_order > displaced.arrival_order
        )
        return min(min(missing, max(younger, default=0)) // 4, available)

    def select_priority_prompt(self, candidates: list[Sequence], step: int) -> Sequence:
        """Returns the prompt that gets the first half of the budget. A leader is as old as its oldest follower."""
        oldest: Sequence = min(candidates, key=by_arrival)
        waiting = self._waiting_queue.sequences
        if waiting and waiting[0].arrival_order < oldest.arrival_order and waiting[0].leader:
            return waiting[0].leader
        if (
            oldest.seq_idx >= 0
            or _is_mostly_cached(oldest)
            or oldest.num_pages_needed <= self._kv_cache_manager.pool.num_free_pages
        ):
            return oldest
        # Admitting it could evict the prefix of another waiter, which would evict the next one's in turn.
        hits = [sequence for sequence in candidates if sequence.seq_idx < 0 and _is_mostly_cached(sequence)]
        if hits and oldest.deferred_since_step is None:
            oldest.deferred_since_step = step
        if hits and step - (oldest.deferred_since_step or 0) < _MAX_DEFERRAL_STEPS:
            prefilling = [sequence for sequence in candidates if sequence.seq_idx >= 0]
            return min(hits + prefilling, key=by_arrival)
        return oldest

    def should_delay_short_seq(self, waiter: Sequence) -> bool:
        """Returns whether a brief waiter must wait for the pages of other brief sequences, which end soon.

        Once their rings fill half of the cache, more may evict only what is worth as little as they are. Otherwise one
        burst of them would erase every long prefix.
        """
        pool = self._kv_cache_manager.pool
        if 2 * len(
            self._running_short_seqs
        ) * self._kv_cache_manager.layout.num_ring_pages < pool.num_pages or not self._is_short(waiter):
            return False
        # The margin lets each of them grow by a page.
        has_room = pool.make_room(
            waiter.num_pages_needed + len(self._running_short_seqs),
            pool.eviction_queue.compute_priority(_SHORT_SEQ_FRACTION),
        )
        has_valuable_prefix = pool.num_free_pages < pool.num_available_pages
        return has_valuable_prefix and not has_room

    def record_admission(self, sequence: Sequence) -> None:
        if self._is_short(sequence):
            self._running_short_seqs.add(sequence)

    def record_exit(self, sequence: Sequence) -> None:
        self._running_short_seqs.discard(sequence)

    def _is_short(self, waiter: Sequence) -> bool:
        layout = self._kv_cache_manager.layout
        most_pages = (
            waiter.num_pages_needed
            + layout.num_pages_for(waiter.max_computed_len)
            - layout.num_pages_for(waiter.num_tokens)
        )
        return (
            self._kv_cache_manager.keeps_snapshots and most_pages <= (1 + _SHORT_SEQ_FRACTION) * layout.num_ring_pages
        )


def _is_mostly_cached(waiter: Sequence) -> bool:
    return 2 * waiter.expected_hit_len > waiter.num_tokens
