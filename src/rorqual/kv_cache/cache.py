"""The cache's device memory. It is allocated once and never moves, so that CUDA graphs can name it."""

import torch

from rorqual.errors import explain_oom
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.sizes import format_bytes, round_up


class KVCache:
    def __init__(
        self,
        layout: KVCacheLayout,
        num_pages: int,
        num_page_table_rows: int,
        max_model_len: int,
        workspace_floats: int,
        device: torch.device,
    ) -> None:
        self.max_model_len = max_model_len
        with explain_oom(
            f"the KV cache of {format_bytes(num_pages * layout.page_bytes)}", "lower kv_cache_memory_bytes"
        ):
            self.pages = torch.empty(num_pages, layout.page_bytes, dtype=torch.uint8, device=device)
        with explain_oom("the page table", "lower max_num_seqs or max_model_len"):
            self.page_table = torch.zeros(
                num_page_table_rows, page_table_width(layout, max_model_len), dtype=torch.int32, device=device
            )
        with explain_oom(
            f"the indexer's scratch of {format_bytes(4 * workspace_floats)}", "lower indexer_scratch_bytes"
        ):
            self.workspace = torch.empty(workspace_floats, dtype=torch.float32, device=device)


def page_table_width(layout: KVCacheLayout, max_length: int) -> int:
    """A multiple of 16, so that one compiled kernel serves every context length."""
    return round_up(layout.num_pages_for(max_length), 16)
