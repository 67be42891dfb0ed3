"""Samples tokens, verifies drafts by rejection sampling, and commits the accepted tokens."""

from rorqual.ops.sampling.reference import accept_tokens, sample, sample_drafts
from rorqual.ops.sampling.state import (
    GENERATED,
    IN_PROMPT,
    NO_TOKEN,
    NOT_FINITE,
    STOP_TOKEN,
    FloatParams,
    IntParams,
    SamplerState,
    min_p_to_cutoff,
)

__all__ = [
    "GENERATED",
    "IN_PROMPT",
    "NOT_FINITE",
    "NO_TOKEN",
    "STOP_TOKEN",
    "FloatParams",
    "IntParams",
    "SamplerState",
    "accept_tokens",
    "min_p_to_cutoff",
    "sample",
    "sample_drafts",
]
