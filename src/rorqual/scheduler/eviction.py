"""Orders the cached prefixes for eviction: the least valuable goes first, and value decays with age.

Time is counted in tokens that have entered the cache, so an idle server ages nothing, and runs are repeatable. All
values decay at the same rate. The order of two entries therefore never changes while neither is used, and a heap can
hold it.
"""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

# A backdated entry's value is multiplied by this. A conversation gains a little value with each turn, and that gain
# must not undo the backdating.
_BACKDATED_VALUE_FACTOR = 0.9
# An entry that a waiting sequence will hit is certain to be used, so its value is multiplied by this.
_WAITING_HIT_VALUE_FACTOR = 4
# The heap is rebuilt when its stale items outnumber its live ones by this many.
_MAX_EXCESS_STALE_ITEMS = 64


@dataclass(eq=False, slots=True)
class CacheEntry:
    """Cached pages that are valued and evicted together.

    An entry has a snapshot, if the cache keeps snapshots, and the token pages of its prefix that no more valuable entry
    needs. `retention.py` decides its value, and explains anchors and forks.
    """

    ring_pages: list[int] = field(default_factory=list)  # The pages of the snapshot.
    prefix_hashes: list[bytes] = field(default_factory=list)  # The prefixes that can resume from the snapshot.
    token_pages: dict[int, None] = field(default_factory=dict)  # An ordered set, from the first token to the last.
    # The number of tokens that the entry saves, divided by the number that its memory could hold. It is at most 1.
    value: float = 0.0
    last_used: int = 0  # The queue's time at the last use.
    priority: float = -math.inf  # The base-2 logarithm of the value, plus the time of the last use in half-lives.
    is_anchor: bool = False  # Requests are expected to resume from its snapshot.
    is_fork: bool = False  # Requests have diverged at its snapshot.
    continuations: tuple[bytes, ...] = ()  # The hashes of the first few different units that have followed it.
    is_boosted: bool = False  # The priority is raised because a running sequence holds the entry's token pages.
    is_thrashing: bool = False  # The priority is backdated. See `EvictionRecord`.


class EvictionRecord(NamedTuple):
    """The record of an evicted page, which the cache keeps in order to detect thrashing.

    If conversations take turns and do not all fit, the oldest one is always the next to be needed, so evicting it makes
    every turn miss. The sign of this is a prefix that misses because it was evicted to recompute another miss. Such a
    prefix is *backdated*: it is cached again with its earlier time of use. The few conversations that do not fit then
    evict one another, and the rest stay cached.
    """

    last_used: int
    is_thrashing: bool  # The page was evicted to recompute an evicted prefix, or its entry was already backdated.


class EvictionQueue:
    """A priority queue of cache entries, with a history of the last `max_history_len` evicted pages.

    An entry's value halves whenever `half_life` tokens enter the cache without it being used.
    """

    def __init__(self, half_life: float, max_history_len: int) -> None:
        self.now = 0  # The number of tokens that have entered the cache. The KV cache manager advances it.
        # The key is the hash of the evicted page's last unit.
        self.eviction_history: OrderedDict[bytes, EvictionRecord] = OrderedDict()
        self._half_life = half_life
        self._max_history_len = max_history_len
        # A heap cannot update or remove an item. Each push therefore gets a new ticket, and an item is stale unless it
        # has its entry's current ticket. Tickets also break ties, in the order of the pushes.
        self._heap: list[tuple[float, int, CacheEntry]] = []
        self._tickets: dict[CacheEntry, int] = {}
        self._ticket_counter = count()

    def compute_priority(self, value: float, backdated_to: int | None = None) -> float:
        """Returns the priority of an entry that is used now, or is treated as if last used at `backdated_to`."""
        if value <= 0:
            return -math.inf
        if backdated_to is None:
            return math.log2(value) + self.now / self._half_life
        return math.log2(value * _BACKDATED_VALUE_FACTOR) + backdated_to / self._half_life

    def update(self, entry: CacheEntry, value: float, backdated_to: int | None = None, boost: float = 1.0) -> None:
        """Sets the value of an entry that has just been used, and queues it.

        `boost` multiplies the value until the entry is next used.
        """
        entry.value = value
        entry.last_used = self.now
        entry.is_thrashing = backdated_to is not None
        entry.is_boosted = boost > 1
        entry.priority = self.compute_priority(value * boost, backdated_to)
        self.push(entry)

    def touch(self, entry: CacheEntry, for_waiting_seq: bool) -> None:
        """Marks an entry as used now, and keeps its value. Set `for_waiting_seq` if a waiting sequence will hit it."""
        entry.last_used = self.now
        entry.is_thrashing = False
        entry.is_boosted = False
        value = entry.value * _WAITING_HIT_VALUE_FACTOR if for_waiting_seq else entry.value
        entry.priority = self.compute_priority(value)
        self.push(entry)

    def push(self, entry: CacheEntry) -> None:
        """Queues an entry at its current priority, in place of any earlier position."""
        ticket = next(self._ticket_counter)
        self._tickets[entry] = ticket
        heapq.heappush(self._heap, (entry.priority, ticket, entry))
        if len(self._heap) > 2 * len(self._tickets) + _MAX_EXCESS_STALE_ITEMS:
            self._rebuild_heap()

    def remove(self, entry: CacheEntry) -> None:
        """Takes an entry out of the queue, if it is there."""
        self._tickets.pop(entry, None)

    def peek(self) -> CacheEntry | None:
        """Returns the next entry to evict, and leaves it in the queue."""
        while self._heap:
            _, ticket, entry = self._heap[0]
            if self._tickets.get(entry) == ticket:
                return entry
            heapq.heappop(self._heap)
        return None

    def record_eviction(self, prefix_hash: bytes, record: EvictionRecord) -> None:
        """Adds an evicted page to the history as its newest item, and drops the oldest if the history is full."""
        self.eviction_history.pop(prefix_hash, None)
        self.eviction_history[prefix_hash] = record
        if len(self.eviction_history) > self._max_history_len:
            self.eviction_history.popitem(last=False)

    def _rebuild_heap(self) -> None:
        self._heap = [(entry.priority, ticket, entry) for entry, ticket in self._tickets.items()]
        heapq.heapify(self._heap)
