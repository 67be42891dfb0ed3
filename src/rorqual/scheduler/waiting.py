"""The queue of waiting sequences. Each step looks at a waiter in constant time, however long its prompt is."""

import sys
from bisect import bisect_left, insort
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from rorqual.scheduler.kv_cache_manager import KVCacheManager, PrefixHit
from rorqual.scheduler.sequence import Sequence

MAX_ADMISSION_CANDIDATES = 256  # Waiters that fit and may overtake one another.
_MAX_SCANNED_SEQS = 4096  # Waiters among which a step looks for those. It bounds a step's work under any queue.

by_arrival = attrgetter("arrival_order")


class WaitingQueue:
    """Keeps an estimate of each waiter's hit and of the pages that it needs, which only admissions can improve.

    A waiter that starts like a prompt still in prefill, as with n > 1 or a shared document, follows that *leader*: it
    waits for the common part and takes it as a hit. `decoder_reach` is as in `Scheduler`.
    """

    def __init__(self, allocator: KVCacheManager, decoder_reach: int) -> None:
        self.sequences: list[Sequence] = []  # By arrival.
        self._kv_cache_manager = allocator
        self._decoder_reach = decoder_reach

    def add(self, sequence: Sequence, prefilling: list[Sequence]) -> None:
        insort(self.sequences, sequence, key=by_arrival)
        self._kv_cache_manager.touch(self.refresh_estimates(sequence), awaited=True)
        self.try_follow_leader(sequence, prefilling)

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[bisect_left(self.sequences, sequence.arrival_order, key=by_arrival)]
        if sequence.leader:
            followers = sequence.leader.followers
            del followers[sequence.awaited_len][sequence]
            if not followers[sequence.awaited_len]:
                del followers[sequence.awaited_len]
        sequence.leader = None
        sequence.deferred_since_step = None
        sequence.displaced_since_step = None

    def find_fitting(self, pages: int, with_paused: bool = False) -> list[Sequence]:
        """Returns the first waiters that have no leader and are expected to fit in so many pages."""
        scanned = islice(self.sequences, _MAX_SCANNED_SEQS)
        fitting = (each for each in scanned if each.num_pages_needed <= pages and (with_paused or not each.is_paused))
        return list(islice(fitting, MAX_ADMISSION_CANDIDATES))

    def find_oldest_unblocked(self) -> Sequence | None:
        """Returns the oldest waiter that waits for neither a leader nor its grammar."""
        return next(
            (each for each in islice(self.sequences, _MAX_SCANNED_SEQS) if not (each.leader or each.is_paused)), None
        )

    def refresh_estimates(self, sequence: Sequence) -> PrefixHit:
        """Makes its estimates exact, in time that grows with its hit."""
        hit = self._kv_cache_manager.find_longest_hit(sequence)
        need = self._kv_cache_manager.compute_page_demand(sequence, hit)
        sequence.expected_hit_len = hit.num_tokens
        sequence.num_pages_needed = need.num_pages
        sequence.first_unshared_hash = self._get_hash_after(sequence, need.num_shared_tokens)
        return hit

    def pin_hits(self) -> None:
        """Keeps the snapshots that the next waiters will start from out of this plan's reach."""
        unit = self._kv_cache_manager.prefix_match_unit
        waiters = islice(self.sequences, MAX_ADMISSION_CANDIDATES)
        by_hit = {
            each.unit_hashes[each.expected_hit_len // unit - 1]: each for each in waiters if each.expected_hit_len
        }
        for sequence in by_hit.values():
            self._kv_cache_manager.pin_snapshot(sequence, sequence.expected_hit_len)

    def try_follow_leader(self, sequence: Sequence, prefilling: Iterable[Sequence]) -> bool:
        """Gives a waiter a leader, if waiting for one would lengthen its hit. Returns whether it has one."""
        allocator = self._kv_cache_manager
        units = allocator.count_reusable_units(sequence)
        first = sequence.expected_hit_len // allocator.prefix_match_unit if units else 0
        if first >= units:
            return False
        for leader in prefilling:
            if len(leader.unit_hashes) <= first or leader.unit_hashes[first] != sequence.unit_hashes[first]:
                continue
            # Followers mostly part from their leader at one place, such as a document's end.
            guess = next(reversed(leader.followers), 0) // allocator.prefix_match_unit
            common = sequence.count_common_units(leader, units, guess) * allocator.prefix_match_unit
            if common > max(allocator.bounded_replay_len, leader.prefix_hit_len) and self._request_prefix(
                leader, common
            ):
                sequence.leader = leader
                sequence.awaited_len = common
                sequence.num_pages_needed = sys.maxsize
                leader.followers.setdefault(common, {})[sequence] = None
                return True
        return False

    def update_after_admissions(self, admitted: list[Sequence], prefilling: list[Sequence]) -> None:
        """Updates the waiters that share more with these newly admitted sequences than with any before."""
        if not (admitted and self.sequences and self._kv_cache_manager.prefix_match_unit):
            return
        sharers: dict[bytes | None, Sequence] = {}
        for sequence in {each.prompt: each for each in admitted}.values():
            sharers.update(dict.fromkeys(sequence.unit_hashes, sequence))
        for waiter in islice(self.sequences, _MAX_SCANNED_SEQS):
            sharer = sharers.get(waiter.first_unshared_hash)
            if sharer is None or waiter.leader or self.try_follow_leader(waiter, prefilling):
                continue
            common = (
                waiter.count_common_units(sharer, self._kv_cache_manager.count_reusable_units(waiter))
                * self._kv_cache_manager.prefix_match_unit
            )
            self._assume_hit(waiter, min(common, sharer.prefix_hit_len))
            waiter.first_unshared_hash = self._get_hash_after(waiter, common)

    def release_followers(self, leader: Sequence, prefilling: list[Sequence]) -> None:
        """Frees the followers whose common part is in the cache, or all of them if their leader has lost its row."""
        for length in list(leader.followers):
            restored = self._is_prefix_ready(leader, length)
            if leader.seq_idx >= 0 and not restored:
                continue
            for follower in leader.followers.pop(length):
                follower.leader = None
                self._assume_hit(follower, length if restored else follower.expected_hit_len)
                self.try_follow_leader(follower, prefilling)

    def _request_prefix(self, leader: Sequence, length: int) -> bool:
        """Returns whether a hit of this length is still to come from a leader, and asks it for the snapshot."""
        if not self._kv_cache_manager.keeps_snapshots:
            return leader.num_scheduled_tokens < length
        rewind = self._kv_cache_manager.layout.max_rewind
        asked = length in leader.fork_points and leader.num_scheduled_tokens < length
        if not asked and length >= leader.prefill_end - rewind:
            return True  # The snapshot at the end of its prompt will do.
        # Its decoder must have skipped nothing that the snapshot needs.
        if asked or length > leader.num_scheduled_tokens + (
            0 if leader.rings_complete else self._decoder_reach + rewind
        ):
            leader.fork_points[length] = True
            return True
        return False

    def _is_prefix_ready(self, leader: Sequence, length: int) -> bool:
        has_own_stop = length in leader.fork_points or not self._kv_cache_manager.keeps_snapshots
        return leader.num_scheduled_tokens >= (length if has_own_stop else leader.prefill_end)

    def _assume_hit(self, sequence: Sequence, hit: int) -> None:
        """Assumes that it will hit at least so many tokens, and that running sequences hold the pages of those.

        The rest of a longer hit is not assumed to be held. If it were, every request with the same system prompt would
        make the waiter seem to fit, so it would be looked up again and never be seen as displaced.
        """
        layout = self._kv_cache_manager.layout
        sequence.expected_hit_len = max(sequence.expected_hit_len, hit)
        unshared_pages = layout.num_pages_for(sequence.num_tokens) - hit // layout.block_size
        sequence.num_pages_needed = min(sequence.num_pages_needed, unshared_pages)

    def _get_hash_after(self, sequence: Sequence, length: int) -> bytes | None:
        units = self._kv_cache_manager.count_reusable_units(sequence)
        return (
            sequence.unit_hashes[length // self._kv_cache_manager.prefix_match_unit]
            if length < units * self._kv_cache_manager.prefix_match_unit
            else None
        )
