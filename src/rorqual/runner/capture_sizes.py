"""The sizes of step that get a CUDA graph."""

from collections.abc import Iterable
from typing import NamedTuple

from rorqual.config import EngineConfig

MIXED_TOKENS = 2048  # from about here the GPU takes longer over a step than the host takes to launch it
FEW_MIXED_TOKENS = 512  # where memory is short, or where context ranks could share the step, which graphs do not


class Ladders(NamedTuple):
    """Ascending."""

    decode: tuple[int, ...] = ()  # in sequences
    mixed: tuple[int, ...] = ()  # in tokens, for steps that hold a prompt


def graph_ladders(
    config: EngineConfig, max_sequences: int, max_tokens: int, drafts: int, frugal: bool = False
) -> Ladders:
    """Both come from the scheduler's own limits. The user's sizes are in tokens, as in vLLM."""
    if config.enforce_eager:
        return Ladders()
    extra, cap, width = config.cudagraph_capture_sizes or (), config.max_cudagraph_capture_size, 1 + drafts
    decode = graph_ladder(max_sequences, (-(-size // width) for size in extra), cap and cap // width)
    mixed = FEW_MIXED_TOKENS if frugal or config.prefill_context_parallel_size > 1 else MIXED_TOKENS
    return Ladders(decode, graph_ladder(min(max([mixed, *extra]), max_tokens), extra, cap))


def graph_ladder(top: int, extra: Iterable[int] = (), cap: int | None = None) -> tuple[int, ...]:
    """Four rungs to an octave keep padding under a quarter. The top rung is always there, so no batch lacks one."""
    sizes, size = set(), 1
    while size < top and (cap is None or size <= cap):
        sizes.add(size)
        size += max(1 << (size.bit_length() - 1) >> 2, 1)
    return (*sorted(size for size in sizes.union(extra) if size < top), top)
