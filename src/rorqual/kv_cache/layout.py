"""Turns the state that a model declares into pages of one size. Arithmetic only."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rorqual.kv_cache.region import Format, Region
from rorqual.sizes import round_up

ALIGNMENT = 16


class Record(NamedTuple):
    data_bytes: int  # a multiple of ALIGNMENT, in all but the last of a state
    scale_bytes: int = 0
    format: Format = Format.PLAIN

    @property
    def size(self) -> int:
        return self.data_bytes + self.scale_bytes


def vector_record(format: Format, width: int, rotary: int, float_bytes: int) -> Record:
    match format:
        case Format.PLAIN:
            return Record(width * float_bytes)
        case Format.FP8_WITH_TAIL:
            return Record(width + rotary, round_up((width - rotary) // 64, 8), format)
        case Format.FP8:
            return Record(width, width // 32, format)
        case Format.NVFP4:
            return Record(width // 2, width // 16, format)
        case Format.MXFP4:
            return Record(width // 2, width // 32, format)
        case Format.TOKEN:
            return Record(4, 0, format)


class Growing(NamedTuple):
    """One record for every `tokens` tokens, kept for the life of the sequence and shared between sequences."""

    record: Record
    tokens: int


class Recent(NamedTuple):
    """One record per token, of which a token reads at most the last `tokens`, its own included. So a decode can be
    run twice."""

    record: Record
    tokens: int
    multiple: int = 1  # of the ring's length


State = Mapping[str, Growing | Recent]


@dataclass(frozen=True)
class Layout:
    """A sequence's page table holds `state_pages` pages of rings, then one page for every `block_size` tokens."""

    regions: Mapping[str, Region]
    page_bytes: int
    state_pages: int
    block_size: int
    rewind: int

    @property
    def token_bytes(self) -> float:
        growing = (region for region in self.regions.values() if not region.ring)
        return sum(region.per_page * (region.data_bytes + region.scale_bytes) for region in growing) / self.block_size

    @property
    def ring_bytes(self) -> int:
        return sum(region.ring * (region.data_bytes + region.scale_bytes) for region in self.regions.values())

    def pages_for(self, tokens: int) -> int:
        return self.state_pages + -(-tokens // self.block_size)


def lay_out(state: State, block_size: int, rewind: int, drafts: int = 0) -> Layout:
    """Rings are longer than they need be, so that a sequence can go on from `rewind` tokens before its end.

    That holds even if `drafts` more positions have been written.
    """
    growing = {name: need for name, need in state.items() if isinstance(need, Growing)}
    recent = {name: need for name, need in state.items() if isinstance(need, Recent)}
    token_data = round_up(
        sum(block_size // tokens * record.data_bytes for record, tokens in growing.values()), ALIGNMENT
    )
    token_bytes = token_data + sum(block_size // tokens * record.scale_bytes for record, tokens in growing.values())
    page_bytes = round_up(max([token_bytes, *(need.record.size for need in recent.values())]), ALIGNMENT)

    # Rings of equal records lie end to end and run across pages, so only the last page of each kind has a gap.
    regions = {}
    state_pages = 0
    for record in dict.fromkeys(need.record for need in recent.values()):
        per_page = page_bytes // record.size
        start = state_pages * per_page
        for name, need in recent.items():
            if need.record == record:
                ring = round_up(need.tokens + rewind + drafts, need.multiple)
                scale_offset = per_page * record.data_bytes
                regions[name] = Region(start, ring, per_page, 0, record.data_bytes, scale_offset, *record[1:])
                start += ring
        state_pages = -(-start // per_page)

    data_offset, scale_offset = 0, token_data
    # The widest scales go first, so that a kernel can read each record's as one aligned word.
    for name, (record, tokens) in sorted(growing.items(), key=lambda item: -item[1].record.scale_bytes):
        per_page = block_size // tokens
        start = state_pages * per_page
        regions[name] = Region(start, 0, per_page, data_offset, record.data_bytes, scale_offset, *record[1:])
        data_offset += per_page * record.data_bytes
        scale_offset += per_page * record.scale_bytes
    return Layout(regions, page_bytes, state_pages, block_size, rewind)
