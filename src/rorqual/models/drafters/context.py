"""What a drafter is given when it proposes: the sequences, their state on the device, and the number of drafts."""

from typing import NamedTuple

from torch import Tensor

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.kv_cache.cache import KVCache
from rorqual.ops.sampling import SamplerState
from rorqual.ops.step_tokens import build_draft_chunks


class DraftContext(NamedTuple):
    """The sequences that have just sampled a token, and for which `num_drafts` drafts each are wanted."""

    seq_indices: Tensor  # [num_seqs] int32
    num_drafts: int
    sampler: SamplerState
    kv_cache: KVCache

    def build_batch(self, query_len: int = 1, filler_id: int = 0, position_offset: int = 0) -> Batch:
        """Returns a batch with a chunk of `query_len` tokens for each sequence: its sampled token, then `filler_id`.

        A chunk starts `position_offset` positions after the sampled token.
        """
        chunks = build_draft_chunks(self.seq_indices, query_len, filler_id, position_offset, self.sampler)
        kv_cache = self.kv_cache
        return Batch(
            token_ids=chunks.token_ids,
            positions=chunks.positions,
            seq_indices=chunks.seq_indices,
            tokens_before=chunks.tokens_before,
            tokens_after=chunks.tokens_after,
            window_start=chunks.zeros,
            needed_from=chunks.zeros,
            is_replayed=chunks.zeros,
            next_token_ids=chunks.zeros,
            unsharded_indices=chunks.unsharded_indices,
            tile_indices=chunks.tile_indices,
            tile_starts=chunks.tile_starts,
            engram_rows=None,
            descriptor=BatchDescriptor(max_seq_len=kv_cache.max_model_len, max_query_len=query_len, is_decode=True),
            pages=kv_cache.pages,
            page_table=kv_cache.page_table,
            workspace=kv_cache.workspace,
        )
