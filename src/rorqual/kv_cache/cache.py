"""The KV cache's tensors on the device."""

import torch

from rorqual.errors import explain_oom
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.sizes import format_bytes, round_up


class KVCache:
    """Holds the pages of the KV cache, the page table and the workspace.

    They are allocated once and never move, because CUDA graphs hold their addresses.

    Attributes:
        pages: [num_pages, page_bytes] uint8. It is not initialized.
        page_table: [num_page_table_rows, page_table_width] int32. Row `seq_idx` lists that sequence's pages.
        workspace: [workspace_floats] float32. Scratch memory for the indexer's scores and attention's key table.
    """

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

        cache_bytes = num_pages * layout.page_bytes
        with explain_oom(f"the KV cache of {format_bytes(cache_bytes)}", "lower kv_cache_memory_bytes"):
            self.pages = torch.empty(num_pages, layout.page_bytes, dtype=torch.uint8, device=device)

        width = page_table_width(layout, max_model_len)
        with explain_oom("the page table", "lower max_num_seqs or max_model_len"):
            self.page_table = torch.zeros(num_page_table_rows, width, dtype=torch.int32, device=device)

        workspace_bytes = workspace_floats * torch.float32.itemsize
        with explain_oom(f"the indexer's scratch of {format_bytes(workspace_bytes)}", "lower indexer_scratch_bytes"):
            self.workspace = torch.empty(workspace_floats, dtype=torch.float32, device=device)


def page_table_width(layout: KVCacheLayout, max_model_len: int) -> int:
    """Returns the number of columns of the page table.

    Triton specializes a kernel on whether an integer argument is a multiple of 16. The width is always such a
    multiple, so that the same compiled kernel serves every context length.
    """
    return round_up(layout.num_pages_for(max_model_len), 16)
