"""The order in which cached prefixes are evicted: the least valuable first, with value decaying as they age.

Time is counted in tokens that have entered the cache, so an idle server ages nothing and every run is the same. All
values decay at one rate. The order of two entries therefore never changes while they wait, and a heap can hold it.
"""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

# Of a backdated entry's value. A conversation gains a little with each turn, which must not undo its backdating.
_BACKDATED_VALUE_FACTOR = 0.9
_AWAITED_VALUE_FACTOR = 4  # An entry that a waiting request will hit is certain to be used, so it counts for this many.


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A unit of eviction: a snapshot, if the model has them, and the token pages that nothing more valuable needs."""

    ring_pages: list[int] = field(default_factory=list)  # The snapshot.
    prefix_hashes: list[bytes] = field(default_factory=list)  # The hashes of the prefixes that the snapshot restores.
    token_pages: dict[int, None] = field(default_factory=dict)  # An ordered set, from the head to the tail.
    value: float = 0.0  # Tokens that it saves, over the tokens that its memory could hold. At most 1.
    last_used: int = 0
    priority: float = -math.inf  # The logarithm of the value, plus the time of use in half-lives.
    is_anchor: bool = False  # Requests are expected to resume from it. See `retention`.
    is_fork: bool = False  # Requests have parted here.
    continuations: tuple[bytes, ...] = ()  # The hashes of the first few different units that have followed it.
    is_boosted: bool = False  # Its priority is raised while a running sequence holds its token pages.
    is_thrashing: bool = False  # Its priority is backdated. See `Eviction`.


class EvictionRecord(NamedTuple):
    """What is remembered of an evicted page, in order to notice thrashing.

    If conversations take turns and do not all fit, evicting the oldest always evicts the next, and none ever hits. The
    sign is a prefix that misses because recomputing another miss has evicted it. Such a prefix is cached with the age
    that it had before, so the few that do not fit evict one another and the rest stay whole.
    """

    last_used: int
    is_thrashing: bool


class EvictionQueue:
    """A priority queue of cache entries. `half_life` is in tokens, and `history` is the evictions to remember."""

    def __init__(self, half_life: float, history: int) -> None:
        self.now = 0
        self.eviction_history: OrderedDict[bytes, EvictionRecord] = OrderedDict()  # By the hash of a page's last unit.
        self._half_life = half_life
        self._max_history_len = history
        # An item of the heap is void unless `_tickets` has its ticket. Tickets also break ties, oldest first.
        self._heap: list[tuple[float, int, CacheEntry]] = []
        self._tickets: dict[CacheEntry, int] = {}
        self._next_ticket = count()

    def compute_priority(self, value: float, backdated_to: int | None = None) -> float:
        """Returns the priority of an entry that is used now, or is treated as if last used at `backdated_to`."""
        if value <= 0:
            return -math.inf
        if backdated_to is None:
            return math.log2(value) + self.now / self._half_life
        return math.log2(value * _BACKDATED_VALUE_FACTOR) + backdated_to / self._half_life

    def update(self, entry: CacheEntry, value: float, backdated_to: int | None = None, boost: float = 1.0) -> None:
        """Queues an entry that has just been used. A `boost` multiplies its value until it is next used."""
        entry.value = value
        entry.last_used = self.now
        entry.is_thrashing = backdated_to is not None
        entry.is_boosted = boost > 1
        entry.priority = self.compute_priority(value * boost, backdated_to)
        self.push(entry)

    def touch(self, entry: CacheEntry, awaited: bool) -> None:
        """Counts an entry as used now, at the value that it has."""
        entry.last_used = self.now
        entry.is_thrashing = False
        entry.is_boosted = False
        entry.priority = self.compute_priority(entry.value * _AWAITED_VALUE_FACTOR if awaited else entry.value)
        self.push(entry)

    def push(self, entry: CacheEntry) -> None:
        ticket = next(self._next_ticket)
        self._tickets[entry] = ticket
        heapq.heappush(self._heap, (entry.priority, ticket, entry))
        if len(self._heap) > 2 * len(self._tickets) + 64:
            self._heap = [(each.priority, ticket, each) for each, ticket in self._tickets.items()]
            heapq.heapify(self._heap)

    def remove(self, entry: CacheEntry) -> None:
        self._tickets.pop(entry, None)

    def peek(self) -> CacheEntry | None:
        """Returns the next entry to evict, and leaves it in the queue."""
        while self._heap:
            _, ticket, entry = self._heap[0]
            if self._tickets.get(entry) == ticket:
                return entry
            heapq.heappop(self._heap)
        return None

    def record_eviction(self, prefix: bytes, eviction: EvictionRecord) -> None:
        self.eviction_history.pop(prefix, None)
        self.eviction_history[prefix] = eviction
        if len(self.eviction_history) > self._max_history_len:
            self.eviction_history.popitem(last=False)
