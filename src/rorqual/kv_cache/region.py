"""Describes where one kind of record is stored in the KV cache, and in which number format.

A record is one cached vector, such as a token's sliding-window key or a compressed entry. This module does not import
torch, so that the scheduler and `rorqual plan` can use it.
"""

from enum import IntEnum
from typing import NamedTuple


class RecordFormat(IntEnum):
    """The number format of a record. The quantized formats have one scale byte for each group of channels."""

    # Unquantized floats in the model's dtype.
    PLAIN = 0
    # FP8 (e4m3) with a power-of-two scale for every 64 channels. The RoPE channels follow in bfloat16.
    FP8_BF16_ROPE = 1
    # FP8 (e4m3) with a power-of-two scale for every 32 channels.
    FP8 = 2
    # FP4 (e2m1) with an e4m3 scale for every 16 channels.
    NVFP4 = 3
    # FP4 (e2m1) with a power-of-two scale for every 32 channels.
    MXFP4 = 4
    # The token's id as an int32, in place of a vector. The n-gram drafter searches these.
    TOKEN_ID = 5


class CacheRegion(NamedTuple):
    """The addresses of one kind of record, such as one layer's compressed entries, within a sequence's pages.

    A region either grows with the sequence, or is a ring buffer that keeps only the latest records. The bytes of
    record `i` of sequence `seq_idx` are found as follows:

        record = first_record + (i % ring_len if ring_len else i)
        page = pages[page_table[seq_idx, record // records_per_page]]
        slot = record % records_per_page
        data = page[data_offset + slot * data_bytes :][:data_bytes]
        scales = page[scale_offset + slot * scale_bytes :][:scale_bytes]

    Scales are stored apart from data, so that the data stays aligned to 16 bytes.
    """

    first_record: int
    ring_len: int  # It is 0 for a region that grows with the sequence.
    records_per_page: int
    data_offset: int
    data_bytes: int
    scale_offset: int
    scale_bytes: int
    format: RecordFormat
