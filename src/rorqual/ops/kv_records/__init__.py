"""The kv_records package."""

from rorqual.ops.kv_records.reference import (
    copy_pages,
    decode_records,
    encode_records,
    hadamard,
    planes,
    read_records,
    save_recent,
    window_records,
    write_records,
)

__all__ = [
    "copy_pages",
    "decode_records",
    "encode_records",
    "hadamard",
    "planes",
    "read_records",
    "save_recent",
    "window_records",
    "write_records",
]
