"""The Triton kernels for sampling, and their launchers.

A pass over the vocabulary is split into blocks, and each program stores its block's maximum and argmax. A last kernel
reduces the blocks to one token.

A "sample" is one row of logits, which gives one token. Its "depth" is the number of its sequence's drafts that precede
it. The tensors with `num_rows` rows are those of `SamplerState`, and are indexed by `seq_idx`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import log1p
from rorqual.ops.common.launch import cached_constexpr, empty_indices_like, launch, next_power_of_2, pdl_wait
from rorqual.ops.sampling.state import (
    ACCEPTANCE_NOISE,
    DRAFT_NOISE,
    GENERATED,
    MIN_RECOVERY_FRACTION,
    MIN_SCALED_LOGIT,
    MIN_TEMPERATURE,
    NO_TOKEN,
    NOT_FINITE,
    REJECTED,
    STOP_TOKEN,
    TARGET_NOISE,
    FloatParams,
    IntParams,
    SamplerState,
)
from rorqual.sizes import cdiv

# A kernel can read a global only if it is a constexpr.
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_REJECTED = tl.constexpr(REJECTED)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_STOP_TOKEN = tl.constexpr(STOP_TOKEN)
_GENERATED = tl.constexpr(GENERATED)
_MIN_SCALED_LOGIT = tl.constexpr(MIN_SCALED_LOGIT)
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)
_MIN_RECOVERY_FRACTION = tl.constexpr(MIN_RECOVERY_FRACTION)
_TARGET_NOISE = tl.constexpr(TARGET_NOISE)
_DRAFT_NOISE = tl.constexpr(DRAFT_NOISE)
_ACCEPTANCE_NOISE = tl.constexpr(ACCEPTANCE_NOISE)
_FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)

# The columns of `SamplerState.float_params`.
_NUM_FLOAT_PARAMS = tl.constexpr(len(FloatParams._fields))
_TEMPERATURE = tl.constexpr(FloatParams._fields.index("temperature"))
_TOP_P = tl.constexpr(FloatParams._fields.index("top_p"))
_LOG_MIN_P = tl.constexpr(FloatParams._fields.index("log_min_p"))
_REPETITION_PENALTY = tl.constexpr(FloatParams._fields.index("repetition_penalty"))
_PRESENCE_PENALTY = tl.constexpr(FloatParams._fields.index("presence_penalty"))
_FREQUENCY_PENALTY = tl.constexpr(FloatParams._fields.index("frequency_penalty"))

# The columns of `SamplerState.int_params`.
_NUM_INT_PARAMS = tl.constexpr(len(IntParams._fields))
_SEED = tl.constexpr(IntParams._fields.index("seed"))
_TOP_K = tl.constexpr(IntParams._fields.index("top_k"))
_FIRST_STOP_POSITION = tl.constexpr(IntParams._fields.index("first_stop_position"))
_NEEDS_PENALTIES = tl.constexpr(IntParams._fields.index("needs_penalties"))
_IS_DRAFT_INVARIANT = tl.constexpr(IntParams._fields.index("is_draft_invariant"))

# The columns of a sample's statistics, which `_cutoff_and_verify_kernel` passes to `_gumbel_sample_kernel`.
_NUM_STATS = tl.constexpr(3)
_MAX_LOGIT = tl.constexpr(0)
_CUTOFF = tl.constexpr(1)
_LOG_MASS_RATIO = tl.constexpr(2)

_MAX_ARGMAX_BLOCK = 2048
_MAX_CUTOFF_BLOCK = 8192
_CUTOFF_LOGITS_PER_WARP = 512


class _BlockMaxima(NamedTuple):
    """The largest value in each block of the vocabulary, and its token, for each sample."""

    values_ptr: tl.tensor  # [num_samples, NUM_BLOCKS] float32
    token_ids_ptr: tl.tensor  # [num_samples, NUM_BLOCKS] int32
    NUM_BLOCKS: tl.constexpr
    PADDED_NUM_BLOCKS: tl.constexpr  # NUM_BLOCKS, rounded up to a power of two.
    BLOCK_V: tl.constexpr
    VOCAB_SIZE: tl.constexpr


def _allocate_block_maxima(logits: Tensor) -> _BlockMaxima:
    num_samples, vocab_size = logits.shape
    block_size = next_power_of_2(vocab_size, maximum=_MAX_ARGMAX_BLOCK)
    num_blocks = cdiv(vocab_size, block_size)
    values = logits.new_empty(num_samples, num_blocks)
    return _BlockMaxima(
        values_ptr=values,
        token_ids_ptr=torch.empty_like(values, dtype=torch.int32),
        NUM_BLOCKS=cached_constexpr(num_blocks),
        PADDED_NUM_BLOCKS=cached_constexpr(next_power_of_2(num_blocks)),
        BLOCK_V=cached_constexpr(block_size),
        VOCAB_SIZE=cached_constexpr(vocab_size),
    )


@triton.jit
def _block_token_ids(maxima: _BlockMaxima) -> tl.tensor:
    """Returns the token ids of this program's block of the vocabulary. The last block may reach beyond it."""
    return tl.program_id(1) * maxima.BLOCK_V + tl.arange(0, maxima.BLOCK_V)


@triton.jit
def _store_block_argmax(maxima: _BlockMaxima, values: tl.tensor) -> None:
    _store_block_max(maxima, values, _block_token_ids(maxima))


@triton.jit
def _store_block_max(maxima: _BlockMaxima, values: tl.tensor, labels: tl.tensor) -> None:
    """Stores the largest of this block's values, and the lowest label that has that value. A NaN counts as -inf."""
    token_ids = _block_token_ids(maxima)
    offset = tl.program_id(0) * maxima.NUM_BLOCKS + tl.program_id(1)
    values = tl.where((values == values) & (token_ids < maxima.VOCAB_SIZE), values, -float("inf"))
    max_value = tl.max(values)
    tl.store(maxima.values_ptr + offset, max_value)
    tl.store(maxima.token_ids_ptr + offset, tl.min(tl.where(values == max_value, labels, maxima.VOCAB_SIZE - 1)))


@triton.jit
def _load_block_maxima(maxima: _BlockMaxima) -> tuple[tl.tensor, tl.tensor]:
    """Loads the maxima and tokens of all blocks of this program's sample. The last block is repeated as padding."""
    row_offset = tl.program_id(0) * maxima.NUM_BLOCKS
    offsets = row_offset + tl.minimum(tl.arange(0, maxima.PADDED_NUM_BLOCKS), maxima.NUM_BLOCKS - 1)
    return tl.load(maxima.values_ptr + offsets), tl.load(maxima.token_ids_ptr + offsets)


@triton.jit
def _final_argmax_kernel(
    maxima: _BlockMaxima,
    out_ptr: tl.tensor,  # [num_samples] int32
) -> None:
    """Each program reduces one sample's block maxima to a token. A tie goes to the lowest token id.

    The grid is (num_samples,).
    """
    pdl_wait()
    values, token_ids = _load_block_maxima(maxima)
    tl.store(out_ptr + tl.program_id(0), tl.min(tl.where(values == tl.max(values), token_ids, maxima.VOCAB_SIZE - 1)))


@triton.jit
def _mix_bits(x: tl.tensor) -> tl.tensor:
    """Applies MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _uniform_noise(seed: tl.tensor, key: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """Hashes (seed, key, position, token id) to a float32 strictly between 0 and 1, exactly as the reference does."""
    seed_hash = _mix_bits(seed.to(tl.uint32) + 0x9E3779B9)
    inner_hash = _mix_bits(seed_hash ^ position.to(tl.uint32)) ^ tl.cast(key, tl.uint32)
    outer_hash = _mix_bits(_mix_bits((seed >> 32).to(tl.uint32) + 0x7F4A7C15) + inner_hash)
    bits = _mix_bits(_mix_bits(token_ids.to(tl.uint32) ^ inner_hash) + outer_hash)
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _gumbel_noise(seed: tl.tensor, key: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    return -tl.log(-log1p(-_uniform_noise(seed, key, position, token_ids)))


@triton.jit
def _nan_to_num(logits: tl.tensor) -> tl.tensor:
    """Clamps infinities to the finite range, and turns NaN into -inf, like torch's `nan_to_num(-inf)`."""
    return tl.where(logits == logits, tl.minimum(tl.maximum(logits, -_FLOAT32_MAX), _FLOAT32_MAX), -float("inf"))


@triton.jit
def _apply_penalties(
    logits: tl.tensor, history: tl.tensor, logit_bias: tl.tensor, float_params_ptr: tl.tensor, forbid_stop: tl.tensor
) -> tl.tensor:
    """Applies the bias, the three penalties and `min_tokens`. `float_params_ptr` points to the sequence's row."""
    repetition_penalty = tl.load(float_params_ptr + _REPETITION_PENALTY)
    presence_penalty = tl.load(float_params_ptr + _PRESENCE_PENALTY)
    frequency_penalty = tl.load(float_params_ptr + _FREQUENCY_PENALTY)
    output_counts = history // _GENERATED

    logits += logit_bias
    penalized = tl.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)
    is_repeat = (history | _STOP_TOKEN) != _STOP_TOKEN
    logits = tl.where(is_repeat, penalized, logits)
    logits = logits - frequency_penalty * output_counts - presence_penalty * (output_counts > 0)
    is_forbidden = forbid_stop & ((history & _STOP_TOKEN) != 0)
    return tl.where(is_forbidden, -float("inf"), _nan_to_num(logits))


@triton.jit
def _process_logits_kernel(
    logits_ptr: tl.tensor,  # [num_samples, vocab_size] float32
    seq_indices_ptr: tl.tensor,  # [num_samples] int32
    draft_depths_ptr: tl.tensor,  # [num_samples] int32
    lengths_ptr: tl.tensor,  # [num_rows] int32
    next_input_ids_ptr: tl.tensor,  # [num_rows, 1 + NUM_SPECULATIVE_TOKENS] int32
    float_params_ptr: tl.tensor,  # [num_rows, _NUM_FLOAT_PARAMS] float32
    int_params_ptr: tl.tensor,  # [num_rows, _NUM_INT_PARAMS] int64
    token_history_ptr: tl.tensor,  # [num_rows, vocab_size] int32
    logit_bias_ptr: tl.tensor,  # [num_rows, vocab_size] float32
    bitmask_ranges_ptr: tl.tensor,  # [num_rows, 2] int32
    bitmasks_ptr: tl.tensor,  # [max_num_samples, cdiv(vocab_size, 32)] int32
    processed_logits_ptr: tl.tensor,  # [num_samples, vocab_size] float32
    maxima: _BlockMaxima,
    NUM_SPECULATIVE_TOKENS: tl.constexpr,
) -> None:
    """Each program applies the bias, the penalties and the bitmask to one block of one sample.

    The grid is (num_samples, NUM_BLOCKS). The stored block maxima give the greedy token. A logit that is not finite is
    stored with the label NOT_FINITE and the value +inf. No other logit has that value, so the result is NOT_FINITE.
    """
    pdl_wait()
    VOCAB_SIZE: tl.constexpr = maxima.VOCAB_SIZE
    sample_idx = tl.program_id(0).to(tl.int64)
    token_ids = _block_token_ids(maxima)
    seq_idx = tl.load(seq_indices_ptr + sample_idx).to(tl.int64)
    depth = tl.load(draft_depths_ptr + sample_idx)
    in_vocab = token_ids < VOCAB_SIZE
    logits = tl.load(logits_ptr + sample_idx * VOCAB_SIZE + token_ids, in_vocab, 0.0)
    is_finite = tl.abs(logits) <= _FLOAT32_MAX
    num_bitmasks = tl.load(bitmask_ranges_ptr + 2 * seq_idx + 1)

    if tl.load(int_params_ptr + seq_idx * _NUM_INT_PARAMS + _NEEDS_PENALTIES) != 0:
        history = tl.load(token_history_ptr + seq_idx * VOCAB_SIZE + token_ids, in_vocab, 0)
        logit_bias = tl.load(logit_bias_ptr + seq_idx * VOCAB_SIZE + token_ids, in_vocab)
        # The drafts before this sample count as generated.
        for draft_idx in range(depth):
            draft_id = tl.load(next_input_ids_ptr + seq_idx * (1 + NUM_SPECULATIVE_TOKENS) + 1 + draft_idx)
            history += tl.where(token_ids == draft_id, _GENERATED, 0)
        seq_float_params_ptr = float_params_ptr + seq_idx * _NUM_FLOAT_PARAMS
        position = tl.load(lengths_ptr + seq_idx) + depth
        forbid_stop = position < tl.load(int_params_ptr + seq_idx * _NUM_INT_PARAMS + _FIRST_STOP_POSITION)
        logits = _apply_penalties(logits, history, logit_bias, seq_float_params_ptr, forbid_stop)

    if depth < num_bitmasks:
        bitmask_idx = (tl.load(bitmask_ranges_ptr + 2 * seq_idx) + depth).to(tl.int64)
        bitmask_ptr = bitmasks_ptr + bitmask_idx * ((VOCAB_SIZE + 31) // 32)
        words = tl.load(bitmask_ptr + token_ids // 32, in_vocab, 0)
        is_allowed = ((words >> (token_ids % 32)) & 1) != 0
        logits = tl.where(is_allowed, logits, -float("inf"))

    tl.store(processed_logits_ptr + sample_idx * VOCAB_SIZE + token_ids, logits, in_vocab)
    _store_block_max(maxima, tl.where(is_finite, logits, float("inf")), tl.where(is_finite, token_ids, _NOT_FINITE))


@triton.jit
def _scan_row(
    row: tl.tuple, threshold: tl.tensor, SUM_MASS: tl.constexpr, VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr
) -> tl.tuple:
    """Compares a whole row's scaled logits with a threshold. `row` is (logits_ptr, max_logit, temperature).

    Returns three float32 scalars: the number of values at or above the threshold (with SUM_MASS, the sum of their
    exponentials instead), the lowest of those values, and the highest value below the threshold.
    """
    logits_ptr, max_logit, temperature = row
    total = tl.zeros((BLOCK_V,), tl.float32)
    lowest_above = tl.zeros((BLOCK_V,), tl.float32)
    highest_below = tl.full((BLOCK_V,), -float("inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK_V):
        token_ids = start + tl.arange(0, BLOCK_V)
        logits = tl.load(logits_ptr + token_ids, token_ids < VOCAB_SIZE, -float("inf")).to(tl.float32)
        scaled = (logits - max_logit) / temperature
        total += tl.where(scaled >= threshold, tl.exp(scaled) if SUM_MASS else 1.0, 0.0)
        lowest_above = tl.where(scaled >= threshold, tl.minimum(lowest_above, scaled), lowest_above)
        highest_below = tl.where(scaled < threshold, tl.maximum(highest_below, scaled), highest_below)
    return tl.sum(total), tl.min(lowest_above), tl.max(highest_below)


@triton.jit
def _sum_mass(row: tl.tuple, cutoff: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tensor:
    """Returns the sum of the exponentials of a row's scaled logits at or above `cutoff`."""
    return _scan_row(row, cutoff, True, VOCAB_SIZE, BLOCK_V)[0]


@triton.jit
def _find_cutoff(
    row: tl.tuple,
    low: tl.tensor,
    target: tl.tensor,
    SUM_MASS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tl.tensor:
    """Bisects [low, 0] for the highest cutoff at which the count or mass of the kept logits reaches `target`.

    Each scan moves a bound to a value that occurs in the row, so few scans are needed.
    """
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        # Between two adjacent floats, the middle can round down to `low`.
        threshold = tl.where(middle > low, middle, high)
        total, lowest_above, highest_below = _scan_row(row, threshold, SUM_MASS, VOCAB_SIZE, BLOCK_V)
        low = tl.where(total >= target, lowest_above, low)
        high = tl.where(total >= target, high, highest_below)
    return low


@triton.jit
def _cutoff_and_verify_kernel(
    processed_logits_ptr: tl.tensor,  # [num_samples, vocab_size] float32
    seq_indices_ptr: tl.tensor,  # [num_samples] int32
    draft_depths_ptr: tl.tensor,  # [num_samples] int32
    lengths_ptr: tl.tensor,  # [num_rows] int32
    next_input_ids_ptr: tl.tensor,  # [num_rows, 1 + NUM_SPECULATIVE_TOKENS] int32
    float_params_ptr: tl.tensor,  # [num_rows, _NUM_FLOAT_PARAMS] float32
    int_params_ptr: tl.tensor,  # [num_rows, _NUM_INT_PARAMS] int64
    draft_logits_ptr: tl.tensor | None,  # [num_rows, NUM_SPECULATIVE_TOKENS, vocab_size] float16
    stats_ptr: tl.tensor,  # [num_samples, _NUM_STATS] float32
    verdicts_ptr: tl.tensor,  # [num_samples] int32
    maxima: _BlockMaxima,
    NUM_SPECULATIVE_TOKENS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Each program finds one sample's cutoff for min-p, top-k and top-p, and verifies its draft.

    The grid is (num_samples,). The verdict is the draft's token id if it is accepted, REJECTED if not, and NO_TOKEN if
    no rejection sampling applies. A greedy sample stores nothing.
    """
    pdl_wait()
    VOCAB_SIZE: tl.constexpr = maxima.VOCAB_SIZE
    sample_idx = tl.program_id(0).to(tl.int64)
    seq_idx = tl.load(seq_indices_ptr + sample_idx).to(tl.int64)
    depth = tl.load(draft_depths_ptr + sample_idx)
    processed_logits_ptr += sample_idx * VOCAB_SIZE
    float_params_ptr += seq_idx * _NUM_FLOAT_PARAMS
    int_params_ptr += seq_idx * _NUM_INT_PARAMS

    if tl.load(float_params_ptr + _TEMPERATURE) > 0:
        max_logit = tl.max(_load_block_maxima(maxima)[0])
        temperature = tl.maximum(tl.load(float_params_ptr + _TEMPERATURE), _MIN_TEMPERATURE)
        row = (processed_logits_ptr, max_logit, temperature)
        cutoff = tl.maximum(tl.load(float_params_ptr + _LOG_MIN_P), _MIN_SCALED_LOGIT)
        top_k = tl.load(int_params_ptr + _TOP_K)
        top_p = tl.load(float_params_ptr + _TOP_P)
        # An infinite maximum marks a NOT_FINITE sample, which needs no cutoff.
        if (top_k > 0) & (max_logit <= _FLOAT32_MAX):
            cutoff = _find_cutoff(row, cutoff, top_k.to(tl.float32), False, VOCAB_SIZE, BLOCK_V)
        if (top_p < 1) & (max_logit <= _FLOAT32_MAX):
            top_p_mass = top_p * _sum_mass(row, cutoff, VOCAB_SIZE, BLOCK_V)
            cutoff = _find_cutoff(row, cutoff, top_p_mass, True, VOCAB_SIZE, BLOCK_V)

        verdict = tl.full((), _NO_TOKEN, tl.int32)
        log_mass_ratio = tl.zeros((), tl.float32)
        if draft_logits_ptr is not None:
            draft_logits_ptr += (seq_idx * NUM_SPECULATIVE_TOKENS + depth) * VOCAB_SIZE
            may_verify = (depth < NUM_SPECULATIVE_TOKENS) & (tl.load(int_params_ptr + _IS_DRAFT_INVARIANT) == 0)
            draft_id_ptr = next_input_ids_ptr + seq_idx * (1 + NUM_SPECULATIVE_TOKENS) + 1 + depth
            draft_id = tl.load(draft_id_ptr, may_verify, _NO_TOKEN)
            if draft_id >= 0:
                # For any token, log(q / p) is its draft logit - its scaled target logit + log_mass_ratio.
                target_mass = _sum_mass(row, cutoff, VOCAB_SIZE, BLOCK_V)
                draft_mass = _sum_mass((draft_logits_ptr, 0.0, 1.0), _MIN_SCALED_LOGIT, VOCAB_SIZE, BLOCK_V)
                log_mass_ratio = tl.log(target_mass / draft_mass)
                target_logit = (tl.load(processed_logits_ptr + draft_id) - max_logit) / temperature
                draft_logit = tl.load(draft_logits_ptr + draft_id).to(tl.float32)
                q_over_p = tl.exp(draft_logit - target_logit + log_mass_ratio)

                seed = tl.load(int_params_ptr + _SEED)
                position = tl.load(lengths_ptr + seq_idx) + depth
                uniform = _uniform_noise(seed, _ACCEPTANCE_NOISE, position, tl.zeros((), tl.int32))
                is_accepted = (target_logit >= cutoff) & (uniform * q_over_p < 1)
                verdict = tl.where(is_accepted, draft_id, _REJECTED)

        stats_ptr += sample_idx * _NUM_STATS
        tl.store(stats_ptr + _MAX_LOGIT, max_logit)
        tl.store(stats_ptr + _CUTOFF, cutoff)
        tl.store(stats_ptr + _LOG_MASS_RATIO, log_mass_ratio)
        tl.store(verdicts_ptr + sample_idx, verdict)


@triton.jit
def _gumbel_sample_kernel(
    processed_logits_ptr: tl.tensor,  # [num_samples, vocab_size] float32
    seq_indices_ptr: tl.tensor,  # [num_samples] int32
    draft_depths_ptr: tl.tensor,  # [num_samples] int32
    lengths_ptr: tl.tensor,  # [num_rows] int32
    float_params_ptr: tl.tensor,  # [num_rows, _NUM_FLOAT_PARAMS] float32
    int_params_ptr: tl.tensor,  # [num_rows, _NUM_INT_PARAMS] int64
    draft_logits_ptr: tl.tensor | None,  # [num_rows, NUM_SPECULATIVE_TOKENS, vocab_size] float16
    stats_ptr: tl.tensor,  # [num_samples, _NUM_STATS] float32
    verdicts_ptr: tl.tensor,  # [num_samples] int32
    maxima: _BlockMaxima,
    NUM_SPECULATIVE_TOKENS: tl.constexpr,
) -> None:
    """Each program adds Gumbel noise to one block of one sample, and replaces the block's maximum.

    The grid is (num_samples, NUM_BLOCKS).
    """
    pdl_wait()
    VOCAB_SIZE: tl.constexpr = maxima.VOCAB_SIZE
    sample_idx = tl.program_id(0).to(tl.int64)
    token_ids = _block_token_ids(maxima)
    seq_idx = tl.load(seq_indices_ptr + sample_idx).to(tl.int64)
    depth = tl.load(draft_depths_ptr + sample_idx)
    in_vocab = token_ids < VOCAB_SIZE
    temperature = tl.load(float_params_ptr + seq_idx * _NUM_FLOAT_PARAMS + _TEMPERATURE)
    stats_ptr += sample_idx * _NUM_STATS
    max_logit = tl.load(stats_ptr + _MAX_LOGIT, temperature > 0, float("inf"))

    # A greedy or NOT_FINITE sample keeps the maxima that `_process_logits_kernel` stored.
    if max_logit <= _FLOAT32_MAX:
        logits = tl.load(processed_logits_ptr + sample_idx * VOCAB_SIZE + token_ids, in_vocab)
        scaled = (logits - max_logit) / tl.maximum(temperature, _MIN_TEMPERATURE)
        is_kept = scaled >= tl.load(stats_ptr + _CUTOFF)
        if draft_logits_ptr is not None:
            verdict = tl.load(verdicts_ptr + sample_idx)
            is_kept = tl.where(verdict >= 0, token_ids == verdict, is_kept)
            if verdict == _REJECTED:
                # The sample comes from max(p - q, 0), which is p * max(1 - q / p, 0).
                draft_row_ptr = draft_logits_ptr + (seq_idx * NUM_SPECULATIVE_TOKENS + depth) * VOCAB_SIZE
                draft_logits = tl.load(draft_row_ptr + token_ids, in_vocab).to(tl.float32)
                q_over_p = tl.exp(draft_logits - scaled + tl.load(stats_ptr + _LOG_MASS_RATIO))
                scaled += tl.log(tl.maximum(1 - q_over_p, _MIN_RECOVERY_FRACTION))

        seed = tl.load(int_params_ptr + seq_idx * _NUM_INT_PARAMS + _SEED)
        position = tl.load(lengths_ptr + seq_idx) + depth
        noise = _gumbel_noise(seed, _TARGET_NOISE, position, token_ids)
        _store_block_argmax(maxima, tl.where(is_kept, scaled + noise, -float("inf")))


def sample(logits: Tensor, seq_indices: Tensor, draft_depths: Tensor, state: SamplerState) -> Tensor:
    num_samples, vocab_size = logits.shape
    num_speculative_tokens = state.next_input_ids.shape[1] - 1
    maxima = _allocate_block_maxima(logits)
    processed_logits = torch.empty_like(logits)
    token_ids = seq_indices.new_empty(num_samples)
    stats = logits.new_empty(num_samples, _NUM_STATS.value)
    verdicts = seq_indices.new_empty(num_samples)
    block_grid = maxima.values_ptr.shape
    cutoff_block_size = next_power_of_2(vocab_size, maximum=_MAX_CUTOFF_BLOCK)

    launch(
        _process_logits_kernel,
        block_grid,
        logits,
        seq_indices,
        draft_depths,
        state.lengths,
        state.next_input_ids,
        state.float_params,
        state.int_params,
        state.token_history,
        state.logit_bias,
        state.bitmask_ranges,
        state.bitmasks,
        processed_logits,
        maxima,
        NUM_SPECULATIVE_TOKENS=num_speculative_tokens,
    )
    launch(
        _cutoff_and_verify_kernel,
        (num_samples,),
        processed_logits,
        seq_indices,
        draft_depths,
        state.lengths,
        state.next_input_ids,
        state.float_params,
        state.int_params,
        state.draft_logits,
        stats,
        verdicts,
        maxima,
        NUM_SPECULATIVE_TOKENS=num_speculative_tokens,
        BLOCK_V=cutoff_block_size,
        num_warps=max(cutoff_block_size // _CUTOFF_LOGITS_PER_WARP, 1),
    )
    launch(
        _gumbel_sample_kernel,
        block_grid,
        processed_logits,
        seq_indices,
        draft_depths,
        state.lengths,
        state.float_params,
        state.int_params,
        state.draft_logits,
        stats,
        verdicts,
        maxima,
        NUM_SPECULATIVE_TOKENS=num_speculative_tokens,
    )
    launch(_final_argmax_kernel, (num_samples,), maxima, token_ids, num_warps=1)
    return token_ids


@triton.jit
def _load_drafter_logits(logits_ptr: tl.tensor, maxima: _BlockMaxima) -> tl.tensor:
    token_ids = _block_token_ids(maxima)
    row_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * maxima.VOCAB_SIZE
    return _nan_to_num(tl.load(row_ptr + token_ids, token_ids < maxima.VOCAB_SIZE))


@triton.jit
def _draft_argmax_kernel(
    logits_ptr: tl.tensor,  # [num_seqs, vocab_size] float32
    maxima: _BlockMaxima,
) -> None:
    """Each program stores the maximum of one block of a sequence's drafter logits.

    The grid is (num_seqs, NUM_BLOCKS).
    """
    pdl_wait()
    _store_block_argmax(maxima, _load_drafter_logits(logits_ptr, maxima))


@triton.jit(do_not_specialize=["depth"])
def _draft_gumbel_sample_kernel(
    logits_ptr: tl.tensor,  # [num_seqs, vocab_size] float32
    seq_indices_ptr: tl.tensor,  # [num_seqs] int32
    depth: int,
    lengths_ptr: tl.tensor,  # [num_rows] int32
    float_params_ptr: tl.tensor,  # [num_rows, _NUM_FLOAT_PARAMS] float32
    int_params_ptr: tl.tensor,  # [num_rows, _NUM_INT_PARAMS] int64
    draft_logits_ptr: tl.tensor,  # [num_rows, NUM_SPECULATIVE_TOKENS, vocab_size] float16
    greedy_maxima: _BlockMaxima,
    maxima: _BlockMaxima,
    NUM_SPECULATIVE_TOKENS: tl.constexpr,
) -> None:
    """Each program scales and stores one block of a sequence's drafter logits, and stores its maximum with noise.

    The grid is (num_seqs, NUM_BLOCKS).
    """
    pdl_wait()
    seq_idx = tl.load(seq_indices_ptr + tl.program_id(0)).to(tl.int64)
    token_ids = _block_token_ids(maxima)
    logits = _load_drafter_logits(logits_ptr, maxima)
    temperature = tl.load(float_params_ptr + seq_idx * _NUM_FLOAT_PARAMS + _TEMPERATURE)
    if temperature > 0:
        max_logit = tl.max(_load_block_maxima(greedy_maxima)[0])
        scaled = (logits - max_logit) / tl.maximum(temperature, _MIN_TEMPERATURE)
        draft_logits = tl.where(scaled > _MIN_SCALED_LOGIT, scaled, _MIN_SCALED_LOGIT).to(tl.float16)
        draft_row_ptr = draft_logits_ptr + (seq_idx * NUM_SPECULATIVE_TOKENS + depth) * maxima.VOCAB_SIZE
        tl.store(draft_row_ptr + token_ids, draft_logits, token_ids < maxima.VOCAB_SIZE)

        is_draft_invariant = tl.load(int_params_ptr + seq_idx * _NUM_INT_PARAMS + _IS_DRAFT_INVARIANT) != 0
        key = tl.where(is_draft_invariant, _TARGET_NOISE, _DRAFT_NOISE)
        # The draft comes from the stored float16 logits, so that verification sees its exact distribution.
        logits = draft_logits.to(tl.float32)
        seed = tl.load(int_params_ptr + seq_idx * _NUM_INT_PARAMS + _SEED)
        position = tl.load(lengths_ptr + seq_idx) + 1 + depth
        logits += _gumbel_noise(seed, key, position, token_ids)
    _store_block_argmax(maxima, logits)


def sample_drafts(logits: Tensor, seq_indices: Tensor, depth: int, state: SamplerState) -> Tensor:
    token_ids = empty_indices_like(seq_indices)
    maxima = _allocate_block_maxima(logits)
    block_grid = maxima.values_ptr.shape
    launch(_draft_argmax_kernel, block_grid, logits, maxima)

    if state.draft_logits is not None:
        # Every program reads all of its sequence's greedy maxima, so the noisy maxima need tensors of their own.
        greedy_maxima = maxima
        maxima = _allocate_block_maxima(logits)
        num_speculative_tokens = state.draft_logits.shape[1]
        launch(
            _draft_gumbel_sample_kernel,
            block_grid,
            logits,
            seq_indices,
            depth,
            state.lengths,
            state.float_params,
            state.int_params,
            state.draft_logits,
            greedy_maxima,
            maxima,
            NUM_SPECULATIVE_TOKENS=num_speculative_tokens,
        )
    launch(_final_argmax_kernel, (len(logits),), maxima, token_ids, num_warps=1)
    return token_ids


@triton.jit
def _accept_tokens_kernel(
    token_ids_ptr: tl.tensor,  # [num_samples] int32
    seq_indices_ptr: tl.tensor,  # [num_seqs] int32
    sample_starts_ptr: tl.tensor,  # [num_seqs + 1] int32
    lengths_ptr: tl.tensor,  # [num_rows] int32
    next_input_ids_ptr: tl.tensor,  # [num_rows, DECODE_QUERY_LEN] int32
    int_params_ptr: tl.tensor,  # [num_rows, _NUM_INT_PARAMS] int64
    token_history_ptr: tl.tensor,  # [num_rows, VOCAB_SIZE] int32
    last_indices_ptr: tl.tensor,  # [num_seqs] int32
    DECODE_QUERY_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_DEPTHS: tl.constexpr,
) -> None:
    """Each program commits the accepted samples of one sequence. The grid is (num_seqs,)."""
    pdl_wait()
    chunk_idx = tl.program_id(0)
    depths = tl.arange(0, BLOCK_DEPTHS)
    seq_idx = tl.load(seq_indices_ptr + chunk_idx).to(tl.int64)
    start = tl.load(sample_starts_ptr + chunk_idx)
    num_samples = tl.load(sample_starts_ptr + chunk_idx + 1) - start
    next_input_ids_ptr += seq_idx * DECODE_QUERY_LEN

    sampled_ids = tl.load(token_ids_ptr + start + depths, depths < num_samples, 0)
    # The last sample has no draft to match, so it always ends the accepted run.
    draft_ids = tl.load(next_input_ids_ptr + depths + 1, depths + 1 < num_samples, _NO_TOKEN)
    num_accepted = tl.min(tl.where(sampled_ids != draft_ids, depths, BLOCK_DEPTHS))
    is_dropped = (depths > num_accepted) & (depths < num_samples)
    follows_draft = tl.load(next_input_ids_ptr + depths, is_dropped, 0) >= 0
    markers = tl.where(follows_draft, _REJECTED, _NO_TOKEN)

    # Every thread must have loaded these tensors before any thread overwrites them.
    tl.debug_barrier()
    tl.store(token_ids_ptr + start + depths, markers, is_dropped)
    sampled_ids = tl.maximum(sampled_ids, 0)
    tl.store(next_input_ids_ptr, tl.sum(tl.where(depths == num_accepted, sampled_ids, 0)))
    tl.store(last_indices_ptr + chunk_idx, start + num_accepted)
    # One thread performs a scalar atomic, whereas every thread would perform a load and a store.
    tl.atomic_add(lengths_ptr + seq_idx, num_accepted)
    if tl.load(int_params_ptr + seq_idx * _NUM_INT_PARAMS + _NEEDS_PENALTIES) != 0:
        tl.atomic_add(token_history_ptr + seq_idx * VOCAB_SIZE + sampled_ids, _GENERATED, depths <= num_accepted)


def accept_tokens(token_ids: Tensor, seq_indices: Tensor, sample_starts: Tensor, state: SamplerState) -> Tensor:
    last_indices = empty_indices_like(seq_indices)
    decode_query_len = state.next_input_ids.shape[1]
    vocab_size = state.token_history.shape[1]
    launch(
        _accept_tokens_kernel,
        (len(seq_indices),),
        token_ids,
        seq_indices,
        sample_starts,
        state.lengths,
        state.next_input_ids,
        state.int_params,
        state.token_history,
        last_indices,
        DECODE_QUERY_LEN=decode_query_len,
        VOCAB_SIZE=vocab_size,
        BLOCK_DEPTHS=next_power_of_2(decode_query_len, minimum=32),
        num_warps=1,
    )
    return last_indices
