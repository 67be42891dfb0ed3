"""Hands out pages that hold random valid records, so that top-k and sparse reads scatter as they do in service."""

import torch
from torch import Tensor

from rorqual.errors import BenchError
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.kv_records import encode_records, get_region_views
from rorqual.sizes import format_bytes

_BYTES_AT_ONCE = 8 << 20


class FilledCache:
    """Ring pages come from the front and token pages from the back, so a page filled for one case serves the next."""

    def __init__(
        self,
        pages: Tensor,
        layout: KVCacheLayout,
        dtype: torch.dtype,
        rotary: int,
        vocab_size: int,
        seed: int,
        zeros: bool,
    ) -> None:
        self.pages, self.layout, self.zeros = pages, layout, zeros
        self.dtype, self.rotary, self.vocab_size = dtype, rotary, vocab_size
        self.generator, self.seed = torch.Generator(pages.device).manual_seed(seed), seed
        self._filled_sequences = self._filled_tail = 0

    def tables(self, lengths: list[int]) -> list[list[int]]:
        """A page table for each length. No page is shared, and token pages are out of order."""
        layout, total, each = self.layout, len(self.pages), self.layout.num_ring_pages
        counts = [layout.num_pages_for(length) - each for length in lengths]
        head, tail = each * len(lengths), sum(counts)
        if head + tail > total:
            needs, has = (format_bytes(count * layout.page_bytes) for count in (head + tail, total))
            raise BenchError(f"it needs {needs} of cache, and there is {has}: see --kv-cache-memory-bytes")
        self._fill_rings(range(self._filled_sequences, len(lengths)))
        self._fill_token_pages(total - tail, total - self._filled_tail)
        self._filled_sequences = min(max(self._filled_sequences, len(lengths)), (total - tail) // (each or 1))
        self._filled_tail = min(max(self._filled_tail, tail), total - head)
        shuffled = (torch.randperm(tail, generator=torch.Generator().manual_seed(self.seed)) + total - tail).split(
            counts
        )
        return [[*range(row * each, (row + 1) * each), *own.tolist()] for row, own in enumerate(shuffled)]

    def _fill_rings(self, rows: range) -> None:
        each, device = self.layout.num_ring_pages, self.pages.device
        for region in (region for region in self.layout.regions.values() if region.ring_len):
            numbers = torch.arange(region.first_record, region.first_record + region.ring_len, device=device)
            step = max(_BYTES_AT_ONCE // (region.ring_len * region.data_bytes), 1)
            for first in rows[::step]:
                slab = torch.arange(first, min(first + step, rows.stop), device=device)
                pages = (slab[:, None] * each + numbers // region.records_per_page).flatten()
                self._write(region, pages, (numbers % region.records_per_page).repeat(len(slab)))

    def _fill_token_pages(self, start: int, stop: int) -> None:
        for region in (region for region in self.layout.regions.values() if not region.ring_len):
            step = max(_BYTES_AT_ONCE // (region.records_per_page * region.data_bytes), 1)
            for first in range(start, stop, step):
                numbers = torch.arange(min(step, stop - first) * region.records_per_page, device=self.pages.device)
                self._write(region, first + numbers // region.records_per_page, numbers % region.records_per_page)

    def _write(self, region: CacheRegion, pages: Tensor, items: Tensor) -> None:
        records = self._records(region, len(pages))
        data, scales = get_region_views(self.pages, region)
        data[pages, items], scales[pages, items] = records[:, : region.data_bytes], records[:, region.data_bytes :]

    def _records(self, region: CacheRegion, count: int) -> Tensor:
        size, device, generator = region.data_bytes, self.pages.device, self.generator
        if self.zeros:
            return self.pages.new_zeros(count, size + region.scale_bytes)
        if region.format == RecordFormat.TOKEN_ID:
            ids = torch.randint(self.vocab_size, (count, 1), generator=generator, device=device, dtype=torch.int32)
            return ids.view(torch.uint8)
        # Where a plain record holds float32 in a bfloat16 model, two such values read as one of the same size.
        widths = {
            RecordFormat.PLAIN: size // self.dtype.itemsize,
            RecordFormat.FP8_BF16_ROPE: size - self.rotary,
            RecordFormat.FP8: size,
        }
        shape = count, widths.get(region.format, 2 * size)
        return encode_records(
            torch.randn(shape, generator=generator, device=device).to(self.dtype), self.rotary, region
        )
