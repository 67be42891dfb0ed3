"""The compressor package."""

from rorqual.ops.compressor.reference import CompressorParams, PoolingParams, compress

__all__ = ["CompressorParams", "PoolingParams", "compress"]
