"""Encodes, reads and writes the records of the KV cache. A record is one cached vector with its scales."""

from rorqual.ops.kv_records.reference import (
    LatentParams,
    copy_pages,
    decode_records,
    encode_latents,
    encode_records,
    get_region_views,
    hadamard_transform,
    read_records,
    write_records,
    write_ring,
)

__all__ = [
    "LatentParams",
    "copy_pages",
    "decode_records",
    "encode_latents",
    "encode_records",
    "get_region_views",
    "hadamard_transform",
    "read_records",
    "write_records",
    "write_ring",
]
