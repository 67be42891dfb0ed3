"""Builds the `Batch` that the model runner would pass to an operation, for benchmarks of single operations."""

import numpy as np
from torch import Tensor

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.batch.host_metadata import HostMetadata
from rorqual.device.transfer import upload_packed
from rorqual.parallel.rank import assign_cp_ranks
from rorqual.runner.inputs import ForwardInputs, prepare_forward_inputs
from rorqual.scheduler.output import ScheduledChunk

# A server's decode graph is launched for the longest context, whatever the lengths of the sequences in it.
_MAX_MODEL_LEN = 1 << 20


def build_batch(
    *,
    num_seqs: int,
    query_len: int,
    seq_len: int,
    pages: Tensor,  # [num_pages, page_bytes] uint8
    page_table: Tensor,  # [num_seqs, pages per sequence] int32
    workspace: Tensor | None,  # [workspace size] float32
    use_gathered_indexer: bool = True,
    cp_size: int = 1,
) -> Batch:
    """Returns a batch of each sequence's last `query_len` tokens. It is a decode if `query_len` is 1."""
    if query_len == 1:
        descriptor = BatchDescriptor(max_seq_len=_MAX_MODEL_LEN, max_query_len=1, is_decode=True)
    else:
        query_lens = np.full(num_seqs, query_len)
        host_metadata = HostMetadata(
            seq_indices=np.arange(num_seqs),
            seq_lens=np.full(num_seqs, seq_len),
            query_lens=query_lens,
            needed_from=np.zeros(num_seqs, dtype=int),
            num_decodes=0,
            cp_ranks=assign_cp_ranks(query_lens, cp_size, "interleave") if cp_size > 1 else None,
        )
        descriptor = BatchDescriptor(
            max_seq_len=seq_len,
            max_query_len=query_len,
            host_metadata=host_metadata,
            use_gathered_indexer=use_gathered_indexer,
        )

    chunks = [ScheduledChunk(seq_idx, seq_len, [0] * query_len) for seq_idx in range(num_seqs)]
    host_inputs = prepare_forward_inputs(chunks, padding_idx=-1)
    inputs = ForwardInputs(*upload_packed(host_inputs, pages.device))
    return Batch(
        token_ids=inputs.token_ids,
        positions=seq_len - 1 - inputs.tokens_after,
        seq_indices=inputs.seq_indices,
        tokens_before=inputs.tokens_before,
        tokens_after=inputs.tokens_after,
        window_start=inputs.window_start,
        needed_from=inputs.needed_from,
        is_replayed=inputs.is_replayed,
        next_token_ids=inputs.next_token_ids,
        unsharded_indices=inputs.unsharded_indices,
        tile_indices=inputs.tile_indices,
        tile_starts=inputs.tile_starts,
        engram_rows=None,
        descriptor=descriptor,
        pages=pages,
        page_table=page_table,
        workspace=workspace,
    )
