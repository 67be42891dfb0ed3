"""Samples tokens and drafts, verifies the drafts by rejection sampling, and commits the accepted tokens."""

from rorqual.ops.sampling.reference import accept_tokens, sample, sample_drafts, sample_markov_drafts
from rorqual.ops.sampling.state import (
    GENERATED,
    IN_PROMPT,
    NO_TOKEN,
    NOT_FINITE,
    STOP_TOKEN,
    FloatParams,
    IntParams,
    MarkovHead,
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
    "MarkovHead",
    "SamplerState",
    "accept_tokens",
    "min_p_to_cutoff",
    "sample",
    "sample_drafts",
    "sample_markov_drafts",
]
