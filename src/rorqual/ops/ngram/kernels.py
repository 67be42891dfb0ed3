"""The kernel of `ops.ngram`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, as_pointer, build_region_view, locate_records
from rorqual.ops.ngram.reference import NgramParams
from rorqual.ops.sampling import NO_TOKEN

_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit
def _load_token(tokens: RegionView, row: tl.tensor, position: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(as_pointer(locate_records(tokens, row, position, wanted)[0], tl.int32), wanted, _NO_TOKEN)


@triton.jit
def _ngram_propose_kernel(
    token_ids: tl.tensor,
    tokens: RegionView,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    shortest: tl.constexpr,
    longest: tl.constexpr,
    drafts: tl.constexpr,
    draft_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """It searches backwards, and stops at the first block with a match of full length."""
    pdl_wait()
    index = tl.program_id(0)
    newest, row, position = tl.load(token_ids + index), tl.load(rows + index), tl.load(positions + index)
    best, best_end, stop = tl.zeros((), tl.int32), position - 1, position
    while (stop > 0) & (best < longest):
        end = stop - block + tl.arange(0, block)
        matching = _load_token(tokens, row, end, end >= 0) == newest
        length = tl.zeros((), tl.int32)
        latest = tl.max(tl.where(matching, end, -1))
        while (latest >= 0) & (length < longest):
            length += 1
            if length > best:
                best, best_end = length, latest
            earlier = _load_token(tokens, row, position - length, position >= length)
            matching &= end >= length
            matching &= _load_token(tokens, row, end - length, matching) == earlier
            latest = tl.max(tl.where(matching, end, -1))
        stop -= block
    draft = tl.arange(0, draft_block)
    source, found = best_end + 1 + draft % (position - best_end), (draft < drafts) & (best >= shortest)
    guess = tl.where(source < position, _load_token(tokens, row, source, found & (source < position)), newest)
    tl.store(out + index * drafts + draft, tl.where(found, guess, _NO_TOKEN), draft < drafts)


def ngram_propose(token_ids: Tensor, ngram: NgramParams, batch: Batch) -> Tensor:
    out, place = token_ids.new_empty(len(token_ids), ngram.num_speculative_tokens), (batch.seq_indices, batch.positions)
    arguments = (
        token_ids,
        build_region_view(ngram.token_region, batch),
        *place,
        out,
        *ngram[1:],
        next_power_of_2(ngram.num_speculative_tokens),
        8192,
    )
    launch(_ngram_propose_kernel, (len(token_ids),), *arguments, num_warps=16)
    return out
