"""The sizes of step that get a CUDA graph."""

from collections.abc import Iterable
from typing import NamedTuple

from rorqual.config import EngineConfig

MAX_MIXED_TOKENS = 2048  # from about here the GPU takes longer over a step than the host takes to launch it
REDUCED_MAX_MIXED_TOKENS = (
    512  # where memory is short, or where context ranks could share the step, which graphs do not
)


class CaptureSizes(NamedTuple):
    """Ascending."""

    decode: tuple[int, ...] = ()  # in sequences
    mixed: tuple[int, ...] = ()  # in tokens, for steps that hold a prompt


def compute_capture_sizes(
    config: EngineConfig, max_sequences: int, max_tokens: int, drafts: int, low_memory: bool = False
) -> CaptureSizes:
    """Both come from the scheduler's own limits. The user's sizes are in tokens, as in vLLM."""
    if config.enforce_eager:
        return CaptureSizes()
    extra, cap, width = config.cudagraph_capture_sizes or (), config.max_cudagraph_capture_size, 1 + drafts
    decode = list_sizes_up_to(max_sequences, (-(-size // width) for size in extra), cap and cap // width)
    mixed = REDUCED_MAX_MIXED_TOKENS if low_memory or config.prefill_context_parallel_size > 1 else MAX_MIXED_TOKENS
    return CaptureSizes(decode, list_sizes_up_to(min(max([mixed, *extra]), max_tokens), extra, cap))


def list_sizes_up_to(top: int, extra: Iterable[int] = (), cap: int | None = None) -> tuple[int, ...]:
    """Four rungs to an octave keep padding under a quarter. The top rung is always there, so no batch lacks one."""
    sizes, size = set(), 1
    while size < top and (cap is None or size <= cap):
        sizes.add(size)
        size += max(1 << (size.bit_length() - 1) >> 2, 1)
    return (*sorted(size for size in sizes.union(extra) if size < top), top)
