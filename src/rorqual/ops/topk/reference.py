"""Reference implementations of the top-k selection that follows the indexer's scoring.

Rows are ragged: only the first `num_scores[i]` columns of row `i` are valid, and the others may hold anything.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.common.dispatch import operation
from rorqual.sizes import cdiv, round_up

ROW_ALIGNMENT = 16  # This is a number of floats.
SCORES_PER_MAXIMUM = 8


class Scores(NamedTuple):
    """Rows of scores, and room for the maximum of every SCORES_PER_MAXIMUM consecutive valid scores.

    The top-k kernels read only those parts of a long row that have the highest maxima. A kernel that writes scores may
    write their maxima too, which saves reading the row again. Both tensors' rows are multiples of ROW_ALIGNMENT long.
    """

    values: Tensor  # [num_rows, row_len] float32
    # [num_rows, more than row_len / 7] float32. After a row's valid maxima, the kernels keep maxima of those maxima.
    maxima: Tensor
    has_maxima: bool = False  # This is true once the maxima of all rows that are to be ranked have been written.

    @property
    def is_cpu(self) -> bool:
        """This and `shape` mirror `Tensor`, so that the scores can be an operation's first argument."""
        return self.values.is_cpu

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @classmethod
    def allocate_maxima(cls, values: Tensor) -> "Scores":
        num_rows, row_len = values.shape
        # All levels of maxima take 1/8 + 1/64 + ... < 1/7 of a row, and each level is padded for alignment.
        maxima_len = round_up(row_len // (SCORES_PER_MAXIMUM - 1) + 8 * ROW_ALIGNMENT, ROW_ALIGNMENT)
        return cls(values, values.new_empty(num_rows, maxima_len))

    def slice_rows(self, start: int, end: int) -> "Scores":
        if start == 0 and end >= self.values.shape[0]:
            return self
        return Scores(self.values[start:end], self.maxima[start:end], self.has_maxima)


class CandidateBlocks(NamedTuple):
    """The blocks of compressed entries that one V4.1 layer selects for each token. Later indexers score only these.

    A token's candidates are the entries of its blocks, numbered consecutively from 0.
    """

    # [num_tokens, max_blocks] int32. A row ascends, ends with the block of the newest entry, and is padded with -1.
    block_indices: Tensor
    block_size: int  # The number of entries in a block.

    @property
    def max_candidates(self) -> int:
        return self.block_indices.shape[1] * self.block_size

    def slice_tokens(self, start: int, end: int) -> "CandidateBlocks":
        return CandidateBlocks(self.block_indices[start:end], self.block_size)

    def count_candidates(self, num_visible: Tensor) -> Tensor:
        """Returns each token's number of candidates, from its number of visible entries. Both are [num_tokens] int32.

        Only the newest block can be partly filled.
        """
        num_in_older_blocks = self.max_candidates - self.block_size
        return num_visible.minimum(num_in_older_blocks + (num_visible - 1) % self.block_size + 1)

    def to_entry_indices(self, candidate_indices: Tensor) -> Tensor:
        """Converts [num_tokens, n] int indices of candidates into indices of entries. An index of -1 stays -1."""
        max_blocks = self.block_indices.shape[1]
        columns = (candidate_indices // self.block_size).clamp(0, max_blocks - 1).long()
        block_indices = self.block_indices.gather(1, columns)
        entry_indices = block_indices * self.block_size + candidate_indices % self.block_size
        return entry_indices.where(candidate_indices >= 0, -1)


@operation
def score_blocks(scores: Scores, num_scores: Tensor, block_size: int) -> tuple[Scores, Tensor]:
    """Scores V4.1's candidate blocks, each of which is `block_size` consecutive compressed entries.

    A block's score is the highest score of its entries. A row's newest block scores infinity, so that it is always
    selected.

    Args:
        scores: The scores of the entries.
        num_scores: [num_tokens] int32. The number of valid scores in each row.
        block_size: The number of entries in a block.

    Returns:
        The blocks' scores, and each row's number of blocks as [num_tokens] int32.
    """
    row_len = scores.values.shape[1]
    max_blocks = round_up(cdiv(row_len, block_size), ROW_ALIGNMENT)
    padded_scores = pad(scores.values, (0, max_blocks * block_size - row_len))
    highest_scores = padded_scores.view(-1, max_blocks, block_size).amax(2)

    num_blocks = (num_scores + block_size - 1) // block_size
    is_older_block = torch.arange(max_blocks, device=num_scores.device) != num_blocks[:, None] - 1
    return Scores.allocate_maxima(highest_scores.where(is_older_block, torch.inf)), num_blocks


@operation
def topk(scores: Scores, num_scores: Tensor, topk_indices: Tensor, candidates: CandidateBlocks | None = None) -> None:
    """Finds the columns of each row's `top_k` highest scores. Among equal scores, the lowest column wins.

    Args:
        scores: If a row has at most `top_k` valid scores, they are all selected without being read.
        num_scores: [num_tokens] int32. The number of valid scores in each row.
        topk_indices: [num_tokens, top_k] int32. It receives the columns in ascending order, padded with -1.
        candidates: If this is given, the columns of `scores` are each token's candidates, while `num_scores` and
            `topk_indices` still count entries.
    """
    if candidates is not None:
        num_scores = candidates.count_candidates(num_scores)
    num_tokens, top_k = topk_indices.shape
    columns = torch.arange(max(int(num_scores.max()), top_k), device=num_scores.device)
    selected = columns[:top_k].repeat(num_tokens, 1)

    needs_ranking = num_scores > top_k
    if needs_ranking.any():
        is_valid = columns < num_scores[needs_ranking, None]
        valid_scores = scores.values[needs_ranking, : len(columns)].where(is_valid, -torch.inf)
        best_columns = valid_scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        selected[needs_ranking] = best_columns.sort(1).values

    selected = selected.where(selected < num_scores[:, None], -1)
    topk_indices.copy_(selected if candidates is None else candidates.to_entry_indices(selected))
