"""Where one kind of record lives in the cache. No torch, so that layouts can be planned without it."""

from enum import IntEnum
from typing import NamedTuple


class RecordFormat(IntEnum):
    """How a record holds its vector."""

    PLAIN = 0  # floats
    FP8_BF16_ROPE = 1  # e4m3, with a power-of-two scale for every 64; the rotated channels follow in bfloat16
    FP8 = 2  # e4m3, with a power-of-two scale for every 32
    NVFP4 = 3  # e2m1, with an e4m3 scale for every 16
    MXFP4 = 4  # e2m1, with a power-of-two scale for every 32
    TOKEN_ID = 5  # no vector, but the token's own id, in int32


class CacheRegion(NamedTuple):
    """Record `i` of a sequence has the number `n = start + (i % ring if ring else i)`.

    Entry `n // per_page` of the sequence's page table names its page. There it is item `n % per_page` of two planes:
    one of data, which stays 16-byte aligned, and one of scales.
    """

    first_record: int
    ring_len: int  # 0: the region grows with the sequence
    records_per_page: int
    data_offset: int
    data_bytes: int
    scale_offset: int
    scale_bytes: int
    format: RecordFormat
