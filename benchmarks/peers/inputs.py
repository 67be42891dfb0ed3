"""Batches and caches as the engine would hand them to an operation."""

import numpy as np
import torch
from torch import Tensor

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.batch.host_metadata import HostMetadata
from rorqual.device.transfer import upload_packed
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.runner.inputs import ForwardInputs, prepare_forward_inputs
from rorqual.scheduler.output import ScheduledChunk

PROMPT, PICKS, WINDOW, PAGE = 8192, 512, 128, 64
LONGEST = 1 << 20  # a decode's graph is launched for this context, whatever its own
SETS = 8  # a small kernel runs this often in one graph, each time on other data
WORKSPACE_FLOATS = 128 << 20  # the engine's default


def step(requests: int, size: int, end: int, pages: Tensor, table: Tensor, workspace: Tensor | None = None) -> Batch:
    """Each request's last `size` tokens before position `end`."""
    ends, decoding = np.full(requests, end), size == 1
    spans = None if decoding else HostMetadata(np.arange(requests), ends, np.full(requests, size), 0 * ends, 0)
    chunks = [ScheduledChunk(row, end, [0] * size) for row in range(requests)]
    feed = ForwardInputs(*upload_packed(prepare_forward_inputs(chunks, -1, 1), pages.device))
    outline = BatchDescriptor(LONGEST if decoding else end, size, decoding, spans, use_gathered_indexer=not decoding)
    return Batch(feed.token_ids, end - 1 - feed.tokens_after, *feed[3:], None, outline, pages, table, workspace)


def paged(records: Tensor, data_bytes: int, format: RecordFormat) -> tuple[CacheRegion, Tensor, Tensor]:
    """uint8 [requests, count, bytes] -> a region, its pages in random order, and their table."""
    by_page = records.view(-1, PAGE, records.shape[2])
    pages = torch.cat((by_page[..., :data_bytes].flatten(1), by_page[..., data_bytes:].flatten(1)), 1)
    table = torch.randperm(len(pages))
    region = CacheRegion(0, 0, PAGE, 0, data_bytes, PAGE * data_bytes, records.shape[2] - data_bytes, format)
    return region, pages[table.argsort()], table.int().view(len(records), -1)


def checked_rows(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, 24)).long()


def worst_row(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
