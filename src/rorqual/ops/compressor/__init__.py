"""The compressor package."""

from rorqual.ops.compressor.reference import Compressor, Pooling, compress

__all__ = ["Compressor", "Pooling", "compress"]
