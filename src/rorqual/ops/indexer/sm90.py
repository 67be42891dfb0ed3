"""Hopper's Gluon kernels for the indexer's scores with FP4 keys. The paged and the gathered one give the same bits."""

from rorqual.ops.indexer.sm90_gathered import score_gathered
from rorqual.ops.indexer.sm90_paged import score_paged

__all__ = ["score_gathered", "score_paged"]
