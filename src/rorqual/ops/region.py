"""Where one kind of record lives in the cache. No torch, so that layouts can be planned without it."""

from typing import NamedTuple


class Region(NamedTuple):
    """Record `i` of a sequence has the number `n = start + (i % ring if ring else i)`.

    Entry `n // per_page` of the sequence's page table names its page. There it is item `n % per_page` of two planes:
    one of data, which stays 16-byte aligned, and one of scales.
    """

    start: int
    ring: int  # 0: the region grows with the sequence
    per_page: int
    data_offset: int
    data_bytes: int
    scale_offset: int
    scale_bytes: int  # 0: the records are plain floats


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
