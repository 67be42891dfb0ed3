"""Reference implementations of the top-k selection that follows the indexer's scoring.

Rows are ragged: only the first `num_scores[i]` columns of row `i` are valid, and the others may hold anything. The row
stride of a tensor of scores must be a multiple of `ROW_ALIGNMENT`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.common.dispatch import operation
from rorqual.sizes import cdiv, round_up

ROW_ALIGNMENT = 16  # This is a number of floats.


@operation
def score_blocks(scores: Tensor, num_scores: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Scores V4.1's candidate blocks, each of which is `block_size` consecutive compressed entries.

    A block's score is the highest score of its entries. A row's newest block scores infinity, so that it is always
    selected.

    Args:
        scores: [num_tokens, row_len] float32.
        num_scores: [num_tokens] int32. The number of valid scores in each row.
        block_size: The number of entries in a block.

    Returns:
        The blocks' scores, [num_tokens, max_blocks] float32, and each row's number of blocks, [num_tokens] int32.
    """
    row_len = scores.shape[1]
    max_blocks = round_up(cdiv(row_len, block_size), ROW_ALIGNMENT)
    padded_scores = pad(scores, (0, max_blocks * block_size - row_len))
    block_scores = padded_scores.view(-1, max_blocks, block_size).amax(2)

    num_blocks = (num_scores + block_size - 1) // block_size
    is_older_block = torch.arange(max_blocks, device=scores.device) != num_blocks[:, None] - 1
    return block_scores.where(is_older_block, torch.inf), num_blocks


@operation
def topk(scores: Tensor, num_scores: Tensor, topk_indices: Tensor) -> None:
    """Finds the columns of each row's `top_k` highest scores. Among equal scores, the lowest column wins.

    Args:
        scores: [num_tokens, row_len] float32. If a row has at most `top_k` valid scores, they are all selected
            without being read.
        num_scores: [num_tokens] int32. The number of valid scores in each row.
        topk_indices: [num_tokens, top_k] int32. It receives the columns in ascending order, padded with -1.
    """
    top_k = topk_indices.shape[1]
    columns = torch.arange(max(int(num_scores.max()), top_k), device=scores.device)
    selected = columns[:top_k].repeat(len(scores), 1)

    needs_ranking = num_scores > top_k
    if needs_ranking.any():
        is_valid = columns < num_scores[needs_ranking, None]
        valid_scores = scores[needs_ranking, : len(columns)].where(is_valid, -torch.inf)
        best_columns = valid_scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        selected[needs_ranking] = best_columns.sort(1).values

    topk_indices.copy_(selected.where(selected < num_scores[:, None], -1))
