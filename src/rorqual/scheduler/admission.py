"""Decides which waiters may enter the cache now, where simply fitting would be unfair or wasteful."""

from collections.abc import Callable

from rorqual.scheduler.kv_cache_manager import Allocator
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.waiting import WaitingQueue, by_arrival

OVERTAKING_STEPS = 256  # The longest that younger sequences may keep a waiter out of the cache.
_DEFERRING_STEPS = 32  # The longest that the oldest waiter lets hits go first.
# A sequence is brief if its own tokens can fill at most this share of the pages that its rings take. What it leaves in
# the cache is then worth less than this.
_BRIEF_SHARE = 1 / 8


class AdmissionPolicy:
    """`running` is the scheduler's own list, by arrival. `step` is always the number of steps planned so far."""

    def __init__(self, allocator: Allocator, queue: WaitingQueue, running: list[Sequence]) -> None:
        self._allocator = allocator
        self._queue = queue
        self._running = running
        self._brief: set[Sequence] = set()  # Of those that run.

    def limit_overtaking(self, step: int, preempt: Callable[[Sequence], None]) -> Sequence | None:
        """Returns the oldest waiter if it is *displaced*: it would fit but for younger sequences.

        In the end this preempts them. Until it is displaced, a waiter that does not fit holds nobody back.
        """
        waiter = self._queue.oldest_unhindered()
        pool = self._allocator.pool
        running = self._running
        if waiter is None or (waiter.displaced_since is None and waiter.pages_needed <= pool.available):
            return None
        overdue = waiter.displaced_since is not None and step - waiter.displaced_since >= OVERTAKING_STEPS
        if overdue:
            self._queue.look_up(waiter)
        # Shared pages are counted once for each holder, which can only postpone this until more have finished.
        older_pages = sum(len(sequence.pages) for sequence in running if sequence.arrival < waiter.arrival)
        if waiter.pages_needed > pool.available and older_pages + waiter.pages_needed > pool.size:
            waiter.displaced_since = None
            return None
        if waiter.displaced_since is None:
            waiter.displaced_since = step
        while overdue and waiter.pages_needed > pool.available:
            if not running or running[-1].arrival < waiter.arrival:
                break
            preempt(running[-1])
            self._queue.look_up(waiter)
        if not running:
            self._allocator.unpin()
        return waiter

    def room_beside(self, displaced: Sequence | None) -> int:
        """Returns the pages that another waiter may take while a displaced one waits for its own."""
        available = self._allocator.pool.available
        if displaced is None or displaced.row >= 0 or displaced.leader:
            return available
        missing = displaced.pages_needed - available
        if missing <= 0:
            return -missing
        # A sequence that is small beside those that keep it out hardly delays it, and is preempted if it does.
        younger = (len(sequence.pages) for sequence in self._running if sequence.arrival > displaced.arrival)
        return min(min(missing, max(younger, default=0)) // 4, available)

    def oldest_prompt(self, candidates: list[Sequence], step: int) -> Sequence:
        """Returns the prompt that gets the first half of the budget. A leader is as old as its oldest follower."""
        oldest: Sequence = min(candidates, key=by_arrival)
        waiting = self._queue.sequences
        if waiting and waiting[0].arrival < oldest.arrival and waiting[0].leader:
            return waiting[0].leader
        if oldest.row >= 0 or _is_mostly_cached(oldest) or oldest.pages_needed <= self._allocator.pool.free:
            return oldest
        # Admitting it could evict the prefix of another waiter, which would evict the next one's in turn.
        hits = [sequence for sequence in candidates if sequence.row < 0 and _is_mostly_cached(sequence)]
        if hits and oldest.deferred_since is None:
            oldest.deferred_since = step
        if hits and step - (oldest.deferred_since or 0) < _DEFERRING_STEPS:
            prefilling = [sequence for sequence in candidates if sequence.row >= 0]
            return min(hits + prefilling, key=by_arrival)
        return oldest

    def holds_back(self, waiter: Sequence) -> bool:
        """Returns whether a brief waiter must wait for the pages of other brief sequences, which end soon.

        Once their rings fill half of the cache, more may evict only what is worth as little as they are. Otherwise one
        burst of them would erase every long prefix.
        """
        pool = self._allocator.pool
        if 2 * len(self._brief) * self._allocator.layout.state_pages < pool.size or not self._is_brief(waiter):
            return False
        # The margin lets each of them grow by a page.
        has_room = pool.make_room(waiter.pages_needed + len(self._brief), pool.queue.priority(_BRIEF_SHARE))
        has_valuable_prefix = pool.free < pool.available
        return has_valuable_prefix and not has_room

    def note_admission(self, sequence: Sequence) -> None:
        if self._is_brief(sequence):
            self._brief.add(sequence)

    def note_exit(self, sequence: Sequence) -> None:
        self._brief.discard(sequence)

    def _is_brief(self, waiter: Sequence) -> bool:
        layout = self._allocator.layout
        most_pages = waiter.pages_needed + layout.pages_for(waiter.limit) - layout.pages_for(waiter.length)
        return self._allocator.keeps_snapshots and most_pages <= (1 + _BRIEF_SHARE) * layout.state_pages


def _is_mostly_cached(waiter: Sequence) -> bool:
    return 2 * waiter.expected_hit > waiter.length
