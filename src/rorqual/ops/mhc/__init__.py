"""The mhc package."""

from rorqual.ops.mhc.reference import Mixer, fold_streams, in_pieces, read_streams, write_streams

__all__ = ["Mixer", "fold_streams", "in_pieces", "read_streams", "write_streams"]
