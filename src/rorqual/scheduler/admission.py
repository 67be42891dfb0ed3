"""Decides which waiting sequences may be admitted, in the cases where admitting whatever fits is unfair or wasteful.

A sequence that fits normally overtakes an older one that does not. There are three exceptions:

- The oldest waiting sequence is *displaced* if it would fit but for younger running sequences. Further admissions are
  then limited, and in the end those younger sequences are preempted, so that a large request cannot starve.
- The oldest waiting sequence is *deferred* for a few steps if admitting it could evict the prefixes of other waiting
  sequences, which are admitted first.
- A *short* sequence needs little memory besides its rings. A burst of them is throttled, so that their rings do not
  evict valuable prefixes.
"""

from collections.abc import Callable

from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.waiting import WaitingQueue, by_arrival

# After a sequence has been displaced for this many steps, younger sequences are preempted until it fits.
MAX_OVERTAKING_STEPS = 256
# The oldest waiting sequence is deferred for at most this many steps.
_MAX_DEFERRAL_STEPS = 32
# A sequence is short if its own token pages can number at most this fraction of its ring pages. The value of the cache
# entry that it leaves behind is then less than this fraction too.
_SHORT_SEQ_FRACTION = 1 / 8
# A sequence may still overtake a displaced sequence if it is this many times smaller than both the number of pages that
# the displaced sequence lacks and the largest younger running sequence.
_SMALL_OVERTAKER_RATIO = 4


class AdmissionPolicy:
    """Applies the rules of this module for the scheduler.

    `running` is the scheduler's own list, in order of arrival. A `step` argument counts the steps scheduled so far.
    """

    def __init__(self, kv_cache_manager: KVCacheManager, waiting_queue: WaitingQueue, running: list[Sequence]) -> None:
        self._kv_cache_manager = kv_cache_manager
        self._cache_config = kv_cache_manager.config
        self._waiting_queue = waiting_queue
        self._running = running
        self._running_short_seqs: set[Sequence] = set()

    def limit_overtaking(self, step: int, preempt: Callable[[Sequence], None]) -> Sequence | None:
        """Returns the oldest waiting sequence if it is displaced, and preempts for it if it has waited too long.

        Until it is displaced, a sequence that does not fit holds back no other.
        """
        pool = self._kv_cache_manager.pool
        running = self._running
        seq = self._waiting_queue.find_oldest_unblocked()
        if seq is None:
            return None
        if seq.displaced_since_step is None and seq.num_pages_needed <= pool.num_available_pages:
            return None

        is_overdue = seq.displaced_since_step is not None and step - seq.displaced_since_step >= MAX_OVERTAKING_STEPS
        if is_overdue:
            self._waiting_queue.refresh_estimates(seq)

        # A shared page is counted once for each sequence that holds it. At worst, that delays the displacement until
        # more of the older sequences have finished.
        num_older_pages = sum(len(other.page_table) for other in running if other.arrival_order < seq.arrival_order)
        fits_now = seq.num_pages_needed <= pool.num_available_pages
        fits_beside_older_seqs = num_older_pages + seq.num_pages_needed <= pool.num_pages
        if not fits_now and not fits_beside_older_seqs:
            seq.displaced_since_step = None
            return None
        if seq.displaced_since_step is None:
            seq.displaced_since_step = step

        while is_overdue and seq.num_pages_needed > pool.num_available_pages:
            if not running or running[-1].arrival_order < seq.arrival_order:
                break
            preempt(running[-1])
            self._waiting_queue.refresh_estimates(seq)
        if not running:  # Only pinned pages could still keep the sequence from fitting.
            self._kv_cache_manager.unpin_snapshots()
        return seq

    def count_admissible_pages(self, displaced: Sequence | None) -> int:
        """Returns the number of pages that another sequence may take while `displaced`, if any, waits for its own."""
        num_available_pages = self._kv_cache_manager.pool.num_available_pages
        if displaced is None or displaced.is_running or displaced.leader:
            return num_available_pages
        if displaced.num_pages_needed <= num_available_pages:
            return num_available_pages - displaced.num_pages_needed

        # A sequence hardly delays the displaced one if it is small, compared both with the missing pages and with the
        # largest younger sequence. If it does delay it, it is preempted.
        num_missing_pages = displaced.num_pages_needed - num_available_pages
        younger_seqs = (seq for seq in self._running if seq.arrival_order > displaced.arrival_order)
        max_younger_pages = max((len(seq.page_table) for seq in younger_seqs), default=0)
        max_overtaker_pages = min(num_missing_pages, max_younger_pages) // _SMALL_OVERTAKER_RATIO
        return min(max_overtaker_pages, num_available_pages)

    def select_priority_prompt(self, candidates: list[Sequence], step: int) -> Sequence:
        """Returns the sequence that gets the first half of the prefill budget, which is normally the oldest.

        `candidates` are the running sequences still in prefill, and the waiting ones that fit. A leader counts as being
        as old as its oldest follower.
        """
        oldest: Sequence = min(candidates, key=by_arrival)
        waiting = self._waiting_queue.sequences
        if waiting and waiting[0].arrival_order < oldest.arrival_order and waiting[0].leader:
            return waiting[0].leader
        fits_without_eviction = oldest.num_pages_needed <= self._kv_cache_manager.pool.num_free_pages
        if oldest.is_running or fits_without_eviction or _is_mostly_cached(oldest):
            return oldest

        # Admitting the oldest sequence could evict another waiting sequence's prefix, and recomputing that prefix would
        # in turn evict a third sequence's. The sequences that are mostly cached therefore go first.
        mostly_cached = [seq for seq in candidates if not seq.is_running and _is_mostly_cached(seq)]
        if not mostly_cached:
            return oldest
        if oldest.deferred_since_step is None:
            oldest.deferred_since_step = step
        if step - oldest.deferred_since_step >= _MAX_DEFERRAL_STEPS:
            return oldest
        prefilling = [seq for seq in candidates if seq.is_running]
        return min(mostly_cached + prefilling, key=by_arrival)

    def should_delay_short_seq(self, seq: Sequence) -> bool:
        """Returns whether a sequence is short and must wait for the pages of other short ones, which will end soon.

        Once the rings of short sequences fill half of the cache, a further short sequence may evict only entries whose
        value is as low as its own entry's will be. Otherwise one burst would evict every long prefix. As a side effect,
        this call evicts such low-value entries to make room.
        """
        pool = self._kv_cache_manager.pool
        num_short_seqs = len(self._running_short_seqs)
        num_short_ring_pages = num_short_seqs * self._cache_config.layout.num_ring_pages
        if 2 * num_short_ring_pages < pool.num_pages or not self._is_short(seq):
            return False

        # The extra pages let each running short sequence grow by one.
        priority_limit = pool.eviction_queue.compute_priority(_SHORT_SEQ_FRACTION)
        has_room = pool.make_room(seq.num_pages_needed + num_short_seqs, priority_limit)
        has_valuable_prefix = pool.num_free_pages < pool.num_available_pages
        return has_valuable_prefix and not has_room

    def record_admission(self, seq: Sequence) -> None:
        if self._is_short(seq):
            self._running_short_seqs.add(seq)

    def record_exit(self, seq: Sequence) -> None:
        """Records that a sequence has stopped running, because it has finished or been preempted."""
        self._running_short_seqs.discard(seq)

    def _is_short(self, seq: Sequence) -> bool:
        if not self._cache_config.keeps_snapshots:
            return False
        layout = self._cache_config.layout
        max_output_pages = layout.num_pages_for(seq.max_computed_len) - layout.num_pages_for(seq.num_tokens)
        return seq.num_pages_needed + max_output_pages <= (1 + _SHORT_SEQ_FRACTION) * layout.num_ring_pages


def _is_mostly_cached(seq: Sequence) -> bool:
    return 2 * seq.expected_hit_len > seq.num_tokens
