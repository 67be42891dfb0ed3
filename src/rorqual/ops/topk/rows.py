"""The kernel arguments and Triton device functions with which the scoring and the top-k kernels address rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from rorqual.ops.common.launch import cached_constexpr
from rorqual.ops.topk.reference import ROW_ALIGNMENT, SCORES_PER_MAXIMUM, CandidateBlocks, Scores

# The number of values of one level of a row's pyramid that have one maximum in the level above.
FAN_IN = tl.constexpr(SCORES_PER_MAXIMUM)
# Each level starts at a multiple of this many floats.
_LEVEL_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)


class ScoresView(NamedTuple):
    """A `Scores` as one kernel argument."""

    values_ptr: tl.tensor  # [num_rows, values_stride] float32
    values_stride: int
    maxima_ptr: tl.tensor  # [num_rows, maxima_stride] float32
    maxima_stride: int


def build_scores_view(scores: Scores) -> ScoresView:
    return ScoresView(
        values_ptr=scores.values,
        values_stride=scores.values.stride(0),
        maxima_ptr=scores.maxima,
        maxima_stride=scores.maxima.stride(0),
    )


class CandidateShape(NamedTuple):
    """The sizes of a `CandidateBlocks`. Both are 0 if the columns of the scores are entries."""

    MAX_BLOCKS: tl.constexpr
    BLOCK_SIZE: tl.constexpr


def build_candidate_shape(candidates: CandidateBlocks | None) -> CandidateShape:
    if candidates is None:
        return CandidateShape(cached_constexpr(0), cached_constexpr(0))
    return CandidateShape(cached_constexpr(candidates.block_indices.shape[1]), cached_constexpr(candidates.block_size))


@triton.jit
def count_candidates(num_visible: tl.tensor, shape: CandidateShape) -> tl.tensor:
    """Computes `CandidateBlocks.count_candidates`, or returns `num_visible` if there are no candidate blocks."""
    if shape.MAX_BLOCKS:
        num_in_newest_block = ((num_visible - 1) & (shape.BLOCK_SIZE - 1)) + 1  # The size is a power of two.
        num_visible = tl.minimum(num_visible, num_in_newest_block + (shape.MAX_BLOCKS - 1) * shape.BLOCK_SIZE)
    return num_visible


@triton.jit
def to_entry_indices(
    columns: tl.tensor, candidate_blocks_ptr: tl.tensor | None, token: tl.tensor, shape: CandidateShape
) -> tl.tensor:
    """Converts valid columns of one token's scores to the indices of entries."""
    if candidate_blocks_ptr is not None:
        blocks = tl.load(candidate_blocks_ptr + token * shape.MAX_BLOCKS + columns.to(tl.uint32) // shape.BLOCK_SIZE)
        columns = blocks * shape.BLOCK_SIZE + (columns & (shape.BLOCK_SIZE - 1))
    return columns


@triton.jit
def locate_level(
    scores_ptr: tl.tensor, maxima_ptr: tl.tensor, num_scores: tl.tensor, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pointer to one level of a row's pyramid, and the level's length.

    Level 0 is the row of scores. The higher levels follow one another in the row of maxima.
    """
    level_len = num_scores
    offset = 0
    lower_level = 0
    while lower_level < level:  # The compiler would unroll a `for` loop, which runs only a few times.
        offset += tl.where(lower_level > 0, (level_len + _LEVEL_ALIGNMENT - 1) & -_LEVEL_ALIGNMENT, 0)
        level_len = ((level_len + FAN_IN - 1).to(tl.uint32) // FAN_IN).to(tl.int32)
        lower_level += 1
    return tl.multiple_of(tl.where(level > 0, maxima_ptr + offset, scores_ptr), 16), level_len
