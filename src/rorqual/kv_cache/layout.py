"""Packs the caches that a model declares into pages of a single size. This is arithmetic only, and needs no torch.

A sequence has two kinds of page, which come from one pool:

* Token pages hold the full caches. Each has the records of `block_size` tokens for all layers.
* Ring pages hold the ring buffers, such as the sliding windows. Every sequence has the same number of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.sizes import cdiv, round_up

ALIGNMENT = 16  # Pages and the data of records are aligned to this many bytes.


class RecordSpec(NamedTuple):
    """The size and number format of a record, which is one cached vector."""

    data_bytes: int  # It must be a multiple of ALIGNMENT, except in the last of a model's cache specs.
    scale_bytes: int = 0
    format: RecordFormat = RecordFormat.PLAIN

    @property
    def total_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes


def build_record_spec(format: RecordFormat, head_dim: int, rope_dim: int, float_bytes: int) -> RecordSpec:
    """Computes the size of a vector of `head_dim` channels in the given format.

    The last `rope_dim` channels are those to which RoPE applies. `float_bytes` is the size of the model's dtype.
    """
    match format:
        case RecordFormat.PLAIN:
            return RecordSpec(data_bytes=head_dim * float_bytes)
        case RecordFormat.FP8_BF16_ROPE:
            nope_dim = head_dim - rope_dim
            # The scales are padded, so that a kernel can load them as one 64-bit word.
            scale_bytes = round_up(nope_dim // 64, 8)
            return RecordSpec(data_bytes=nope_dim + 2 * rope_dim, scale_bytes=scale_bytes, format=format)
        case RecordFormat.FP8:
            return RecordSpec(data_bytes=head_dim, scale_bytes=head_dim // 32, format=format)
        case RecordFormat.NVFP4:
            return RecordSpec(data_bytes=head_dim // 2, scale_bytes=head_dim // 16, format=format)
        case RecordFormat.MXFP4:
            return RecordSpec(data_bytes=head_dim // 2, scale_bytes=head_dim // 32, format=format)
        case RecordFormat.TOKEN_ID:
            return RecordSpec(data_bytes=4, format=format)


class FullCacheSpec(NamedTuple):
    """A cache that grows with the sequence. Its records last as long as the sequence, and prefix hits share them."""

    record: RecordSpec
    tokens_per_record: int


class RingCacheSpec(NamedTuple):
    """A cache with one record per token, of which only the latest are kept, in a ring buffer.

    A token reads at most the last `window_len` records, including its own. Since its own record is counted, writing
    that record overwrites nothing that the token reads, and so a decode step can safely be run twice.
    """

    record: RecordSpec
    window_len: int
    ring_len_multiple: int = 1  # The ring's length is rounded up to a multiple of this.


# A model's caches by name, such as "3.window" for the sliding window of layer 3.
CacheSpecs = Mapping[str, FullCacheSpec | RingCacheSpec]


@dataclass(frozen=True)
class KVCacheLayout:
    """The position of each of a model's caches within a sequence's pages.

    A sequence's row of the page table lists `num_ring_pages` ring pages, and then a token page for every `block_size`
    tokens.
    """

    regions: Mapping[str, CacheRegion]  # The keys are the names of the cache specs.
    page_bytes: int
    num_ring_pages: int
    block_size: int
    max_rewind: int  # The rings keep enough records to resume a sequence this many tokens before its end.

    @property
    def bytes_per_token(self) -> float:
        """The bytes that the full caches take for each token, without the padding in a page."""
        bytes_per_page = sum(
            region.records_per_page * (region.data_bytes + region.scale_bytes)
            for region in self.regions.values()
            if not region.ring_len
        )
        return bytes_per_page / self.block_size

    @property
    def ring_bytes(self) -> int:
        """The bytes that one sequence's rings take, without the padding in their pages."""
        return sum(region.ring_len * (region.data_bytes + region.scale_bytes) for region in self.regions.values())

    def num_pages_for(self, num_tokens: int) -> int:
        """Returns the number of pages that a sequence of `num_tokens` tokens needs, including its ring pages."""
        return self.num_ring_pages + cdiv(num_tokens, self.block_size)


def build_layout(
    cache_specs: CacheSpecs, block_size: int, max_rewind: int, num_speculative_tokens: int = 0
) -> KVCacheLayout:
    """Chooses the page size, and assigns a region to each cache.

    Rings are longer than their windows, so that a sequence can resume from up to `max_rewind` tokens before its end.
    That holds even after `num_speculative_tokens` further positions have been written.
    """
    full_specs = {name: spec for name, spec in cache_specs.items() if isinstance(spec, FullCacheSpec)}
    ring_specs = {name: spec for name, spec in cache_specs.items() if isinstance(spec, RingCacheSpec)}

    # A token page holds the data of every full cache, followed by the scales of every full cache.
    data_bytes = sum(block_size // spec.tokens_per_record * spec.record.data_bytes for spec in full_specs.values())
    scale_bytes = sum(block_size // spec.tokens_per_record * spec.record.scale_bytes for spec in full_specs.values())
    first_scale_offset = round_up(data_bytes, ALIGNMENT)

    # The page size is that of a token page, unless a single record of some ring is larger.
    max_ring_record_bytes = max((spec.record.total_bytes for spec in ring_specs.values()), default=0)
    page_bytes = round_up(max(first_scale_offset + scale_bytes, max_ring_record_bytes), ALIGNMENT)

    num_extra_records = max_rewind + num_speculative_tokens
    ring_regions, num_ring_pages = _build_ring_regions(ring_specs, page_bytes, num_extra_records)
    full_regions = _build_full_regions(full_specs, block_size, num_ring_pages, first_scale_offset)
    return KVCacheLayout(
        regions=ring_regions | full_regions,
        page_bytes=page_bytes,
        num_ring_pages=num_ring_pages,
        block_size=block_size,
        max_rewind=max_rewind,
    )


def _build_ring_regions(
    specs: Mapping[str, RingCacheSpec], page_bytes: int, num_extra_records: int
) -> tuple[dict[str, CacheRegion], int]:
    """Returns the regions of the rings, and the number of pages that they take.

    Rings with the same record spec are contiguous and run across page boundaries, so only the last page of each record
    spec is partly filled.
    """
    regions = {}
    num_pages = 0
    distinct_records = dict.fromkeys(spec.record for spec in specs.values())
    for record in distinct_records:
        records_per_page = page_bytes // record.total_bytes
        next_record = num_pages * records_per_page
        for name, spec in specs.items():
            if spec.record != record:
                continue
            ring_len = round_up(spec.window_len + num_extra_records, spec.ring_len_multiple)
            regions[name] = CacheRegion(
                first_record=next_record,
                ring_len=ring_len,
                records_per_page=records_per_page,
                data_offset=0,
                data_bytes=record.data_bytes,
                scale_offset=records_per_page * record.data_bytes,
                scale_bytes=record.scale_bytes,
                format=record.format,
            )
            next_record += ring_len
        num_pages = cdiv(next_record, records_per_page)
    return regions, num_pages


def _build_full_regions(
    specs: Mapping[str, FullCacheSpec], block_size: int, num_ring_pages: int, first_scale_offset: int
) -> dict[str, CacheRegion]:
    """Returns the regions of the full caches, each of which has one section of every token page."""
    regions = {}
    data_offset = 0
    scale_offset = first_scale_offset
    # The records with the most scale bytes go first, so that a kernel can read any record's scales as aligned words.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].record.scale_bytes):
        record = spec.record
        records_per_page = block_size // spec.tokens_per_record
        regions[name] = CacheRegion(
            first_record=num_ring_pages * records_per_page,  # This skips the ring pages in the page table.
            ring_len=0,
            records_per_page=records_per_page,
            data_offset=data_offset,
            data_bytes=record.data_bytes,
            scale_offset=scale_offset,
            scale_bytes=record.scale_bytes,
            format=record.format,
        )
        data_offset += records_per_page * record.data_bytes
        scale_offset += records_per_page * record.scale_bytes
    return regions
