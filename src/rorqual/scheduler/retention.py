"""Decides what each snapshot along a sequence is worth, and which pages are evicted with it.

An *anchor* is a snapshot from which requests are expected to resume: the end of the prompt, the end of the reply, or
a fork, where several requests have parted. It is worth the tokens back to the anchor before it, for the memory that
they and it take. So a long document is worth nearly 1, and a request of 40 tokens a few thousandths.

Other snapshots only help a request that branches off at a new place. One for each interval keeps a small value, and
the rest, such as those of a conversation's earlier turns, have none.
"""

import sys
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.scheduler.eviction import CacheEntry
from rorqual.scheduler.page_pool import PagePool
from rorqual.scheduler.sequence import Sequence

# Of an anchor's value. Filling the whole cache ages a document by a factor of 4, so these still go before it does.
_INTERIOR_VALUE_FRACTION = 1 / 32
# A prompt that adds less than this share to a prefix may be one question of several, so it supersedes no anchor.
_SMALL_ADDITION_FRACTION = 1 / 100
_POPULAR_FORK_CONTINUATIONS = 3  # A fork with this many continuations is not superseded.


class SnapshotValue(NamedTuple):
    entry: CacheEntry
    prefix_len: int  # The tokens that it restores.
    value: float
    is_anchor: bool


def record_continuation(entry: CacheEntry, next_hash: bytes) -> None:
    """Notes the unit with which a request has gone on from a snapshot."""
    if next_hash not in entry.continuations and len(entry.continuations) < _POPULAR_FORK_CONTINUATIONS:
        entry.continuations += (next_hash,)
        entry.is_fork |= len(entry.continuations) > 1


@dataclass(frozen=True)
class RetentionPolicy:
    """The fields are those of the `Allocator`."""

    layout: KVCacheLayout
    unit: int
    interval: int
    replay: int
    keeps_snapshots: bool

    def assign_pages(self, pool: PagePool, sequence: Sequence) -> None:
        """Makes each page that a sequence has published part of the longest-lived entry that needs it."""
        block_size = self.layout.block_size
        length = sequence.num_indexed_units * self.unit
        valuations = self.update_priorities(pool, sequence, length, leaving=True) if self.keeps_snapshots else []

        # Pages beyond the last snapshot restore nothing, unless the model needs no snapshots.
        tail = CacheEntry()
        tail_value = 0.0 if self.keeps_snapshots else self._compute_value(length - self.replay, length, ring_pages=0)
        pool.eviction_queue.update(tail, tail_value, sequence.backdated_to)
        owner = tail
        claims = []
        for start in reversed(range(0, length, block_size)):
            while valuations and valuations[-1].prefix_len > start:
                owner = max(valuations.pop().entry, owner, key=lambda entry: entry.priority)
            # If two sequences have computed the same tokens, only the first copy is kept.
            if copies := pool.pages_by_hash.get(sequence.unit_hashes[min(start + block_size, length) // self.unit - 1]):
                claims.append((copies[0], owner))
        for page, owner in reversed(claims):
            pool.assign_to_entry(page, owner)
        if not tail.token_pages:
            pool.eviction_queue.remove(tail)

    def update_priorities(
        self, pool: PagePool, sequence: Sequence, length: int, new: CacheEntry | None = None, leaving: bool = False
    ) -> list[SnapshotValue]:
        """Updates the priorities of the snapshots along its first `length` tokens, which a `new` one may end.

        Until it is `leaving`, it holds its token pages. Evicting an anchor of its prompt would then lose all those
        tokens and free only the rings, so the anchor is ranked by the tokens that it saves for its rings alone.
        """
        index = pool.snapshots_by_hash
        ends = compress(range(self.unit, length + 1, self.unit), map(index.__contains__, sequence.unit_hashes))
        snapshots: dict[CacheEntry, int] = {}
        for end in ends:
            entry = index[sequence.unit_hashes[end // self.unit - 1]][0]
            snapshots.pop(entry, None)
            snapshots[entry] = end
        if new is not None:
            snapshots[new] = length

        prompt_end = None
        prompt_units = (sequence.prompt_len - 1) // self.unit
        has_prompt = 0 < prompt_units <= length // self.unit
        if has_prompt:
            prefix = sequence.unit_hashes[prompt_units - 1]
            if prefix in index:
                prompt_end = index[prefix][0]
        valuations = self._compute_snapshot_values(sequence, snapshots, prompt_end)
        for entry, end, value, is_anchor in valuations:
            pages_held = is_anchor and has_prompt and end <= sequence.prompt_len and not leaving
            boost = 1 / (1 - value) if pages_held else 1.0  # This turns t / (t + rings) into t / rings.
            # Other sequences may have given it a higher priority. Only the end of its role or its boost lowers that.
            may_fall = (entry.is_anchor and not is_anchor) or (entry.is_boosted and leaving)
            if may_fall or pool.eviction_queue.compute_priority(value * boost, sequence.backdated_to) >= entry.priority:
                pool.eviction_queue.update(entry, value, sequence.backdated_to, boost)
            entry.is_anchor = is_anchor
        return valuations

    def _compute_snapshot_values(
        self, sequence: Sequence, snapshots: dict[CacheEntry, int], prompt_end: CacheEntry | None
    ) -> list[SnapshotValue]:
        """Values the snapshots along a sequence, which map to their lengths in ascending order."""
        if not snapshots:
            return []
        # A conversation may fork in every turn, so it keeps two: the first is often a system prompt's.
        forks = [entry for entry in snapshots if entry.is_fork]
        anchors = {prompt_end, next(reversed(snapshots)), *forks[:1], *forks[-1:]}
        nearby = (1 - _SMALL_ADDITION_FRACTION) * sequence.prompt_len
        nearly_all = (1 - _SMALL_ADDITION_FRACTION) * sequence.num_tokens
        inherited = sequence.num_cached_tokens
        spared = {entry for entry, end in snapshots.items() if entry.is_anchor and nearby <= end <= inherited} - anchors
        anchors |= spared

        ring_pages = self.layout.num_ring_pages
        valuations = []
        last_anchor = 0
        last_valued = 0
        next_ends = [*snapshots.values(), sys.maxsize][1:]
        for (entry, end), next_end in zip(snapshots.items(), next_ends, strict=True):
            if entry in anchors:
                value = self._compute_value(end - last_anchor, end - last_anchor, ring_pages)
                # Beside spared anchors it saves little. It must outlast interior snapshots, but not a long reply's.
                if entry is prompt_end and any(snapshots[each] >= nearly_all for each in spared):
                    value = max(value, 2 * _INTERIOR_VALUE_FRACTION)
                last_anchor = end
            elif len(entry.continuations) == _POPULAR_FORK_CONTINUATIONS:
                continue  # Many requests use this fork, so it keeps its value and ages from their last use.
            elif next_end - last_valued > self.interval:
                span = min(end, self.interval)
                value = _INTERIOR_VALUE_FRACTION * self._compute_value(span, span, ring_pages)
            else:
                value = 0.0
            last_valued = end if value else last_valued
            valuations.append(SnapshotValue(entry=entry, prefix_len=end, value=value, is_anchor=entry in anchors))
        return valuations

    def _compute_value(self, saved_tokens: int, tokens: int, ring_pages: int) -> float:
        """Returns the tokens that an entry saves, over those that its token pages and ring pages could hold."""
        pages = self.layout.num_pages_for(tokens) - self.layout.num_ring_pages + ring_pages
        return saved_tokens / (pages * self.layout.block_size) if saved_tokens > 0 else 0.0
