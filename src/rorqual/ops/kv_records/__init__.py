"""Encodes, reads and writes the records of the KV cache. A record is one cached vector with its scales."""

from rorqual.ops.kv_records.reference import (
    copy_pages,
    decode_records,
    encode_records,
    encode_window_records,
    get_region_views,
    hadamard_transform,
    read_records,
    write_records,
    write_ring,
)

__all__ = [
    "copy_pages",
    "decode_records",
    "encode_records",
    "encode_window_records",
    "get_region_views",
    "hadamard_transform",
    "read_records",
    "write_records",
    "write_ring",
]
