"""The drafter that needs no weights. Token ids live in the cache's pages, so a prefix hit brings them along."""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.config import SpeculativeConfig
from rorqual.kv_cache.layout import CacheSpecs, FullCacheSpec, KVCacheLayout, build_record_spec
from rorqual.kv_cache.region import RecordFormat
from rorqual.models.interface import DraftSampler, ModelOutput
from rorqual.ops.kv_records import write_ring
from rorqual.ops.ngram import NgramParams, ngram_propose

CACHE_SPECS: CacheSpecs = {"tokens": FullCacheSpec(build_record_spec(RecordFormat.TOKEN_ID, 1, 0, 0), 1)}


class NgramDrafter:
    aux_hidden_layers = ()

    def __init__(self, layout: KVCacheLayout, speculation: SpeculativeConfig) -> None:
        self.ngram = NgramParams(layout.regions["tokens"], *speculation.ngram_range, speculation.num_speculative_tokens)

    def observe(self, hidden: ModelOutput, batch: Batch) -> None:
        write_ring(batch.token_ids[:, None].view(torch.uint8), self.ngram.token_region, batch)

    def propose(self, states: Tensor, batch: Batch, draw: DraftSampler) -> Tensor:
        return ngram_propose(batch.token_ids, self.ngram, batch)
