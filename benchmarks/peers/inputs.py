"""Sizes, cache pages and error measures that the suites share."""

import torch
from torch import Tensor

from rorqual.kv_cache.region import CacheRegion, RecordFormat

PREFILL_TOKENS = 8192
TOP_K = 512
RECORDS_PER_PAGE = 64
WORKSPACE_FLOATS = 128 << 20  # This is the engine's default.

# A small kernel runs this many times in one graph, each time on other data, so that no run finds its data in L2.
NUM_INPUT_SETS = 8
_NUM_CHECKED_ROWS = 24


def build_pages(records: Tensor, data_bytes: int, record_format: RecordFormat) -> tuple[CacheRegion, Tensor, Tensor]:
    """Stores [num_seqs, records per sequence, record_bytes] uint8 records in shuffled pages.

    Returns their region, the [num_pages, page_bytes] uint8 pages, and the [num_seqs, pages per sequence] int32 table.
    """
    num_seqs, _, record_bytes = records.shape
    region = CacheRegion(
        first_record=0,
        ring_len=0,
        records_per_page=RECORDS_PER_PAGE,
        data_offset=0,
        data_bytes=data_bytes,
        scale_offset=RECORDS_PER_PAGE * data_bytes,
        scale_bytes=record_bytes - data_bytes,
        format=record_format,
    )
    pages = pack_pages(records, data_bytes)
    page_table = torch.randperm(len(pages))
    return region, pages[page_table.argsort()], page_table.int().view(num_seqs, -1)


def pack_pages(records: Tensor, data_bytes: int) -> Tensor:
    """Packs uint8 records into [num_pages, page_bytes] pages, each with all of its data before all of its scales."""
    records_by_page = records.reshape(-1, RECORDS_PER_PAGE, records.shape[-1])
    data = records_by_page[..., :data_bytes].flatten(1)
    scales = records_by_page[..., data_bytes:].flatten(1)
    return torch.cat((data, scales), dim=1)


def select_checked_rows(num_rows: int) -> Tensor:
    """Returns the int64 indices of the evenly spaced rows that are compared with the reference."""
    return torch.linspace(0, num_rows - 1, min(num_rows, _NUM_CHECKED_ROWS)).long()


def compute_max_row_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest relative L2 error of any row. An error over the whole tensor would hide one bad row."""
    actual = actual.flatten(1).float()
    expected = expected.flatten(1).float()
    row_errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return float(row_errors.max())
