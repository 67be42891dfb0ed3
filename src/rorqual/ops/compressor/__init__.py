"""DeepSeek's compressor, which pools every `compress_ratio` tokens into one compressed entry of the KV cache."""

from rorqual.ops.compressor.reference import CompressorParams, PoolingParams, compress

__all__ = ["CompressorParams", "PoolingParams", "compress"]
