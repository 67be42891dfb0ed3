"""The sampling package."""

from rorqual.ops.sampling.reference import (
    GENERATED,
    IN_PROMPT,
    NO_TOKEN,
    NOT_FINITE,
    STOPS,
    SamplerState,
    commit,
    log_floor,
    sample,
    sample_drafts,
)

__all__ = [
    "GENERATED",
    "IN_PROMPT",
    "NOT_FINITE",
    "NO_TOKEN",
    "STOPS",
    "SamplerState",
    "commit",
    "log_floor",
    "sample",
    "sample_drafts",
]
