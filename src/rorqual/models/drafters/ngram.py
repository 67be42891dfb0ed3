"""The drafter that needs no weights. Token ids live in the cache's pages, so a prefix hit brings them along."""

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.config import Speculation
from rorqual.kv_cache.layout import Growing, Layout, State, vector_record
from rorqual.kv_cache.region import Format
from rorqual.models.interface import Draw, Hidden
from rorqual.ops.kv_records import save_recent
from rorqual.ops.ngram import Ngram, continue_repeats

STATE: State = {"tokens": Growing(vector_record(Format.TOKEN, 1, 0, 0), 1)}


class NgramDrafter:
    taps = ()

    def __init__(self, layout: Layout, speculation: Speculation) -> None:
        self.ngram = Ngram(layout.regions["tokens"], *speculation.lookup, speculation.num_speculative_tokens)

    def observe(self, hidden: Hidden, batch: Batch) -> None:
        save_recent(batch.token_ids[:, None].view(torch.uint8), self.ngram.tokens, batch)

    def propose(self, states: Tensor, batch: Batch, draw: Draw) -> Tensor:
        return continue_repeats(batch.token_ids, self.ngram, batch)
