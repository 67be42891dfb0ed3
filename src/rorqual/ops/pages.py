"""Moves bytes into, out of and between cache pages."""

import torch
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.dispatch import operation
from rorqual.ops.region import Region


def planes(pages: Tensor, region: Region) -> tuple[Tensor, Tensor]:
    """Views of a region's data and scales, each [pages, per page, bytes]."""

    def plane(offset: int, size: int) -> Tensor:
        return pages.as_strided((len(pages), region.per_page, size), (pages.stride(0), size, 1), offset)

    return plane(region.data_offset, region.data_bytes), plane(region.scale_offset, region.scale_bytes)


def _locate(batch: Batch, region: Region, rows: Tensor | int, indices: Tensor) -> tuple[Tensor, Tensor]:
    numbers = region.start + (indices % region.ring if region.ring else indices)
    return batch.page_table[rows, numbers // region.per_page], numbers % region.per_page


def read_records(batch: Batch, region: Region, rows: Tensor | int, indices: Tensor) -> Tensor:
    """uint8 [..., data bytes + scale bytes]."""
    places = _locate(batch, region, rows, indices)
    return torch.cat([plane[places] for plane in planes(batch.pages, region)], -1)


def write_records(batch: Batch, region: Region, rows: Tensor | int, indices: Tensor, records: Tensor) -> None:
    places = _locate(batch, region, rows, indices)
    data, scales = planes(batch.pages, region)
    data[places] = records[:, : region.data_bytes]
    scales[places] = records[:, region.data_bytes : region.data_bytes + region.scale_bytes]


@operation
def save_recent(records: Tensor, ring: Region, batch: Batch) -> None:
    """Keeps the end of each chunk. Call it after the ring's readers: a chunk may overwrite what its start needs.

    `records` is uint8 [T, at least one record]. A region that grows keeps them all.
    """
    kept = (batch.positions >= 0) & (batch.after < (ring.ring or len(records)))
    write_records(batch, ring, batch.rows[kept], batch.positions[kept], records[kept])


@operation
def copy_pages(pages: Tensor, pairs: Tensor) -> None:
    """`pairs` is int32 [n, 2]: source, target. No page is both."""
    for source, target in pairs.tolist():
        pages[target] = pages[source]
