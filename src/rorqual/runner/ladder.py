"""The decode batch sizes that get a CUDA graph."""

from collections.abc import Iterable


def graph_ladder(max_sequences: int, extra: Iterable[int] = (), cap: int | None = None) -> tuple[int, ...]:
    """Four rungs to an octave keep padding under a quarter. The top rung is always there, so no batch lacks one."""
    sizes, size = set(extra), 1
    while size < max_sequences:
        sizes.add(size)
        size += max(1 << (size.bit_length() - 1) >> 2, 1)
    return (*sorted(size for size in sizes if size < max_sequences and size <= (cap or size)), max_sequences)
