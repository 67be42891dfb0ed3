"""Decides what each snapshot along a sequence is worth, which sets the order of eviction.

An *anchor* is a snapshot from which requests are expected to resume: the end of the prompt, the end of the reply, or
a fork, where several requests have parted. It is worth the tokens back to the anchor before it, for the memory that
they and it take. So a long document is worth nearly 1, and a request of 40 tokens a few thousandths.

Other snapshots only help a request that branches off at a new place. One for each interval keeps a small value, and
the rest, such as those of a conversation's earlier turns, have none.
"""

import sys
from typing import NamedTuple

from rorqual.cache.layout import Layout
from rorqual.scheduler.eviction import CacheEntry

# Of an anchor's value. Filling the whole cache ages a document by a factor of 4, so these still go before it does.
_INTERIOR_SHARE = 1 / 32
# A request that adds less than this share to a prefix may be one question of several, so it supersedes no anchor.
_SMALL_ADDITION = 1 / 100
_POPULAR = 3  # A fork with this many continuations is not superseded.


class Valuation(NamedTuple):
    entry: CacheEntry
    length: int  # The tokens that it restores.
    value: float
    is_anchor: bool


def value_of(layout: Layout, saved_tokens: int, tokens: int, ring_pages: int) -> float:
    """Returns the tokens that an entry saves, over those that its token pages and ring pages could hold."""
    pages = layout.pages_for(tokens) - layout.state_pages + ring_pages
    return saved_tokens / (pages * layout.block_size) if saved_tokens > 0 else 0.0


def record_continuation(entry: CacheEntry, next_hash: bytes) -> None:
    """Notes the unit with which a request has gone on from a snapshot."""
    if next_hash not in entry.continuations and len(entry.continuations) < _POPULAR:
        entry.continuations += (next_hash,)
        entry.is_fork |= len(entry.continuations) > 1


def value_snapshots(
    snapshots: dict[CacheEntry, int],
    prompt_end: CacheEntry | None,
    *,
    inherited: int,
    length: int,
    layout: Layout,
    interval: int,
) -> list[Valuation]:
    """Values the snapshots along a sequence, which map to their lengths in ascending order.

    The sequence has `length` tokens, of which earlier requests had cached `inherited`.
    """
    if not snapshots:
        return []
    # A conversation may fork in every turn, so it keeps two: the first is often a system prompt's.
    forks = [entry for entry in snapshots if entry.is_fork]
    anchors = {prompt_end, next(reversed(snapshots)), *forks[:1], *forks[-1:]}
    nearby = (1 - _SMALL_ADDITION) * length
    spared = {entry for entry, end in snapshots.items() if entry.is_anchor and nearby <= end <= inherited} - anchors
    anchors |= spared

    valuations = []
    last_anchor = 0
    last_valued = 0
    next_ends = [*snapshots.values(), sys.maxsize][1:]
    for (entry, end), next_end in zip(snapshots.items(), next_ends, strict=True):
        if entry in anchors:
            value = value_of(layout, end - last_anchor, end - last_anchor, layout.state_pages)
            if entry is prompt_end and spared:  # It saves little beside them, but must outlast interior snapshots.
                value = max(value, 2 * _INTERIOR_SHARE)
            last_anchor = end
        elif len(entry.continuations) == _POPULAR:
            continue  # Many requests use this fork, so it keeps its value and ages from their last use.
        elif next_end - last_valued > interval:
            value = _INTERIOR_SHARE * value_of(layout, min(end, interval), min(end, interval), layout.state_pages)
        else:
            value = 0.0
        last_valued = end if value else last_valued
        valuations.append(Valuation(entry=entry, length=end, value=value, is_anchor=entry in anchors))
    return valuations
