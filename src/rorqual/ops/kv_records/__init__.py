"""The kv_records package."""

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
