"""Sums across ranks, which add the ranks' terms in rank order in float32, whatever the size of the batch."""

from rorqual.ops.collectives.sums import all_reduce, reduce_scatter

__all__ = ["all_reduce", "reduce_scatter"]
