"""The cache's device memory. It is allocated once and never moves, so that CUDA graphs can name it."""

import torch

from rorqual.errors import allocating
from rorqual.kv_cache.layout import Layout
from rorqual.sizes import in_units, round_up


class Arena:
    def __init__(
        self, layout: Layout, pages: int, rows: int, max_length: int, workspace_floats: int, device: torch.device
    ) -> None:
        self.max_length = max_length
        with allocating(f"the KV cache of {in_units(pages * layout.page_bytes)}", "lower kv_cache_memory_bytes"):
            self.pages = torch.empty(pages, layout.page_bytes, dtype=torch.uint8, device=device)
        with allocating("the page table", "lower max_num_seqs or max_model_len"):
            self.page_table = torch.zeros(rows, table_width(layout, max_length), dtype=torch.int32, device=device)
        with allocating(f"the indexer's scratch of {in_units(4 * workspace_floats)}", "lower indexer_scratch_bytes"):
            self.workspace = torch.empty(workspace_floats, dtype=torch.float32, device=device)


def table_width(layout: Layout, max_length: int) -> int:
    """A multiple of 16, so that one compiled kernel serves every context length."""
    return round_up(layout.pages_for(max_length), 16)
