"""The sampling package."""

from rorqual.ops.sampling.reference import (
    GENERATED,
    IN_PROMPT,
    NO_TOKEN,
    NOT_FINITE,
    STOP_TOKEN,
    SamplerState,
    accept_tokens,
    min_p_to_cutoff,
    sample,
    sample_drafts,
)

__all__ = [
    "GENERATED",
    "IN_PROMPT",
    "NOT_FINITE",
    "NO_TOKEN",
    "STOP_TOKEN",
    "SamplerState",
    "accept_tokens",
    "min_p_to_cutoff",
    "sample",
    "sample_drafts",
]
