"""Builds the batch of some chunks without an engine, for tests of the operations that read and write the KV cache."""

from typing import NamedTuple

import numpy as np
import torch

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.batch.host_metadata import HostMetadata, compute_tiling
from tests.support.driving import DEVICE


class Chunk(NamedTuple):
    """The tokens of a sequence from position `start` to `end`, followed by `num_padding` tokens of padding."""

    seq_idx: int
    start: int
    end: int
    num_padding: int = 0

    @property
    def positions(self):
        return [*range(self.start, self.end), *[-1] * self.num_padding]


def build_batch(chunks, pages, page_table, *, workspace=None, graph_max_seq_len=None, num_decodes=0, gathered=False):
    """Returns the batch of an eager step, or that of a CUDA graph if `graph_max_seq_len` is given."""
    query_lens = np.array([len(chunk.positions) for chunk in chunks])
    seq_indices = np.array([chunk.seq_idx for chunk in chunks])
    seq_lens = np.array([chunk.end + chunk.num_padding for chunk in chunks])
    tiling = compute_tiling(query_lens)
    metadata = HostMetadata(
        seq_indices=seq_indices,
        seq_lens=seq_lens,
        query_lens=query_lens,
        needed_from=np.zeros_like(seq_lens),
        num_decodes=num_decodes,
    )
    descriptor = BatchDescriptor(
        max_seq_len=graph_max_seq_len or int(seq_lens.max()),
        max_query_len=int(query_lens.max()),
        is_decode=num_decodes == len(chunks),
        host_metadata=None if graph_max_seq_len else metadata,
        use_gathered_indexer=gathered,
    )

    def upload(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    zeros = upload([0] * query_lens.sum())
    return Batch(
        token_ids=zeros,
        positions=upload([position for chunk in chunks for position in chunk.positions]),
        seq_indices=upload(seq_indices.repeat(query_lens)),
        tokens_before=upload(tiling.tokens_before),
        tokens_after=upload(query_lens.repeat(query_lens) - 1 - tiling.tokens_before),
        window_start=zeros,
        needed_from=zeros,
        is_replayed=zeros,
        next_token_ids=zeros,
        unsharded_indices=upload(np.arange(len(zeros))),
        tile_indices=upload(tiling.tile_indices),
        tile_starts=upload(tiling.tile_starts),
        engram_rows=None,
        descriptor=descriptor,
        pages=pages,
        page_table=page_table,
        workspace=workspace,
    )


def build_random_cache(layout, num_seqs, max_seq_len):
    """Returns pages of random bytes, [num_pages, page_bytes] uint8, and a shuffled [num_seqs, width] int32 table."""
    generator = torch.Generator().manual_seed(0)
    num_pages = num_seqs * layout.num_pages_for(max_seq_len)
    pages = torch.randint(256, (num_pages, layout.page_bytes), dtype=torch.uint8, generator=generator)
    page_table = torch.randperm(num_pages, generator=generator).int().view(num_seqs, -1)
    return pages.to(DEVICE), page_table.to(DEVICE)
