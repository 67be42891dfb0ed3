"""The queue of waiting sequences. Each step looks at a waiter in constant time, however long its prompt is."""

import sys
from bisect import bisect_left, insort
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from rorqual.scheduler.kv_cache_manager import Allocator, Hit
from rorqual.scheduler.sequence import Sequence

LOOKAHEAD = 256  # Waiters that fit and may overtake one another.
_SCANNED = 4096  # Waiters among which a step looks for those. It bounds a step's work under any queue.

by_arrival = attrgetter("arrival")


class WaitingQueue:
    """Keeps an estimate of each waiter's hit and of the pages that it needs, which only admissions can improve.

    A waiter that starts like a prompt still in prefill, as with n > 1 or a shared document, follows that *leader*: it
    waits for the common part and takes it as a hit. `decoder_reach` is as in `Scheduler`.
    """

    def __init__(self, allocator: Allocator, decoder_reach: int) -> None:
        self.sequences: list[Sequence] = []  # By arrival.
        self._allocator = allocator
        self._decoder_reach = decoder_reach

    def add(self, sequence: Sequence, prefilling: list[Sequence]) -> None:
        insort(self.sequences, sequence, key=by_arrival)
        self._allocator.touch(self.look_up(sequence), awaited=True)
        self.follow(sequence, prefilling)

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[bisect_left(self.sequences, sequence.arrival, key=by_arrival)]
        if sequence.leader:
            followers = sequence.leader.followers
            del followers[sequence.awaited_length][sequence]
            if not followers[sequence.awaited_length]:
                del followers[sequence.awaited_length]
        sequence.leader = None
        sequence.deferred_since = None
        sequence.displaced_since = None

    def fitting(self, pages: int, with_paused: bool = False) -> list[Sequence]:
        """Returns the first waiters that have no leader and are expected to fit in so many pages."""
        scanned = islice(self.sequences, _SCANNED)
        fitting = (each for each in scanned if each.pages_needed <= pages and (with_paused or not each.paused))
        return list(islice(fitting, LOOKAHEAD))

    def oldest_unhindered(self) -> Sequence | None:
        """Returns the oldest waiter that waits for neither a leader nor its grammar."""
        return next((each for each in islice(self.sequences, _SCANNED) if not (each.leader or each.paused)), None)

    def look_up(self, sequence: Sequence) -> Hit:
        """Makes its estimates exact, in time that grows with its hit."""
        hit = self._allocator.find(sequence)
        need = self._allocator.need(sequence, hit)
        sequence.expected_hit = hit.length
        sequence.pages_needed = need.pages
        sequence.first_unshared = self._hash_after(sequence, need.shared)
        return hit

    def pin_hits(self) -> None:
        """Keeps the snapshots that the next waiters will start from out of this plan's reach."""
        unit = self._allocator.unit
        waiters = islice(self.sequences, LOOKAHEAD)
        by_hit = {each.hashes[each.expected_hit // unit - 1]: each for each in waiters if each.expected_hit}
        for sequence in by_hit.values():
            self._allocator.pin(sequence, sequence.expected_hit)

    def follow(self, sequence: Sequence, prefilling: Iterable[Sequence]) -> bool:
        """Gives a waiter a leader, if waiting for one would lengthen its hit. Returns whether it has one."""
        allocator = self._allocator
        units = allocator.reusable_units(sequence)
        first = sequence.expected_hit // allocator.unit if units else 0
        if first >= units:
            return False
        for leader in prefilling:
            if len(leader.hashes) <= first or leader.hashes[first] != sequence.hashes[first]:
                continue
            # Followers mostly part from their leader at one place, such as a document's end.
            guess = next(reversed(leader.followers), 0) // allocator.unit
            common = sequence.common_units(leader, units, guess) * allocator.unit
            if common > max(allocator.replay, leader.hit) and self._will_restore(leader, common):
                sequence.leader = leader
                sequence.awaited_length = common
                sequence.pages_needed = sys.maxsize
                leader.followers.setdefault(common, {})[sequence] = None
                return True
        return False

    def notice(self, admitted: list[Sequence], prefilling: list[Sequence]) -> None:
        """Updates the waiters that share more with these newly admitted sequences than with any before."""
        if not (admitted and self.sequences and self._allocator.unit):
            return
        sharers: dict[bytes | None, Sequence] = {}
        for sequence in {each.prompt: each for each in admitted}.values():
            sharers.update(dict.fromkeys(sequence.hashes, sequence))
        for waiter in islice(self.sequences, _SCANNED):
            sharer = sharers.get(waiter.first_unshared)
            if sharer is None or waiter.leader or self.follow(waiter, prefilling):
                continue
            common = waiter.common_units(sharer, self._allocator.reusable_units(waiter)) * self._allocator.unit
            self._expect(waiter, min(common, sharer.hit))
            waiter.first_unshared = self._hash_after(waiter, common)

    def wake_followers(self, leader: Sequence, prefilling: list[Sequence]) -> None:
        """Frees the followers whose common part is in the cache, or all of them if their leader has lost its row."""
        for length in list(leader.followers):
            restored = self._has_restored(leader, length)
            if leader.row >= 0 and not restored:
                continue
            for follower in leader.followers.pop(length):
                follower.leader = None
                self._expect(follower, length if restored else follower.expected_hit)
                self.follow(follower, prefilling)

    def _will_restore(self, leader: Sequence, length: int) -> bool:
        """Returns whether a hit of this length is still to come from a leader, and asks it for the snapshot."""
        if not self._allocator.keeps_snapshots:
            return leader.scheduled < length
        rewind = self._allocator.layout.rewind
        asked = length in leader.branches and leader.scheduled < length
        if not asked and length >= leader.prefill_end - rewind:
            return True  # The snapshot at the end of its prompt will do.
        # Its decoder must have skipped nothing that the snapshot needs.
        if asked or length > leader.scheduled + (0 if leader.whole else self._decoder_reach + rewind):
            leader.branches[length] = True
            return True
        return False

    def _has_restored(self, leader: Sequence, length: int) -> bool:
        has_own_stop = length in leader.branches or not self._allocator.keeps_snapshots
        return leader.scheduled >= (length if has_own_stop else leader.prefill_end)

    def _expect(self, sequence: Sequence, hit: int) -> None:
        """Assumes that it will hit at least so many tokens, and that running sequences hold the pages of those.

        The rest of a longer hit is not assumed to be held. If it were, every request with the same system prompt would
        make the waiter seem to fit, so it would be looked up again and never be seen as displaced.
        """
        layout = self._allocator.layout
        sequence.expected_hit = max(sequence.expected_hit, hit)
        unshared_pages = layout.pages_for(sequence.length) - hit // layout.block_size
        sequence.pages_needed = min(sequence.pages_needed, unshared_pages)

    def _hash_after(self, sequence: Sequence, length: int) -> bytes | None:
        units = self._allocator.reusable_units(sequence)
        return sequence.hashes[length // self._allocator.unit] if length < units * self._allocator.unit else None
