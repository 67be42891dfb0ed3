"""Chooses the step sizes for which CUDA graphs are captured."""

from collections.abc import Iterable
from typing import NamedTuple

from rorqual.config import EngineConfig
from rorqual.scheduler.draft_length import list_draft_lengths
from rorqual.sizes import cdiv

# The default token limit of a graph that holds a prefill. A larger step gains little from a graph, because the GPU
# takes longer to run it than the host takes to launch it eagerly.
MAX_MIXED_TOKENS = 3072
# This lower limit applies where memory is short, and under context parallelism, which only eager steps use.
REDUCED_MAX_MIXED_TOKENS = 512
# Four sizes between one power of two and the next keep the padding under a quarter.
_SIZES_PER_DOUBLING = 4
# From this size up to the default limit, a graph gains little over an eager step, and that much padding would cancel
# the gain. The sizes there are closer together.
_MIN_FINE_SIZE = 2048
_FINE_SIZE_STEP = 128
# Absent drafts read no experts, so a few cost little. Fewer drafts get graphs of their own if that saves this many.
_MIN_SAVED_PADDING = 64


class CaptureSizes(NamedTuple):
    """The sizes of the CUDA graphs, in ascending order. `decode` and `mixed` are empty if no graph is captured."""

    decode: tuple[int, ...] = ()  # The numbers of sequences, for steps that only decode.
    mixed: tuple[int, ...] = ()  # The numbers of tokens, for steps that hold a prefill.
    draft_lengths: tuple[int, ...] = (0,)  # The numbers of drafts that a step may propose or verify.

    def list_query_lens(self, num_seqs: int) -> list[int]:
        """Returns the numbers of tokens for each sequence, in ascending order, of the graphs of one decode size.

        A step without drafts always has its own graph, so that it runs as it would without speculation.
        """
        query_lens = [1 + self.draft_lengths[-1]]
        for query_len in (1 + length for length in reversed(self.draft_lengths[:-1])):
            saves_padding = num_seqs * (query_lens[0] - query_len) >= _MIN_SAVED_PADDING
            if query_len == 1 or (saves_padding and query_len.bit_count() == 1):
                query_lens.insert(0, query_len)
        return query_lens


def compute_capture_sizes(
    config: EngineConfig,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    num_speculative_tokens: int,
    low_memory: bool = False,
) -> CaptureSizes:
    """Derives the capture sizes from the scheduler's limits, so that every decode batch has a graph."""
    if config.enforce_eager:
        return CaptureSizes()

    # As in vLLM, the user's sizes are in tokens.
    extra_sizes = config.cudagraph_capture_sizes or ()
    max_capture_size = config.max_cudagraph_capture_size

    decode_query_len = 1 + num_speculative_tokens
    decode_sizes = list_sizes_up_to(
        max_num_seqs,
        extra_sizes=[cdiv(size, decode_query_len) for size in extra_sizes],
        max_default_size=None if max_capture_size is None else max_capture_size // decode_query_len,
    )

    is_reduced = low_memory or config.prefill_context_parallel_size > 1
    default_max_tokens = REDUCED_MAX_MIXED_TOKENS if is_reduced else MAX_MIXED_TOKENS
    max_mixed_tokens = min(max([default_max_tokens, *extra_sizes]), max_num_batched_tokens)
    mixed_sizes = list_sizes_up_to(max_mixed_tokens, extra_sizes=extra_sizes, max_default_size=max_capture_size)

    draft_lengths: tuple[int, ...] = (num_speculative_tokens,)
    if config.has_adaptive_drafts:
        draft_lengths = list_draft_lengths(num_speculative_tokens)
    return CaptureSizes(decode=decode_sizes, mixed=mixed_sizes, draft_lengths=draft_lengths)


def list_sizes_up_to(
    largest_size: int, extra_sizes: Iterable[int] = (), max_default_size: int | None = None
) -> tuple[int, ...]:
    """Merges the default sizes 1, 2, ..., 8, 10, 12, 14, 16, 20, ... with `extra_sizes`, up to `largest_size`.

    The default sizes stop at `max_default_size`. `largest_size` is always included, so that no batch lacks a graph.
    """
    sizes = {size for size in extra_sizes if size < largest_size}
    size = 1
    while size < largest_size and (max_default_size is None or size <= max_default_size):
        sizes.add(size)
        if _MIN_FINE_SIZE <= size < MAX_MIXED_TOKENS:
            size += _FINE_SIZE_STEP
        else:
            previous_power_of_2 = 1 << (size.bit_length() - 1)
            size += max(previous_power_of_2 // _SIZES_PER_DOUBLING, 1)
    return (*sorted(sizes), largest_size)
