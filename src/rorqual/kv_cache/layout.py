"""Turns the state that a model declares into pages of one size. Arithmetic only."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.sizes import round_up

ALIGNMENT = 16


class RecordSpec(NamedTuple):
    data_bytes: int  # a multiple of ALIGNMENT, in all but the last of a state
    scale_bytes: int = 0
    format: RecordFormat = RecordFormat.PLAIN

    @property
    def total_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes


def build_record_spec(format: RecordFormat, head_dim: int, rope_dim: int, float_bytes: int) -> RecordSpec:
    match format:
        case RecordFormat.PLAIN:
            return RecordSpec(head_dim * float_bytes)
        case RecordFormat.FP8_BF16_ROPE:
            return RecordSpec(head_dim + rope_dim, round_up((head_dim - rope_dim) // 64, 8), format)
        case RecordFormat.FP8:
            return RecordSpec(head_dim, head_dim // 32, format)
        case RecordFormat.NVFP4:
            return RecordSpec(head_dim // 2, head_dim // 16, format)
        case RecordFormat.MXFP4:
            return RecordSpec(head_dim // 2, head_dim // 32, format)
        case RecordFormat.TOKEN_ID:
            return RecordSpec(4, 0, format)


class FullCacheSpec(NamedTuple):
    """One record for every `tokens` tokens, kept for the life of the sequence and shared between sequences."""

    record: RecordSpec
    tokens_per_record: int


class RingCacheSpec(NamedTuple):
    """One record per token, of which a token reads at most the last `tokens`, its own included. So a decode can be
    run twice."""

    record: RecordSpec
    window_len: int
    ring_len_multiple: int = 1  # of the ring's length


CacheSpecs = Mapping[str, FullCacheSpec | RingCacheSpec]


@dataclass(frozen=True)
class KVCacheLayout:
    """A sequence's page table holds `state_pages` pages of rings, then one page for every `block_size` tokens."""

    regions: Mapping[str, CacheRegion]
    page_bytes: int
    num_ring_pages: int
    block_size: int
    max_rewind: int

    @property
    def bytes_per_token(self) -> float:
        growing = (region for region in self.regions.values() if not region.ring_len)
        return (
            sum(region.records_per_page * (region.data_bytes + region.scale_bytes) for region in growing)
            / self.block_size
        )

    @property
    def ring_bytes(self) -> int:
        return sum(region.ring_len * (region.data_bytes + region.scale_bytes) for region in self.regions.values())

    def num_pages_for(self, tokens: int) -> int:
        return self.num_ring_pages + -(-tokens // self.block_size)


def build_layout(
    cache_specs: CacheSpecs, block_size: int, max_rewind: int, num_speculative_tokens: int = 0
) -> KVCacheLayout:
    """Rings are longer than they need be, so that a sequence can go on from `rewind` tokens before its end.

    That holds even if `drafts` more positions have been written.
    """
    growing = {name: need for name, need in cache_specs.items() if isinstance(need, FullCacheSpec)}
    recent = {name: need for name, need in cache_specs.items() if isinstance(need, RingCacheSpec)}
    token_data = round_up(
        sum(block_size // tokens * record.data_bytes for record, tokens in growing.values()), ALIGNMENT
    )
    token_bytes = token_data + sum(block_size // tokens * record.scale_bytes for record, tokens in growing.values())
    page_bytes = round_up(max([token_bytes, *(need.record.total_bytes for need in recent.values())]), ALIGNMENT)

    # Rings of equal records lie end to end and run across pages, so only the last page of each kind has a gap.
    regions = {}
    state_pages = 0
    for record in dict.fromkeys(need.record for need in recent.values()):
        per_page = page_bytes // record.total_bytes
        start = state_pages * per_page
        for name, need in recent.items():
            if need.record == record:
                ring = round_up(need.window_len + max_rewind + num_speculative_tokens, need.ring_len_multiple)
                scale_offset = per_page * record.data_bytes
                regions[name] = CacheRegion(start, ring, per_page, 0, record.data_bytes, scale_offset, *record[1:])
                start += ring
        state_pages = -(-start // per_page)

    data_offset, scale_offset = 0, token_data
    # The widest scales go first, so that a kernel can read each record's as one aligned word.
    for name, (record, tokens) in sorted(growing.items(), key=lambda item: -item[1].record.scale_bytes):
        per_page = block_size // tokens
        start = state_pages * per_page
        regions[name] = CacheRegion(start, 0, per_page, data_offset, record.data_bytes, scale_offset, *record[1:])
        data_offset += per_page * record.data_bytes
        scale_offset += per_page * record.scale_bytes
    return KVCacheLayout(regions, page_bytes, state_pages, block_size, max_rewind)
