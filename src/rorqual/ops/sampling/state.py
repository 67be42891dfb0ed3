"""Defines the sampler's tensors, and the constants that its reference implementation and its kernels share."""

import math
from typing import NamedTuple

from torch import Tensor

# These markers take the place of a token id.
NO_TOKEN = -1  # There is no draft or sample at this position.
REJECTED = -2  # The sample followed a draft that was rejected.
NOT_FINITE = -3  # The sample's logits held a NaN or an infinity.

# An entry of `SamplerState.token_history` has two flag bits, and above them the count of the token in the output.
IN_PROMPT = 1
STOP_TOKEN = 2
GENERATED = 4

# A scaled logit is (logit - largest logit) / temperature. A token below this value can never be sampled, because
# the range of the Gumbel noise is too small to make up the difference.
MIN_SCALED_LOGIT = -64.0
MIN_TEMPERATURE = 1e-30
# After a rejection, each token keeps at least this fraction of p, in case rounding leaves nothing of max(p - q, 0).
MIN_RECOVERY_FRACTION = 1e-9
# Stored draft logits are clamped to this magnitude, so that float32 still resolves the noise that is added to them.
MAX_DRAFT_LOGIT = 256.0

# These keys select independent streams of noise for the same seed and position. A draft adds its depth to
# DRAFT_NOISE. A position that is drafted again then gets new noise, on which no earlier step can have depended.
TARGET_NOISE = 0
DRAFT_NOISE = 0x3C6EF372
ACCEPTANCE_NOISE = 0x5BE0CD19


class FloatParams(NamedTuple):
    """One sequence's row of `SamplerState.float_params`."""

    temperature: float  # 0 is greedy.
    top_p: float
    log_min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


class IntParams(NamedTuple):
    """One sequence's row of `SamplerState.int_params`."""

    seed: int
    top_k: int  # 0 is off.
    first_stop_position: int  # No stop token is sampled before this position, which enforces `min_tokens`.
    needs_penalties: int  # It is 1 if the sequence has a penalty, a logit bias or `min_tokens`.
    is_draft_invariant: int  # It is 1 if the sequence's tokens must not depend on its drafts.


class SamplerState(NamedTuple):
    """The sampler's tensors. They have a row for each sequence index, including that of padding."""

    # [num_rows] int32. The position of the next token to be sampled.
    lengths: Tensor
    # [num_rows] int32. The limit on a sequence's length. Its last output token is never run, so it does not count.
    max_lengths: Tensor
    # [num_rows, 1 + num_speculative_tokens] int32. The last sampled token, then its drafts, and then NO_TOKEN.
    next_input_ids: Tensor
    # [num_rows, 6] float32. The columns are those of `FloatParams`.
    float_params: Tensor
    # [num_rows, 5] int64. The columns are those of `IntParams`.
    int_params: Tensor
    # [num_rows, vocab_size] int32. Each entry is IN_PROMPT + STOP_TOKEN + GENERATED * count, as far as they apply.
    # This tensor and `logit_bias` are filled only in the rows that have `needs_penalties`.
    token_history: Tensor
    # [num_rows, vocab_size] float32
    logit_bias: Tensor
    # [num_rows, num_speculative_tokens, vocab_size] float16. The logits from which the drafts were sampled, before the
    # temperature. It is None if drafts are chosen greedily.
    draft_logits: Tensor | None
    # [num_rows, num_speculative_tokens] int64. Scratch in which the kernels that sample drafts collect their maxima. It
    # is all zeros between operations.
    draft_maxima: Tensor
    # [num_rows, 2] int32. The index of the sequence's first bitmask, and how many of its samples have a bitmask.
    bitmask_ranges: Tensor
    # [max_num_samples, cdiv(vocab_size, 32)] int32. A set bit allows its token.
    bitmasks: Tensor


class MarkovHead(NamedTuple):
    """A low-rank term of a draft's logits, `projection @ embeddings[token]`, for the token before the draft."""

    embeddings: Tensor  # [vocab_size, rank] in the model's dtype
    projection: Tensor  # [vocab_size, rank] in the model's dtype


def min_p_to_cutoff(min_p: float) -> float:
    """Returns the lowest scaled logit that `min_p` keeps."""
    return math.log(min_p) if min_p else MIN_SCALED_LOGIT
