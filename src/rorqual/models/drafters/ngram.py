"""The n-gram (prompt lookup) drafter, which needs no weights."""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.config import SpeculativeConfig
from rorqual.kv_cache.layout import CacheSpecs, FullCacheSpec, KVCacheLayout, build_record_spec
from rorqual.kv_cache.region import RecordFormat
from rorqual.models.drafters.context import DraftContext
from rorqual.models.interface import ModelOutput
from rorqual.ops.kv_records import write_ring
from rorqual.ops.ngram import NgramParams, ngram_propose

# The token ids are stored in the KV cache's pages, so a prefix hit restores them too.
_TOKEN_ID_RECORD = build_record_spec(RecordFormat.TOKEN_ID, head_dim=1, rope_dim=0, float_bytes=0)
CACHE_SPECS: CacheSpecs = {"tokens": FullCacheSpec(_TOKEN_ID_RECORD, tokens_per_record=1)}


class NgramDrafter:
    """Finds a sequence's last few tokens earlier in the same sequence, and drafts the tokens that followed them."""

    aux_hidden_layers = ()
    needs_next_token = False

    def __init__(self, layout: KVCacheLayout, speculation: SpeculativeConfig) -> None:
        prompt_lookup_min, prompt_lookup_max = speculation.ngram_range
        self.ngram = NgramParams(
            token_region=layout.regions["tokens"],
            prompt_lookup_min=prompt_lookup_min,
            prompt_lookup_max=prompt_lookup_max,
        )

    def observe(self, output: ModelOutput, batch: Batch) -> None:
        """Stores the batch's token ids. Their region grows with the sequence, so `write_ring` keeps them all."""
        records = batch.token_ids[:, None].view(torch.uint8)
        write_ring(records, self.ngram.token_region, batch)

    def propose(self, hidden_states: Tensor, context: DraftContext) -> Tensor:
        batch = context.build_batch()
        return ngram_propose(batch.token_ids, context.num_drafts, self.ngram, batch)
