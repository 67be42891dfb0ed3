"""The Triton kernels that sample drafts, and their launchers.

Each program scores one block of the vocabulary, and merges its best token into `SamplerState.draft_maxima` with an
atomic maximum, whose result does not depend on the order. The next draft's kernel can therefore start from it at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import cached_constexpr, empty_indices_like, launch, next_power_of_2, pdl_wait
from rorqual.ops.sampling.device_functions import (
    IS_DRAFT_INVARIANT,
    NUM_FLOAT_PARAMS,
    NUM_INT_PARAMS,
    SEED,
    TARGET_NOISE_KEY,
    TEMPERATURE,
    gumbel_noise,
    nan_to_num,
)
from rorqual.ops.sampling.state import DRAFT_NOISE, MAX_DRAFT_LOGIT, MarkovHead, SamplerState
from rorqual.sizes import cdiv

_DRAFT_NOISE = tl.constexpr(DRAFT_NOISE)
_MAX_DRAFT_LOGIT = tl.constexpr(MAX_DRAFT_LOGIT)
# An entry of `draft_maxima` holds a score above these bits. They hold the token's id, inverted so that a tie goes to
# the lowest id.
_TOKEN_BITS = tl.constexpr(31)
_TOKEN_MASK = tl.constexpr(2**31 - 1)

_MAX_BLOCK_TOKENS = 1024
# Several programs with tiles of this size fit on an SM, so some load weights while the others sample.
_PROJECTION_TILE_BYTES = 32 << 10
_MAX_MARKOV_BLOCK_TOKENS = 64
# Each size is a variant to compile. A padded sequence costs as much as a real one, about a microsecond.
_MARKOV_BLOCK_SEQS = (1, 8, 32)
_MIN_DOT_DEPTH = 16
_COLLECT_BLOCK = 128


class _DraftState(NamedTuple):
    """What the kernels need of `SamplerState`."""

    seq_indices_ptr: tl.tensor  # [num_seqs] int32
    lengths_ptr: tl.tensor  # [num_rows] int32
    float_params_ptr: tl.tensor  # [num_rows, NUM_FLOAT_PARAMS] float32
    int_params_ptr: tl.tensor  # [num_rows, NUM_INT_PARAMS] int64
    draft_logits_ptr: tl.tensor | None  # [num_rows, MAX_NUM_DRAFTS, VOCAB_SIZE] float16
    # [num_rows, MAX_NUM_DRAFTS] int64. It is indexed by the row in the batch, since padding repeats its `seq_idx`.
    maxima_ptr: tl.tensor
    MAX_NUM_DRAFTS: tl.constexpr
    VOCAB_SIZE: tl.constexpr


def _build_draft_state(seq_indices: Tensor, state: SamplerState) -> _DraftState:
    return _DraftState(
        seq_indices_ptr=seq_indices,
        lengths_ptr=state.lengths,
        float_params_ptr=state.float_params,
        int_params_ptr=state.int_params,
        draft_logits_ptr=state.draft_logits,
        maxima_ptr=state.draft_maxima,
        MAX_NUM_DRAFTS=cached_constexpr(state.draft_maxima.shape[1]),
        VOCAB_SIZE=cached_constexpr(state.logit_bias.shape[1]),
    )


@triton.jit
def _score_drafts(
    state: _DraftState, rows: tl.tensor, depth: int, token_ids: tl.tensor, logits: tl.tensor
) -> tl.tensor:
    """If a sequence samples, this stores its logits and adds the noise to them. The tensors broadcast."""
    scores = nan_to_num(logits)
    if state.draft_logits_ptr is not None:
        seq_indices = tl.load(state.seq_indices_ptr + rows)
        temperature = tl.load(state.float_params_ptr + seq_indices * NUM_FLOAT_PARAMS + TEMPERATURE)
        int_params_ptrs = state.int_params_ptr + seq_indices * NUM_INT_PARAMS
        key = tl.where(tl.load(int_params_ptrs + IS_DRAFT_INVARIANT) != 0, TARGET_NOISE_KEY, depth + _DRAFT_NOISE)
        position = tl.load(state.lengths_ptr + seq_indices) + 1 + depth
        noise = gumbel_noise(tl.load(int_params_ptrs + SEED), key, position, token_ids)

        # The draft comes from the stored float16 logits, so that verification sees its exact distribution.
        draft_logits = tl.minimum(tl.maximum(scores, -_MAX_DRAFT_LOGIT), _MAX_DRAFT_LOGIT).to(tl.float16)
        offsets = (seq_indices.to(tl.int64) * state.MAX_NUM_DRAFTS + depth) * state.VOCAB_SIZE + token_ids
        tl.store(
            state.draft_logits_ptr + offsets,
            draft_logits,
            tl.where(temperature > 0, token_ids < state.VOCAB_SIZE, False),
        )
        scores = tl.where(temperature > 0, draft_logits.to(tl.float32) + temperature * noise, scores)
    return scores


@triton.jit
def _pack(scores: tl.tensor, token_ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """Packs scores with their tokens into positive integers of the same order. Beyond the vocabulary they are 0."""
    bits = scores.to(tl.int32, bitcast=True)
    ordered = (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)
    packed = (ordered.to(tl.int64) << _TOKEN_BITS) | (token_ids ^ _TOKEN_MASK)
    return tl.where(token_ids < VOCAB_SIZE, packed, 0)


@triton.jit
def _unpack_token(packed: tl.tensor) -> tl.tensor:
    return (packed & _TOKEN_MASK).to(tl.int32) ^ _TOKEN_MASK


@triton.jit(do_not_specialize=["depth"])
def _sample_draft_kernel(
    logits_ptr: tl.tensor,  # [num_seqs, VOCAB_SIZE] float32
    depth: int,
    state: _DraftState,
    BLOCK_V: tl.constexpr,
) -> None:
    """Each program scores one block for one sequence, in the first column of the maxima.

    The grid is (num_seqs, num_blocks).
    """
    pdl_wait()
    row = tl.program_id(0)
    token_ids = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    logits = tl.load(logits_ptr + row.to(tl.int64) * state.VOCAB_SIZE + token_ids, token_ids < state.VOCAB_SIZE, 0.0)
    scores = _score_drafts(state, row, depth, token_ids, logits)
    best = tl.max(_pack(scores, token_ids, state.VOCAB_SIZE))
    tl.atomic_max(state.maxima_ptr + row * state.MAX_NUM_DRAFTS, best, sem="relaxed")


@triton.jit(do_not_specialize=["first_ids_stride", "num_seqs", "num_drafts", "depth"])
def _sample_markov_draft_kernel(
    base_logits_ptr: tl.tensor,  # [num_seqs, num_drafts, VOCAB_SIZE] float32
    first_ids_ptr: tl.tensor,  # [num_seqs] int32
    embeddings_ptr: tl.tensor,  # [VOCAB_SIZE, RANK]
    projection_ptr: tl.tensor,  # [VOCAB_SIZE, RANK]
    first_ids_stride: int,
    num_seqs: int,
    num_drafts: int,
    depth: int,
    state: _DraftState,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_SEQS: tl.constexpr,
) -> None:
    """Each program adds the Markov head's term to one block of every sequence's logits at `depth`, and scores them.

    The grid is (num_blocks,).
    """
    VOCAB_SIZE: tl.constexpr = state.VOCAB_SIZE
    # Successive drafts go through the weights in opposite directions, so each starts with those that are in L2.
    block_idx = tl.where(depth % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    token_ids = block_idx * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    in_vocab = token_ids < VOCAB_SIZE
    channels = tl.arange(0, BLOCK_RANK)
    projection_ptrs = projection_ptr + token_ids.to(tl.int64) * RANK + channels[None, :]
    projection = tl.load(projection_ptrs, in_vocab & (channels[None, :] < RANK), 0.0)
    pdl_wait()

    for first_row in tl.range(0, num_seqs, BLOCK_SEQS, num_stages=1):
        # The last sequence is repeated as padding, which cannot change its maximum.
        rows = tl.minimum(first_row + tl.arange(0, BLOCK_SEQS), num_seqs - 1)
        maxima_ptrs = state.maxima_ptr + rows * state.MAX_NUM_DRAFTS + depth
        base_rows = (rows * num_drafts + depth).to(tl.int64)
        base_logits = tl.load(base_logits_ptr + base_rows[None, :] * VOCAB_SIZE + token_ids, in_vocab, 0.0)

        previous_drafts = _unpack_token(tl.load(maxima_ptrs - 1, depth > 0, 0))
        previous_ids = tl.where(depth > 0, previous_drafts, tl.load(first_ids_ptr + rows * first_ids_stride))
        embedding_ptrs = embeddings_ptr + previous_ids[None, :].to(tl.int64) * RANK + channels[:, None]
        embeddings = tl.load(embedding_ptrs, channels[:, None] < RANK, 0.0)

        logits = base_logits + tl.dot(projection, embeddings, input_precision="ieee")  # [BLOCK_V, BLOCK_SEQS]
        scores = _score_drafts(state, rows[None, :], depth, token_ids, logits)
        best = tl.max(_pack(scores, token_ids, VOCAB_SIZE), axis=0)
        tl.atomic_max(maxima_ptrs, best, sem="relaxed")


@triton.jit(do_not_specialize=["num_seqs", "num_drafts"])
def _collect_drafts_kernel(
    draft_ids_ptr: tl.tensor,  # [num_seqs, num_drafts] int32
    maxima_ptr: tl.tensor,  # [num_rows, MAX_NUM_DRAFTS] int64
    num_seqs: int,
    num_drafts: int,
    MAX_NUM_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program turns BLOCK maxima into drafts, and leaves zeros for the next operation."""
    pdl_wait()
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_draft = offsets < num_seqs * num_drafts
    maxima_ptrs = maxima_ptr + offsets // num_drafts * MAX_NUM_DRAFTS + offsets % num_drafts
    packed = tl.atomic_xchg(maxima_ptrs, 0, is_draft, sem="relaxed")
    tl.store(draft_ids_ptr + offsets, _unpack_token(packed), is_draft)


def _collect_drafts(seq_indices: Tensor, num_drafts: int, state: SamplerState) -> Tensor:
    """Returns the [num_seqs, num_drafts] int32 drafts that the first columns of the maxima hold."""
    num_seqs = len(seq_indices)
    draft_ids = empty_indices_like(seq_indices[:, None].expand(num_seqs, num_drafts))
    launch(
        _collect_drafts_kernel,
        (cdiv(num_seqs * num_drafts, _COLLECT_BLOCK),),
        draft_ids,
        state.draft_maxima,
        num_seqs,
        num_drafts,
        MAX_NUM_DRAFTS=state.draft_maxima.shape[1],
        BLOCK=_COLLECT_BLOCK,
    )
    return draft_ids


def sample_drafts(logits: Tensor, seq_indices: Tensor, depth: int, state: SamplerState) -> Tensor:
    num_seqs, vocab_size = logits.shape
    block_size = next_power_of_2(vocab_size, maximum=_MAX_BLOCK_TOKENS)
    draft_state = _build_draft_state(seq_indices, state)
    grid = (num_seqs, cdiv(vocab_size, block_size))
    launch(_sample_draft_kernel, grid, logits, depth, draft_state, BLOCK_V=block_size)
    return _collect_drafts(seq_indices, 1, state).view(num_seqs)


def sample_markov_drafts(
    base_logits: Tensor, seq_indices: Tensor, first_ids: Tensor, markov: MarkovHead, state: SamplerState
) -> Tensor:
    num_seqs, num_drafts, vocab_size = base_logits.shape
    rank = markov.projection.shape[1]
    block_rank = next_power_of_2(rank, minimum=_MIN_DOT_DEPTH)
    tile_tokens = max(_PROJECTION_TILE_BYTES // (block_rank * markov.projection.itemsize), 1)
    block_size = min(tile_tokens, _MAX_MARKOV_BLOCK_TOKENS)
    block_seqs = next((size for size in _MARKOV_BLOCK_SEQS if size >= num_seqs), _MARKOV_BLOCK_SEQS[-1])
    draft_state = _build_draft_state(seq_indices, state)
    for depth in range(num_drafts):
        launch(
            _sample_markov_draft_kernel,
            (cdiv(vocab_size, block_size),),
            base_logits,
            first_ids,
            markov.embeddings,
            markov.projection,
            first_ids.stride(0),
            num_seqs,
            num_drafts,
            depth,
            draft_state,
            RANK=rank,
            BLOCK_RANK=block_rank,
            BLOCK_V=block_size,
            BLOCK_SEQS=min(block_seqs, tile_tokens),
        )
    return _collect_drafts(seq_indices, num_drafts, state)
